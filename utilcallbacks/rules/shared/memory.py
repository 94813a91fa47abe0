"""What the rules about memory have in common."""

from ...analysis.run import Run
from ...records.events import OutOfMemory

USE_LESS_ADVICE = (
    "Use a smaller batch with gradient accumulation, mixed precision, or activation checkpointing."
)


def memory_limit(run: Run) -> int | None:
    """The bytes that this run can have: the context and other programs hold a part of the GPU."""
    room = run.capacity
    if room and run.device_bytes and run.reserved_bytes:
        room = max(room - max(run.device_bytes - run.reserved_bytes, 0), run.peak_bytes or 0)
    engine_total = sum(gpu.device.total_bytes or 0 for gpu in run.gpus)
    allocator_cap = run.allocator.limit_bytes if run.allocator else None
    return min(filter(None, (room, engine_total, allocator_cap)), default=None)


def out_of_memory(run: Run) -> OutOfMemory | None:
    """The state of the GPU's memory, if running out of it ended the run."""
    return run.end.out_of_memory if run.end else None
