"""What the memory figures mean, and when they are a problem."""

from ..analysis.run import Run
from ..records.events import OutOfMemory
from ..records.findings import Finding, Severity, at
from ..records.placement import Allocator
from ..records.thresholds import LIMITS
from ..records.units import size
from .attempt import Attempt, directly
from .growth import memory_growth

_SMALLER = (
    "Use a smaller batch with gradient accumulation, mixed precision, or activation checkpointing."
)
_EXPANDABLE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the run starts."
_ON_DEMAND = {
    "tensorflow": "TF_FORCE_GPU_ALLOW_GROWTH=true",
    "jax": "XLA_PYTHON_CLIENT_PREALLOCATE=false",
}


def memory_findings(run: Run, attempt: Attempt = directly) -> list[Finding]:
    """At most one finding about pressure: the most specific."""
    failure = run.end.out_of_memory if run.end else None
    if not run.on_gpu:  # the weights themselves may not have fitted
        return [_out_of_memory(run, failure, None)] if failure else []
    growth = attempt("the memory-growth rule", lambda: memory_growth(run, _limit(run)))
    pressure = (
        attempt("the rule about spilled memory", _spill, run)
        or attempt("the rule about a second framework", _second_framework, run)
        or attempt("the rule about fragmentation", _fragmentation, run, failure)
    )
    if not (pressure or failure or growth):
        pressure = attempt("the rule about a nearly full card", _nearly_full, run)
    cause = pressure or growth
    ran_out = failure and attempt("the out-of-memory rule", _out_of_memory, run, failure, cause)
    pool = attempt("the memory-preallocated rule", _preallocated, run)
    return [finding for finding in (ran_out, growth, pressure, pool) if finding]


def _limit(run: Run) -> int | None:
    """What this run can have: the context and other programs hold a part of the card."""
    room = run.capacity
    if room and run.device_bytes and run.reserved_bytes:
        room = max(room - max(run.device_bytes - run.reserved_bytes, 0), run.peak_bytes or 0)
    told = sum(card.device.total_bytes or 0 for card in run.cards)
    cap = run.allocator.limit_bytes if run.allocator else None
    return min(filter(None, (room, told, cap)), default=None)


def _pressure(cause: str, message: str, advice: str, level: Severity = "warning") -> Finding:
    return Finding(
        code="memory-pressure", cause=cause, severity=level, message=message, advice=advice
    )


def _preallocated(run: Run) -> Finding | None:
    taken = run.reserved_bytes
    peak = run.peak_bytes
    capacity = run.capacity
    pools = run.allocator and (run.allocator.preallocates or run.start.engine != "torch")
    if run.allocator and run.allocator.preallocates:
        taken = taken or run.device_bytes
    if not (pools and taken and capacity and peak is not None):
        return None
    if taken < LIMITS.pool_share * capacity or peak > LIMITS.pool_share * taken:
        return None
    name = {"tensorflow": "TensorFlow", "jax": "JAX"}.get(run.start.engine, run.start.engine)
    setting = _ON_DEMAND.get(run.start.engine)
    return Finding(
        code="memory-preallocated",
        severity="info",
        message=f"the card looks full because {name} reserved {size(taken)} up front, with "
        f"{size(peak)} in use; memory taken or capped does not show or limit how busy it is",
        advice=f"Nothing is wrong. To leave room for other programs, set {setting}."
        if setting
        else None,
    )


def _nearly_full(run: Run) -> Finding | None:
    peak = run.peak_bytes
    limit = _limit(run)
    if not peak or not limit:
        return None
    if peak < LIMITS.full_info * limit:
        return None
    level: Severity = (
        "warning" if peak >= LIMITS.full_warning * limit or run.steady_retries else "info"
    )
    message = f"Tensors take up to {size(peak)} of the {size(limit)} that this run can have."
    return _pressure("nearly-full", f"{message} One larger batch may not fit.", _SMALLER, level)


