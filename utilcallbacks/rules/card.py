"""The card itself: `throttled` and `gpu-shared`."""

from ..analysis.idle_time import severity
from ..analysis.run import Run
from ..records.findings import Finding
from ..records.gpus import Gpu, GpuUse
from ..records.thresholds import LIMITS
from ..records.units import duration, size
from .attempt import Attempt, directly

_THERMAL = 0x20 | 0x40
_POWER_BRAKE = 0x80


def card_findings(run: Run, attempt: Attempt = directly) -> list[Finding]:
    """One finding of each code, for the card that has it worst."""
    pairs = [(card, use) for card in run.cards if (use := run.uses.get(card.device.label))]
    if not pairs:
        return []
    slowed = max(pairs, key=lambda pair: pair[1].throttled_s)
    shared = max(pairs, key=lambda pair: (pair[1].strangers_busy_s, pair[1].strangers_bytes))
    found = (
        attempt("the throttled rule", _throttled, run, *slowed),
        attempt("the gpu-shared rule", _shared, run, *shared),
    )
    return [finding for finding in found if finding]


def _throttled(run: Run, card: Gpu, use: GpuUse) -> Finding | None:
    share = min(use.throttled_s / max(run.elapsed_s, 1e-9), 1)
    lasting = share >= LIMITS.throttled_share or use.throttled_s >= LIMITS.throttled_long_s
    if use.throttled_s < LIMITS.throttled_least_s or not lasting:
        return None
    reason = "a hardware slowdown"
    advice = "Check the card's cooling and its power supply."
    if use.throttle_reasons & _THERMAL:
        reason = "a thermal limit"
        advice = "Improve its cooling: check the fans, dust, airflow and the room's temperature."
    elif use.throttle_reasons & _POWER_BRAKE:
        reason = "the power brake"
        advice = "Check its power supply and cables."
    clock = use.throttled_clock_mhz
    full = card.max_clock_mhz
    cost = None
    figures = [f"{use.throttled_temperature_c} C"] if use.throttled_temperature_c else []
    if clock:
        figures.append(f"clock {clock} of {full} MHz" if full else f"clock {clock} MHz")
    if clock and full:
        cost = round(share * (1 - clock / full) * (run.util_pct or 100) / 100, 4)
    at = f" ({', '.join(figures)})" if figures else ""
    return Finding(
        code="throttled",
        severity="warning",
        message=f"{card.device.label} was slowed by {reason} for {duration(use.throttled_s)}{at}.",
        advice=advice,
        cost=cost,
    )


def _shared(run: Run, card: Gpu, use: GpuUse) -> Finding | None:
    if not use.strangers or card.wddm:  # Windows lists the whole desktop
        return None
    who = "another process" if use.strangers == 1 else f"{use.strangers} other processes"
    cost = round(min(use.strangers_busy_s / max(run.elapsed_s, 1e-9), 1), 4)
    advice = (
        "Use a free card (CUDA_VISIBLE_DEVICES), or wait for the other job; nvidia-smi lists it."
    )
    if level := severity(cost):
        message = (
            f"{card.device.label} is shared with {who}, busy {cost:.0%} of the time. "
            "The GPU figures here include that work."
        )
        return Finding(code="gpu-shared", severity=level, message=message, advice=advice, cost=cost)
    if card.listed and use.strangers_bytes >= LIMITS.stranger_memory * (card.capacity or 1 << 62):
        message = f"{size(use.strangers_bytes)} of {card.device.label} is held by {who}"
        return Finding(code="gpu-shared", severity="info", message=message, advice=advice)
    return None
