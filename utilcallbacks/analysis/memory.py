"""How much GPU memory a run can have, and what holds it at the steady peak."""

from statistics import median_high

import msgspec

from ..records.units import MIB
from .run import Run

# A reading this far up from the weights to the peak counter shows that ordinary steps reach it.
_CONFIRMING_SHARE = 0.90
# Doubt about less than this share of the limit makes no difference to the headroom.
_NEGLIGIBLE_SHARE = 0.02
_NEGLIGIBLE_GRADIENTS = 0.1  # as a share of the activations


class MemorySplit(msgspec.Struct, frozen=True, kw_only=True):
    """The GPU's memory at the steady peak. What the engine cannot tell is None."""

    weights_mib: float | None = None  # with buffers
    gradients_mib: float | None = None
    optimizer_mib: float | None = None
    activations_mib: float | None = None  # the rest of the peak
    headroom_mib: float | None = None  # how much more the run could have had
    # The peak was sampled, so activations are "at least" their figure, and the headroom "at most".
    is_bound: bool | None = None
    # That, or the gradients may not have existed yet at the peak, which leaves more to activations.
    activations_is_bound: bool | None = None


def memory_split(run: Run) -> MemorySplit:
    """Divide the steady peak among its holders. For a job, it is that of this run's rank."""
    held = run.placement.held if run.placement and run.on_gpu else None
    if held is None:
        return MemorySplit()
    gradients = held.gradient_bytes if run.start.task == "fit" else 0
    lasting = held.weight_bytes + gradients + held.optimizer_bytes
    peak, is_bound = _steady_peak(run, held.weight_bytes + held.optimizer_bytes)
    activations = None if peak is None else max(peak - lasting, 0)
    has_large_gradients = 0 < _NEGLIGIBLE_GRADIENTS * (activations or 0) < gradients
    return MemorySplit(
        weights_mib=_mib(held.weight_bytes),
        gradients_mib=_mib(gradients),
        optimizer_mib=_mib(held.optimizer_bytes + held.paged_bytes),  # the peak has only the first
        activations_mib=_mib(activations),
        headroom_mib=_mib(_headroom(run, peak)),
        is_bound=None if peak is None else is_bound,
        activations_is_bound=None if peak is None else is_bound or has_large_gradients,
    )


def memory_limit(run: Run) -> int | None:
    """The bytes that this run can have: the context and other programs hold a part of the GPU."""
    room = run.capacity
    if room and run.outside_pool:
        room = max(room - median_high(run.outside_pool), run.steady_peak.measured_bytes or 0)
    engine_total = sum(gpu.device.total_bytes or 0 for gpu in run.gpus)
    allocator_limit = run.allocator.limit_bytes if run.allocator else None
    return min(filter(None, (room, engine_total, allocator_limit)), default=None)


def _steady_peak(run: Run, between_steps: int) -> tuple[int | None, bool]:
    """The peak of ordinary steps, if it is known, and whether it is only a lower bound."""
    measured = run.steady_peak.measured_bytes
    ceiling = run.steady_peak.ceiling_bytes
    if measured is None:
        return None, False
    confirming = between_steps + _CONFIRMING_SHARE * (ceiling - between_steps)
    if measured >= min(confirming, ceiling):
        if run.peak_is_lower_bound:  # the counter's value may be from before the fit
            return measured, measured < ceiling
        return int(ceiling), False
    # A step that was traced op by op was read at its fullest. Other readings may all miss that.
    return (measured, True) if run.engine.is_eager and run.traces else (None, False)


def _headroom(run: Run, peak: int | None) -> int | None:
    """The limit less the peak. With neither a cap nor the driver's readings, it is not known."""
    limit = memory_limit(run)
    if not limit or not (run.outside_pool or (run.allocator and run.allocator.limit_bytes)):
        return None
    steady = run.steady_peak
    if peak is None and steady.measured_bytes is not None:
        doubt = steady.ceiling_bytes - steady.measured_bytes
        peak = int(steady.ceiling_bytes) if doubt <= _NEGLIGIBLE_SHARE * limit else None
    return None if peak is None else max(limit - peak, 0)


def _mib(count: int | None) -> float | None:
    return None if count is None else round(count / MIB, 6)
