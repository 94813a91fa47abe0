"""`memory-preallocated`: the GPU looks full because the framework took its pool up front."""

from tests.unit.rules.builder import (
    GIB,
    JAX,
    KERAS_TORCH,
    TENSORFLOW,
    case,
    gpu,
    info,
    run_of,
    table,
    training,
)
from utilcallbacks.records.gpus import GpuUse
from utilcallbacks.records.placement import Allocator
from utilcallbacks.rules.diagnose import diagnose

POOL = "memory-preallocated"


def reserving(gib, peak_gib=1, framework=TENSORFLOW):
    allocator = Allocator(GIB, reserved_bytes=int(gib * GIB))
    return run_of(gpu(), training(allocator=allocator, peak_bytes=int(peak_gib * GIB)), **framework)


# The framework does not say how large its pool is, so the driver's reading stands in.
UNTOLD = training(
    allocator=Allocator(GIB, preallocates=True),
    peak_bytes=GIB,
    cards=(GpuUse("cuda:0", used_bytes=9 * GIB),),
)


@table(
    case(
        "TensorFlow",
        reserving(9),
        info(
            POOL,
            says=["TensorFlow reserved 9.0 GiB", "1.0 GiB in use"],
            advises="TF_FORCE_GPU_ALLOW_GROWTH=true",
        ),
    ),
    case(
        "JAX",
        reserving(9, framework=JAX),
        info(POOL, says="JAX reserved", advises="XLA_PYTHON_CLIENT_PREALLOCATE=false"),
    ),
    case("torch only caches what it has used", reserving(9, framework=KERAS_TORCH)),
    case("half the GPU", reserving(5), info(POOL)),
    case("under half", reserving(4.9)),
    case("half of the pool in use", reserving(8, peak_gib=4), info(POOL)),
    case("over half", reserving(8, peak_gib=4.1)),
    case(
        "a pool of unknown size",
        run_of(gpu(), UNTOLD, **TENSORFLOW),
        info(POOL, says="most of 9.0 GiB"),
    ),
)
def test_memory_preallocated(run, expected):
    assert diagnose(run) == expected
