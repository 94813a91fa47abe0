"""`cpu-tensor`: some of the model's tensors are on the CPU while it trains on the GPU."""

import pytest
from msgspec.structs import replace

from tests.unit.rules.builder import (
    ON_CPU,
    ON_GPU,
    case,
    info,
    line,
    run_of,
    sample,
    table,
    traced,
    training,
    warning,
    work,
)
from utilcallbacks.records.placement import Stray
from utilcallbacks.rules.diagnose import diagnose


def with_strays(strays, *entries):
    return run_of(*entries, placement=replace(ON_GPU, strays=tuple(strays)))


def buffers(count):
    return [Stray("buffer", f"block.{number}", 1024, 1) for number in range(count)]


HEAD = Stray("weight", "head", 4096, 2)
STATE = Stray("optimizer-state", "head", 4096, 2)


@table(
    case("all on the GPU", run_of(training())),
    case("all on the CPU", run_of(training(), placement=ON_CPU)),
    case(
        "weights",
        with_strays([HEAD]),
        warning(
            "cpu-tensor/weight",
            layer="head",
            says="4.0 KiB of weights (2 tensors)",
            advises="Create the layer on the GPU",
        ),
    ),
    case(
        "optimizer state",
        with_strays([STATE]),
        warning("cpu-tensor/optimizer-state", advises="optimizer after the model"),
    ),
    case(
        "metric state",
        with_strays([Stray("metric-state", "accuracy", 64, 4)]),
        warning("cpu-tensor/metric-state", advises="an attribute of the model"),
    ),
    case(
        "three layers are three findings",
        with_strays(buffers(3)),
        *(warning("cpu-tensor/buffer", layer=f"block.{number}") for number in range(3)),
    ),
    case(
        "four layers are one",
        with_strays(buffers(4)),
        warning("cpu-tensor/buffer", says=["4.0 KiB", "4 layers"], advises="move with the model"),
    ),
    case("moved to the GPU later", with_strays([HEAD], ON_GPU), warning("cpu-tensor/weight")),
)
def test_registered_tensors(run, expected):
    assert diagnose(run) == expected


@table(
    case(
        "its own work gives it a line and a cost",
        with_strays(
            [HEAD],
            traced(work("cpu-tensor/weight", holder="head.0", seconds=0.02, down_bytes=8)),
            training(idle_s=2),
        ),
        warning("cpu-tensor/weight", 0.2, line=7, layer="head", says="8 B copied down in a step"),
    ),
    case(
        "the costs of its lines add up",
        with_strays(
            [HEAD],
            traced(
                work("cpu-tensor/weight", holder="head", seconds=0.02),
                work("cpu-op/cpu-inputs", layer="head", site=line(9), seconds=0.01),
            ),
            training(idle_s=3),
        ),
        warning("cpu-tensor/weight", 0.3, line=7),
    ),
    case(
        "an op in that layer",
        with_strays([HEAD], traced(work("cpu-op/cpu-inputs", layer="head.0"))),
        warning("cpu-tensor/weight", line=7),
    ),
    case(
        "an op in another layer",
        with_strays([HEAD], traced(work("cpu-op/cpu-inputs", layer="header"))),
        warning("cpu-tensor/weight"),
        warning("cpu-op/cpu-inputs", line=7),
    ),
    case(
        "the optimizer's work",
        with_strays([STATE], traced(work("cpu-tensor/optimizer-state"))),
        warning("cpu-tensor/optimizer-state", line=7),
    ),
    case(
        "offloaded layers and their work are one info",
        with_strays(
            [Stray("weight", name, 1024, 1, offloaded=True) for name in "ab"],
            traced(work("cpu-op/offload", site=None), work("cpu-tensor/weight", holder="_flat")),
        ),
        info("cpu-op/offload", line=7, layer=None, says="2.0 KiB is offloaded", advice=None),
    ),
)
def test_tensors_on_the_cpu_absorb_the_work_that_they_cause(run, expected):
    assert diagnose(run) == expected


def left(layer, kib=1, on_disk=False):
    return Stray("weight", layer, kib << 10, 1, by_device_map=True, on_disk=on_disk)


OFFLOADED = Stray("weight", "", 1 << 20, 9, offloaded=True)


@table(
    case(
        "layers that a device map left, and their loading, are one warning",
        with_strays(
            [left("h.9"), left("h.10"), left("h.12"), left("head", 8, on_disk=True)],
            traced(work("cpu-op/offload", site=None)),
        ),
        warning(
            "cpu-tensor/device-map",
            says=["3.0 KiB of weights on the CPU (h.9-10: 2.0 KiB, h.12: 1.0 KiB)", "disk (head)"],
            advises=["11.0 KiB more", "max_memory", 'device_map={"": 0}'],
        ),
    ),
    case(
        "a CPU op in such a layer has its own fix",
        with_strays([left("head")], traced(work("cpu-op/cpu-inputs", layer="head"))),
        warning("cpu-tensor/device-map"),
        warning("cpu-op/cpu-inputs", line=7),
    ),
    case(
        "layers on disk with no GPU",
        run_of(placement=replace(ON_CPU, strays=(left("head", on_disk=True),))),
        warning("cpu-tensor/device-map", says="on disk (head)", never="GPU"),
    ),
    case(
        "a larger offload at another time hides no buffer",
        with_strays([OFFLOADED], replace(ON_GPU, strays=tuple(buffers(1)))),
        warning("cpu-tensor/buffer"),
    ),
)
def test_weights_that_a_library_keeps_off_the_gpu(run, expected):
    assert diagnose(run) == expected


LOADING = traced(work("cpu-op/offload", site=None))
CPU_OPTIMIZER = training(sample("code", 5, line(9), library="deepspeed", inside="optimizer"))


@table(
    case(
        "a device map costs the time in its hooks",
        with_strays(
            [left("head")],
            LOADING,
            training(
                sample("code", 3, line(9), library="transformers", inside="offloading"),
                sample("empty-cache", 2, line(9), library="transformers", inside="offloading"),
            ),
        ),
        warning("cpu-tensor/device-map", 0.5),
    ),
    case(
        "an offloaded optimizer's time is the offloading's",
        with_strays([replace(STATE, offloaded=True)], LOADING, CPU_OPTIMIZER),
        info("cpu-op/offload", 0.5),
    ),
    case(
        "another optimizer's is not",
        with_strays([OFFLOADED], LOADING, CPU_OPTIMIZER),
        warning("host-code", 0.5, line=9),
        info("cpu-op/offload", 0),
    ),
)
def test_the_time_that_they_take_is_no_finding_of_its_own(run, expected):
    assert diagnose(run) == expected


@pytest.mark.parametrize(
    ("cause", "detail", "advises", "never"),
    [
        ("unregistered", None, "register_buffer", "ModuleList"),
        ("unregistered", "module", "ModuleList", "buffer"),
        ("unregistered", "outsider", ".to(device)", "ModuleList"),
        ("metric-state", None, "MetricCollection", "register_buffer"),
    ],
)
def test_tensors_that_only_a_trace_finds(cause, detail, advises, never):
    name = f"cpu-tensor/{cause}"
    run = run_of(traced(work(name, holder="table", op="matmul", detail=detail)))
    says = "table is on the CPU, and matmul runs there"
    assert diagnose(run) == [warning(name, line=7, says=says, advises=advises, never=never)]
