"""`gpus-unused`: the run takes GPUs that do no work for it."""

from msgspec.structs import replace

from tests.unit.rules.builder import (
    GIB,
    JAX,
    KERAS_TORCH,
    LOOP,
    TENSORFLOW,
    case,
    gpu,
    info,
    run_of,
    table,
    training,
    warning,
)
from utilcallbacks.records.gpus import GpuUse, OtherGpu, OtherGpus
from utilcallbacks.rules.diagnose import diagnose

UNUSED = "gpus-unused"
FREE = OtherGpu(2, free=True)


def held(gib=9, worked=False):
    return OtherGpu(1, 10 * GIB, held=True, own_bytes=gib and int(gib * GIB), worked=worked)


def beside(*others, **options):
    return run_of(gpu(), OtherGpus(others), training(), **options)


@table(
    case("no other GPU", beside()),
    case(
        "TensorFlow's pool",
        beside(held(), **TENSORFLOW),
        warning(
            UNUSED,
            says="TensorFlow holds 9.0 GiB on card 1",
            advises=["MirroredStrategy", "CUDA_VISIBLE_DEVICES"],
        ),
    ),
    case(
        "JAX's pool",
        beside(held(), **JAX),
        warning(UNUSED, says="JAX holds", advises="keras.distribution"),
    ),
    case(
        "a quarter of the GPU in Lightning",
        beside(held(2.5)),
        warning(UNUSED, says="This process holds", advises="Trainer more devices"),
    ),
    case(
        "a plain loop", beside(held(), **LOOP), warning(UNUSED, advises="DistributedDataParallel")
    ),
    case(
        "Keras on torch",
        beside(held(), **KERAS_TORCH),
        warning(UNUSED, advises="DistributedDataParallel"),
    ),
    case("only a context", beside(held(2.4), **TENSORFLOW), info(UNUSED)),
    case(
        "an unknown amount", beside(held(None), **TENSORFLOW), warning(UNUSED, says="holds memory")
    ),
    case("it works for this run", beside(held(worked=True), **TENSORFLOW)),
    case("it may", beside(held(worked=None), **TENSORFLOW)),
    case("too soon to tell", run_of(gpu(), OtherGpus((held(),)), **TENSORFLOW)),
    case(
        "visible and free",
        beside(FREE, replace(FREE, index=3)),
        info(UNUSED, says="names cards 2, 3", advises="Trainer more devices"),
    ),
    case("free for another rank", beside(FREE, world_size=2)),
)
def test_gpus_that_hold_no_weights(run, expected):
    assert diagnose(run) == expected


def split(first_s, second_s):
    """A model on two GPUs that are busy for this long in ten seconds."""
    return run_of(training(cards=(GpuUse("cuda:0", 10, first_s), GpuUse("cuda:1", 10, second_s))))


@table(
    case(
        "under 1%",
        split(9, 0.09),
        warning(UNUSED, says=["weights on cuda:1", "cuda:0 is 90% busy"], advises="split over"),
    ),
    case("over 1%", split(9, 0.11)),
    case("the other is 25% busy", split(2.5, 0), warning(UNUSED)),
    case("both are nearly idle", split(2.4, 0)),
)
def test_gpus_that_hold_weights(run, expected):
    assert diagnose(run) == expected
