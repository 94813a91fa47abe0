"""The findings of a job's ranks are merged: each is given once, with the ranks that have it."""

from msgspec.structs import replace

from tests.unit.rules.builder import (
    case,
    gpu,
    line,
    phase,
    record_of,
    report_of,
    table,
    traced,
    training,
    warning,
    work,
)
from utilcallbacks.records.events import End, OutOfMemory
from utilcallbacks.records.gpus import Gpus, GpuUse
from utilcallbacks.records.placement import Device

SVD = traced(work("cpu-op/cpu-inputs"))


def starved(seconds):
    return record_of(training(phase("input", seconds, waits=100)))


def on_one_gpu(other_processes):
    """A rank that sees busy processes on its GPU, which is the same for all ranks."""
    (shared,) = gpu().cards
    named = Gpus((replace(shared, device=Device("cuda:0", uuid="same")),))
    use = GpuUse("cuda:0", strangers=other_processes, strangers_busy_s=4)
    return record_of(named, training(cards=(use,)))


@table(
    case("healthy ranks", [record_of(training())] * 2),
    case("on all ranks", [record_of(SVD)] * 2, warning("cpu-op/cpu-inputs", line=7, ranks=[0, 1])),
    case(
        "another line on one",
        [record_of(SVD), record_of(traced(work("cpu-op/cpu-inputs", site=line(9))))],
        warning("cpu-op/cpu-inputs", line=7, ranks=[0]),
        warning("cpu-op/cpu-inputs", line=9, ranks=[1]),
    ),
    case(
        "the worst rank's cost, and the ranks that warn",
        [starved(3), starved(5), starved(0.6)],
        warning("input-bound", 0.5, ranks=[0, 1]),
    ),
    case("ranks that share a GPU with each other", [on_one_gpu(1)] * 2),
    case("and with somebody else", [on_one_gpu(2)] * 2, warning("gpu-shared", 0.4, ranks=[0, 1])),
    case(
        "what another rank died of",
        [
            record_of(End(1, "failed", "RuntimeError")),
            record_of(End(1, "failed", "OutOfMemoryError", OutOfMemory())),
        ],
        warning("out-of-memory", ranks=[1]),
    ),
)
def test_merging(run, expected, tmp_path):
    assert report_of(tmp_path, *run).findings == expected