def _fragmentation(run: Run, failure: OutOfMemory | None) -> Finding | None:
    state = (failure.allocator if failure else None) or run.allocator
    if not state or not state.reserved_bytes or run.start.engine != "torch":
        return None
    free = state.reserved_bytes - state.in_use_bytes
    split = free if state.split_bytes is None else state.split_bytes
    scattered = split >= LIMITS.fragmented * state.reserved_bytes
    if failure:  # the allocator has given its whole free segments back before it failed
        if not (scattered or free >= (failure.requested_bytes or state.reserved_bytes)):
            return None
        if (limit := _limit(run)) and state.in_use_bytes + (failure.requested_bytes or 0) > limit:
            return None  # it would not have fitted in one piece either
    elif not (scattered and run.steady_retries > 1):
        return None
    return _pressure(
        "fragmentation",
        f"{size(state.in_use_bytes)} is in use of {size(state.reserved_bytes)} reserved, and the "
        "rest is in pieces too small for what is asked.",
        _EXPANDABLE,
    )


def _spill(run: Run) -> Finding | None:
    pages = any(card.wddm for card in run.cards) or bool(run.machine and run.machine.wsl)
    taken = max(run.reserved_bytes or 0, run.peak_bytes or 0)
    if not pages or not run.capacity or taken <= run.capacity:
        return None
    return _pressure(
        "spill",
        f"This run holds {size(taken)} on a card of {size(run.capacity)}. Windows keeps the "
        "rest in system memory, so steps are many times slower while the GPU reads busy.",
        "Use a smaller batch. To get an error instead, set 'CUDA - Sysmem Fallback Policy' to "
        "'Prefer No Sysmem Fallback' in the NVIDIA Control Panel.",
    )


def _second_framework(run: Run) -> Finding | None:
    own = sum(use.own_bytes or 0 for use in run.uses.values()) or run.device_bytes or 0
    pool = run.allocator.reserved_bytes if run.allocator else None
    if not run.settings.other_pools or pool is None or not run.capacity:
        return None
    foreign = own - (run.reserved_bytes or pool)
    if foreign < LIMITS.foreign_pool * run.capacity:
        return None
    other = run.settings.other_pools[0]
    return _pressure(
        "second-framework",
        f"{other} has started in this process too, and {size(foreign)} is held outside "
        f"{run.start.engine}'s pool.",
        f"Keep {other} off the GPU, or set {_ON_DEMAND[other]}."
        if other in _ON_DEMAND
        else f"Keep {other} off the GPU.",
    )


def _out_of_memory(run: Run, failure: OutOfMemory, cause: Finding | None) -> Finding:
    asked = (
        f" when {size(failure.requested_bytes)} more was asked for"
        if failure.requested_bytes
        else ""
    )
    holders = ", ".join(
        f"{what} {size(part)}" for what, part in _holders(run, failure.allocator) if part > 0
    )
    of = f" Of the card's {size(run.capacity)}:" if run.capacity else " Held by:"
    points = f" See {cause.code}{f' ({cause.cause})' if cause.cause else ''}." if cause else ""
    held = f"{of} {holders}." if holders else ""
    return Finding(
        code="out-of-memory",
        severity="warning",
        message=f"The GPU ran out of memory{asked}.{held}{points}",
        advice=cause.advice if cause else _SMALLER,
        **at(failure.site),
    )


def _holders(run: Run, state: Allocator | None) -> list[tuple[str, int]]:
    weights = run.placement.gpu_bytes if run.placement else 0
    optimizer = run.placement.optimizer_gpu_bytes if run.placement else 0
    holders = [("weights", weights), ("optimizer state", optimizer)]
    if state:
        # A graph has freed its activations by the time its error arrives.
        in_use = state.in_use_bytes if run.start.engine == "torch" else state.peak_bytes or 0
        holders.append(("activations, gradients and other tensors", in_use - weights - optimizer))
        holders.append(("reserved but free", (state.reserved_bytes or 0) - in_use))
    return [*holders, ("other processes", sum(use.strangers_bytes for use in run.uses.values()))]
