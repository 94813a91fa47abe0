"""What `gpus-unused` and `stray-context` have in common: GPUs that are held and not used.

A GPU that another process holds or works on is that process's business.
"""

from collections.abc import Sequence

from ...analysis.run import Run
from ...records.gpus import OtherGpu
from ...records.thresholds import LIMITS
from ...records.units import size


def can_judge_use(run: Run) -> bool:
    """Whether the run has trained on a GPU for long enough to say that another one is idle."""
    return run.on_gpu and run.steady.seconds >= LIMITS.min_steady_s


def idle_gpus(run: Run) -> list[OtherGpu]:
    """The GPUs on which this process has a context and does no work."""
    is_rank = run.start.world_size > 1
    held = (gpu for gpu in run.other_gpus if gpu.held)
    # A rank's context on a busy GPU is idle unless the driver says that the work is its own.
    return [gpu for gpu in held if gpu.worked is False or (is_rank and not gpu.worked)]


def is_stray(run: Run, gpu: OtherGpu) -> bool:
    """Whether the program opened this idle GPU by mistake, and not to train on it."""
    return run.engine.opens_gpus_on_request and (run.start.world_size > 1 or not holds_pool(gpu))


def holds_pool(gpu: OtherGpu) -> bool:
    """Whether this process holds far more of the GPU than a context takes."""
    if not gpu.total_bytes:
        return False
    return (gpu.own_bytes or 0) >= LIMITS.foreign_pool * gpu.total_bytes


def numbered(gpus: Sequence[OtherGpu]) -> str:
    """The GPUs as a message names them."""
    numbers = ", ".join(str(gpu.index) for gpu in gpus)
    return f"card{'s' if len(gpus) > 1 else ''} {numbers} (nvidia-smi's numbering)"


def amount_held(gpus: Sequence[OtherGpu]) -> str:
    """What this process holds on the GPUs, as a message gives it."""
    total = sum(gpu.own_bytes or 0 for gpu in gpus)
    return size(total) if total else "memory"
