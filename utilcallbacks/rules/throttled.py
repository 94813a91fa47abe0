"""The driver gives a thermal, power-brake or hardware slowdown for 5% of the run or a minute.

The GPU then reads busy while it runs at a lower clock. A power cap is normal, and does not count.
The fix is in the cooling or the power supply, and not in the code. It is not seen without NVML.
"""

from collections.abc import Iterator

from ..records.findings import Finding
from ..records.gpus import GpuUse, ThrottleReason
from ..records.units import duration
from .core.context import Context
from .core.rule import Check, Rule, Topic

CODE = "throttled"
# A single hot reading is a blip. Throttling counts from a share of the run, or from a minute.
MIN_THROTTLED_S = 0.4
MIN_SHARE = 0.05
LONG_S = 60.0


def check(context: Context) -> Iterator[Finding]:
    """Find lasting throttling, on the GPU that has it worst."""
    run = context.run
    if not (uses := run.gpu_uses()):
        return
    gpu, use = max(uses, key=lambda pair: pair[1].throttled_s)
    share = run.share_of_elapsed(use.throttled_s)
    if use.throttled_s < MIN_THROTTLED_S or (share < MIN_SHARE and use.throttled_s < LONG_S):
        return
    reason, advice = _reason_and_advice(use)
    clock = use.throttled_clock_mhz
    full_clock = gpu.max_clock_mhz
    cost = None
    readings = [f"{use.throttled_temperature_c} C"] if use.throttled_temperature_c else []
    if clock and full_clock:
        readings.append(f"clock {clock} of {full_clock} MHz")
        cost = round(share * (1 - clock / full_clock) * (run.util_pct or 100) / 100, 4)
    elif clock:
        readings.append(f"clock {clock} MHz")
    message = f"{gpu.device.label} was slowed by {reason} for {duration(use.throttled_s)}"
    if readings:
        message += f" ({', '.join(readings)})"
    yield Finding(code=CODE, severity="warning", message=f"{message}.", advice=advice, cost=cost)


def _reason_and_advice(use: GpuUse) -> tuple[str, str]:
    if use.throttle_reasons & ThrottleReason.THERMAL:
        advice = "Improve its cooling: check the fans, dust, airflow and the room's temperature."
        return "a thermal limit", advice
    if use.throttle_reasons & ThrottleReason.POWER_BRAKE:
        return "the power brake", "Check its power supply and cables."
    return "a hardware slowdown", "Check the card's cooling and its power supply."


RULE = Rule(code=CODE, checks=(Check(check),), topic=Topic.HARDWARE, order=300)
