"""`out-of-memory`: what held the GPU's memory when it ran out."""

from msgspec.structs import replace

from tests.unit.rules.builder import (
    GIB,
    ON_CPU,
    ON_GPU,
    TENSORFLOW,
    case,
    gpu,
    line,
    run_of,
    table,
    training,
    warning,
)
from utilcallbacks.records.events import End, OutOfMemory
from utilcallbacks.records.gpus import GpuUse
from utilcallbacks.records.placement import Allocator
from utilcallbacks.rules.diagnose import diagnose

OUT = "out-of-memory"
MODEL = replace(ON_GPU, gpu_bytes=GIB, optimizer_gpu_bytes=2 * GIB)


def failing(in_use, reserved, asked, *entries, **options):
    """A run on a GPU of 10 GiB that ran out on line 7. Sizes are in GiB."""
    state = Allocator(int(in_use * GIB), peak_bytes=9 * GIB, reserved_bytes=int(reserved * GIB))
    end = End(10, "failed", "OutOfMemoryError", OutOfMemory(state, int(asked * GIB), line(7)))
    return run_of(gpu(), *entries, end, placement=MODEL, **options)


@table(
    case("another error", run_of(gpu(), End(10, "failed", "ValueError"))),
    case(
        "the batch is too large",
        failing(9, 9.5, 2),
        warning(
            OUT,
            line=7,
            advises="smaller batch",
            says=[
                "2.0 GiB more was asked for",
                "weights 1.0 GiB, optimizer state 2.0 GiB",
                "other tensors 6.0 GiB, reserved but free 512.0 MiB.",
            ],
        ),
    ),
    case(
        "a graph has freed its activations, so the peak counts",
        failing(3, 9, 2, **TENSORFLOW),
        warning(OUT, line=7, says="other tensors 6.0 GiB."),
    ),
    case(
        "others hold memory",
        failing(
            9, 9, 2, training(cards=(GpuUse("cuda:0", strangers=1, strangers_bytes=GIB // 2),))
        ),
        warning(OUT, line=7, says="other processes 512.0 MiB"),
    ),
    case(
        "it points to growth",
        failing(9, 9, 2, training(after_steps=tuple((n, n * GIB) for n in range(10)))),
        warning(OUT, line=7, says="See memory-growth.", advises="Detach"),
        warning("memory-growth"),
    ),
    case(
        "it points to fragmentation",
        failing(6, 10, 2),
        warning(
            OUT, line=7, says="See memory-pressure (fragmentation).", advises="expandable_segments"
        ),
        warning("memory-pressure/fragmentation"),
    ),
    case(
        "a request that could never fit",
        failing(6, 10, 5),
        warning(OUT, line=7, never="fragmentation"),
    ),
    case(
        "it is not also nearly full",
        failing(9, 9, 2, training(peak_bytes=10 * GIB)),
        warning(OUT, line=7),
    ),
    case(
        "the weights did not fit",
        run_of(End(1, "failed", "OutOfMemoryError", OutOfMemory()), placement=ON_CPU),
        warning(OUT, message="The GPU ran out of memory.", advises="smaller batch"),
    ),
)
def test_out_of_memory(run, expected):
    assert diagnose(run) == expected
