"""`gpu-shared`: other processes use the run's GPU."""

from tests.unit.rules.builder import GIB, case, gpu, info, run_of, table, training, warning
from utilcallbacks.records.gpus import GpuUse
from utilcallbacks.rules.diagnose import diagnose


def shared(busy_s=0, gib=0, processes=1, **readings):
    use = GpuUse(
        "cuda:0", strangers=processes, strangers_busy_s=busy_s, strangers_bytes=int(gib * GIB)
    )
    return run_of(gpu(**readings), training(cards=(use,)))


@table(
    case("alone", shared(processes=0)),
    case(
        "a busy neighbour",
        shared(4),
        warning(
            "gpu-shared", 0.4, says="another process, busy 40%", advises="CUDA_VISIBLE_DEVICES"
        ),
    ),
    case("10%", shared(1, processes=3), warning("gpu-shared", 0.1, says="3 other processes")),
    case("under 10%", shared(0.9), info("gpu-shared", 0.09)),
    case("under 5%", shared(0.4)),
    case(
        "idle, with a tenth of the memory",
        shared(gib=1),
        info("gpu-shared", says="1.0 GiB of cuda:0 is held"),
    ),
    case("idle, with less", shared(gib=0.9)),
    case(
        "in a container, that memory may be the run's own",
        shared(gib=5, listed=False),
        info("readings-limited/container"),
    ),
    case("Windows lists the whole desktop", shared(4, wddm=True), info("readings-limited/wddm")),
)
def test_gpu_shared(run, expected):
    assert diagnose(run) == expected
