"""`stray-context`: a torch process has a CUDA context on a GPU that it does not train on."""

from tests.unit.rules.builder import (
    GIB,
    MIB,
    TENSORFLOW,
    case,
    gpu,
    info,
    run_of,
    table,
    training,
    warning,
)
from utilcallbacks.records.gpus import OtherGpu, OtherGpus
from utilcallbacks.rules.diagnose import diagnose

STRAY = "stray-context"


def context(mib=512, worked=False, shared=False):
    return OtherGpus(
        (OtherGpu(1, 10 * GIB, held=True, own_bytes=mib * MIB, worked=worked, shared=shared),)
    )


def with_a(others, **options):
    return run_of(gpu(), others, training(), **options)


@table(
    case(
        "on an empty GPU",
        with_a(context()),
        info(
            STRAY, says=["trains on cuda:0", "512.0 MiB on card 1"], advises="set_device('cuda:0')"
        ),
    ),
    case("on somebody's GPU", with_a(context(shared=True)), warning(STRAY, advises="map_location")),
    case("it works there", with_a(context(worked=True))),
    case("it may", with_a(context(worked=None))),
    case(
        "a rank on another's GPU",
        with_a(context(worked=None, shared=True), world_size=2),
        warning(STRAY, advises="set_device(local_rank)"),
    ),
    case("a rank's pool", with_a(context(5000), world_size=2), warning(STRAY)),
    case("a rank that works there", with_a(context(worked=True), world_size=2)),
    case("TensorFlow opens every GPU", with_a(context(), **TENSORFLOW), info("gpus-unused")),
)
def test_stray_context(run, expected):
    assert diagnose(run) == expected
