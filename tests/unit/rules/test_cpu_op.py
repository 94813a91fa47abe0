"""`cpu-op`: an op of the step runs on the CPU."""

import pytest
from msgspec.structs import replace

from tests.unit.rules.builder import (
    JAX,
    MIB,
    ON_CPU,
    TENSORFLOW,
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
from utilcallbacks.records.ops import Trace
from utilcallbacks.rules.diagnose import diagnose

SVD = "cpu-op/cpu-inputs"


def costing(share, name=SVD, **fields):
    """A run in which the GPU waits for this op for `share` of the time."""
    op = work(name, op="svd", seconds=share / 10, **fields)
    return run_of(traced(op), training(idle_s=10 * share))


def unmeasured(name=SVD, **fields):
    """A run that is too short to have costs."""
    return run_of(traced(work(name, **{"op": "svd"} | fields)))


def occasional(seconds):
    """A run in which one traced step of two has the op."""
    op = work(SVD, op="svd", seconds=seconds)
    steps = [Trace("train", 9, work=(op,)), Trace("train", 9, follow_up=True)]
    return run_of(steps, training(idle_s=50 * seconds))


@table(
    case("no work on the CPU", run_of(traced(), training())),
    case("costly", costing(0.3), warning(SVD, 0.3, line=7)),
    case("large and cheap", costing(0.001), warning(SVD, 0.001, line=7)),
    case("over 1,024 elements", unmeasured(elements=1025), warning(SVD, line=7)),
    case("1,024 elements", unmeasured(elements=1024), info(SVD, line=7)),
    case("small, under 1%", costing(0.009, elements=1024), info(SVD, 0.009, line=7)),
    case("small, 1%", costing(0.01, elements=1024), warning(SVD, 0.01, line=7)),
    case("small, from the GPU", costing(0, elements=4, from_gpu=True), warning(SVD, 0, line=7)),
    case("size unknown", unmeasured("cpu-op/pinned", elements=0), warning("cpu-op/pinned", line=7)),
    case("occasional and cheap", occasional(0.018)),
    case(
        "occasional and costly", occasional(0.1), info(SVD, 0.5, line=7, says="an occasional step")
    ),
    case("a library's, under 10%", costing(0.09, library="transformers")),
    case(
        "a library's, 10%",
        costing(0.1, library="transformers"),
        warning(
            SVD, 0.1, line=7, says="Inside transformers", advises="less often", never="version"
        ),
    ),
    case(
        "offloading",
        costing(0.5, "cpu-op/offload"),
        info("cpu-op/offload", 0.5, line=7, says="on purpose", advice=None),
    ),
)
def test_severity(run, expected):
    assert diagnose(run) == expected


@pytest.mark.parametrize(
    ("cause", "fields", "says", "advises", "never"),
    [
        ("cpu-inputs", {"down_bytes": 8}, "8 B copied down", "Drop .cpu()", "Create"),
        ("cpu-inputs", {"up_bytes": 8}, "8 B copied up", "input's device", ".cpu()"),
        ("cpu-inputs", {"count": 12}, "12 times in every step", "input's device", ".cpu()"),
        ("cpu-inputs", {"detail": "batch"}, "svd runs", "loader", "Create"),
        ("cpu-inputs", {"detail": "written", "down_bytes": 8}, "svd runs", "written to", ".cpu()"),
        ("cpu-inputs", {"detail": "mixed"}, "svd runs", "Drop .cpu(), and create", "buffer"),
        ("no-gpu-kernel", {}, "no kernel for this GPU", "equivalent op", "to the GPU"),
        ("no-gpu-kernel", {"detail": "int16"}, "kernel for int16", "from int16", "to the GPU"),
        ("pinned", {}, "pinned to the CPU", "device scope", ".cpu()"),
        ("hybrid-kernel", {}, "takes GPU tensors", "eigh", "to the GPU"),
        ("host-callback", {"op": "py_function"}, "into Python", "TensorFlow ops", "waits"),
        ("host-callback", {"op": "pure_callback"}, "into Python", "jax.numpy", "TensorFlow"),
        ("host-callback", {"op": "io_callback"}, "into Python", "I/O outside", "Rewrite"),
        ("host-callback", {"op": "debug_print"}, "into Python", "debugging", "Rewrite"),
    ],
)
def test_the_advice_fits_the_cause(cause, fields, says, advises, never):
    name = f"cpu-op/{cause}"
    expected = warning(name, line=7, says=says, advises=advises, never=never)
    assert diagnose(unmeasured(name, **fields)) == [expected]


def test_an_unknown_cause_gets_no_advice():
    assert diagnose(unmeasured("cpu-op")) == [warning("cpu-op", line=7, advice=None)]


def test_a_finding_has_its_line_layer_bytes_and_cost():
    (found,) = diagnose(costing(0.3, layer="head", down_bytes=2 * MIB, up_bytes=2 * MIB))
    assert (found.file, found.line, found.source) == ("/src/train.py", 7, "line 7")
    assert (found.layer, found.op, found.cost) == ("head", "svd", 0.3)
    assert found.message == "svd runs on the CPU in every step, with 2.0 MiB copied down and back."


CALLBACK = work("cpu-op/host-callback", op="py_function", site=line(9))


def graph(*works):
    return Trace("train", 9, work=works, static=True)


def in_graph(*works, idle_s=3):
    return run_of(graph(*works), training(idle_s=idle_s), **TENSORFLOW)


PREPROCESSING = "cpu-op/preprocessing"
INT32 = "cpu-op/int32"


@table(
    case("cheap preprocessing", in_graph(work(PREPROCESSING, seconds=0.004))),
    case(
        "noticeable preprocessing",
        in_graph(work(PREPROCESSING, seconds=0.006)),
        info(PREPROCESSING, 0.06, line=7, cost_is_lower_bound=True),
    ),
    case(
        "costly preprocessing",
        in_graph(work(PREPROCESSING, seconds=0.03, layers=("words", "crosses"))),
        warning(
            PREPROCESSING,
            0.3,
            line=7,
            says="in words, crosses runs on the CPU for 30.0 ms",
            advises="dataset.map",
        ),
    ),
    case("beside a busy GPU", in_graph(work(PREPROCESSING, seconds=0.03), idle_s=0)),
    case(
        "slow, in a run too short for costs",
        run_of(graph(work(PREPROCESSING, seconds=0.03)), **TENSORFLOW),
        info(PREPROCESSING, line=7),
    ),
    case(
        "it hides no other op of its line",
        in_graph(work(PREPROCESSING, seconds=0), work("cpu-op/pinned", elements=2000)),
        warning("cpu-op/pinned", line=7),
    ),
    case(
        "text made from the model's results",
        in_graph(work("cpu-op/text", seconds=0.03)),
        warning("cpu-op/text", 0.3, line=7, advises="callback", never="dataset"),
    ),
    case("int32 tokens", in_graph(work(INT32, seconds=1e-4, elements=64 * 512))),
    case(
        "cheap int32 arithmetic",
        in_graph(work(INT32, seconds=1e-3, elements=1 << 21)),
        info(INT32, 0.01, line=7),
    ),
    case(
        "costly int32 arithmetic",
        in_graph(work(INT32, seconds=0.03, elements=1 << 21)),
        warning(INT32, 0.3, line=7, advises="float32"),
    ),
)
def test_work_on_the_cpu_by_design(run, expected):
    assert diagnose(run) == expected


@table(
    case(
        "hidden behind queued kernels",
        run_of(traced(work(SVD, seconds=0.03)), training()),
        warning(SVD, 0, line=7),
    ),
    case(
        "samples find more than the trace timed",
        run_of(traced(work(SVD, seconds=0.01)), training(sample("code", 4, line(7)))),
        warning(SVD, 0.4, line=7),
    ),
    case(
        "its copy keeps the host from running ahead",
        run_of(
            traced(work(SVD, seconds=0.01, from_gpu=True)),
            training(sample("sync", 2, line(7)), idle_s=3.5),
        ),
        warning(SVD, 0.3, line=7),
    ),
    case(
        "in a graph it is the op's own time",
        in_graph(replace(CALLBACK, seconds=0.02), idle_s=5),
        warning("cpu-op/host-callback", 0.2, line=9),
    ),
    case(
        "a tiny op gets none of the graph's other idle time",
        in_graph(work("cpu-op/pinned", seconds=1e-5), replace(CALLBACK, seconds=0.03), idle_s=5),
        warning("cpu-op/host-callback", 0.3, line=9),
        warning("cpu-op/pinned", 0.0001, line=7),
    ),
    case(
        "ops beside the GPU's work get no more than its idle time",
        in_graph(work("cpu-op/pinned", seconds=0.02), replace(CALLBACK, seconds=0.04)),
        warning("cpu-op/host-callback", 0.2, line=9),
        warning("cpu-op/pinned", 0.1, line=7),
    ),
    case(
        "an op that was not timed has no cost",
        in_graph(CALLBACK),
        warning("cpu-op/host-callback", cost=None, line=9),
    ),
    case(
        "a graph with no utilization reading has no cost",
        run_of(graph(replace(CALLBACK, seconds=0.02)), training(measured_s=0), **TENSORFLOW),
        warning("cpu-op/host-callback", cost=None, line=9),
    ),
    case(
        "a callback's later time stands, and validation's does not",
        run_of(
            graph(replace(CALLBACK, seconds=0.01)),
            graph(replace(CALLBACK, seconds=0.03)),
            Trace("validation", 9, work=(CALLBACK,), static=True),
            training(idle_s=3),
            **TENSORFLOW,
        ),
        warning("cpu-op/host-callback", 0.3, line=9),
    ),
)
def test_cost(run, expected):
    assert diagnose(run) == expected


def calling_back(seconds, **fields):
    return in_graph(replace(CALLBACK, seconds=seconds, **fields))


def callback(cost, level=warning, **wording):
    return level("cpu-op/host-callback", cost, line=9, **wording)


@table(
    case("costly", calling_back(0.02), callback(0.2, says="the GPU waits", never="nothing")),
    case(
        "at no cost",
        calling_back(4e-5),
        callback(0.0004, says=["40 microseconds a step", "next to nothing"], never="waits"),
    ),
    case(
        "an op at no cost",
        in_graph(work("cpu-op/pinned", seconds=4e-5)),
        warning("cpu-op/pinned", 0.0004, line=7, says="next to nothing"),
    ),
    case(
        "in a branch, not timed",
        calling_back(None, in_branch=True),
        callback(None, says="each step that takes its branch", never=["every", "waits"]),
    ),
    case(
        "in half of the steps",
        calling_back(0.02, in_branch=True, calls_per_step=0.52),
        callback(0.2, says="in about 50% of the steps"),
    ),
    case(
        "seldom and cheap",
        calling_back(0.002, in_branch=True, calls_per_step=0.05),
        callback(0.02, info, says="in about one step of 20"),
    ),
    case(
        "in a loop of unknown length",
        calling_back(0.02, calls_per_step=31.8),
        callback(0.2, says="32 times in every step"),
    ),
)
def test_the_message_says_what_was_measured(run, expected):
    assert diagnose(run) == expected


def with_text(idle_s, ops=9, **fields):
    trace = Trace("train", ops, work=(work(PREPROCESSING, **fields),), static=True, launches=())
    return run_of(trace, training(idle_s=idle_s), **TENSORFLOW)


@table(
    case(
        "more idle time than launches could take",
        with_text(8),
        warning(PREPROCESSING, cost=None, line=7, says=["not be timed", "80%"], advises="map"),
    ),
    case("launches could take as long", with_text(8, 1000), info(PREPROCESSING, cost=None, line=7)),
    case("a GPU that is mostly busy", with_text(3.9)),
    case("an ignore comment", with_text(8, 1000, site=line(7, ignore="cpu-op"))),
    case("timed, and cheap", with_text(8, 1000, seconds=1e-5), warning("small-steps", 0.8)),
)
def test_text_that_could_not_be_timed(run, expected):
    assert diagnose(run) == expected


@table(
    case(
        "only in validation",
        run_of(traced(work(SVD), mode="validation")),
        warning(SVD, line=7, says="in every validation step"),
    ),
    case(
        "in two steps of three",
        run_of(traced(work(SVD)), Trace("train", 9)),
        warning(SVD, line=7, says="in many steps"),
    ),
    case("seen once so far", run_of(Trace("train", 9, work=(work(SVD),)), ended=False)),
    case(
        "in the only traced step",
        run_of(Trace("train", 9, work=(work(SVD),))),
        warning(SVD, line=7),
    ),
    case(
        "without a GPU only callbacks matter",
        run_of(graph(work(SVD), CALLBACK), training(), placement=ON_CPU, **JAX),
        info("cpu-op/host-callback", line=9, says="on a GPU it would stall"),
    ),
)
def test_when_it_runs(run, expected):
    assert diagnose(run) == expected


def in_slow_steps(seconds, times=2):
    """Usual steps have no work on the CPU. Traces that were aimed at one step of ten do."""
    svd = work("cpu-op/cpu-inputs", op="svd", from_gpu=True, seconds=seconds)
    aimed = Trace("train", gpu_ops=9, cpu_ops=10, work=(svd,), slow_step_rate=0.1)
    usual = Trace("train", gpu_ops=9)
    samples = sample("code", 10 * seconds, line(7), visits=10)
    return run_of(usual, [aimed, usual] * times, training(samples))


@table(
    case(
        "costly",
        in_slow_steps(0.3),
        warning("cpu-op/cpu-inputs", 0.3, line=7, says="in about one step of 10"),
    ),
    case("cheap", in_slow_steps(0.02), info("cpu-op/cpu-inputs", 0.02, line=7)),
    case("cheap, and seen once", in_slow_steps(0.02, times=1)),
)
def test_work_in_slow_steps_that_recur(run, expected):
    assert diagnose(run) == expected


def test_their_ops_count_by_their_rate():
    assert in_slow_steps(0.3).traces["train"].on_gpu_pct == 90


FALLBACK = "cpu-op/no-gpu-kernel"


def fallback(op, seconds, **fields):
    return work(FALLBACK, op=op, seconds=seconds, from_gpu=True, fell_back=True, **fields)


@table(
    case(
        "two on one line share its idle time",
        run_of(
            traced(fallback("svd", 0.03), fallback("cumprod", 0.01)),
            training(sample("sync", 4, line(7), idle_s=4)),
        ),
        warning(FALLBACK, 0.3, line=7, says="svd has no kernel", never=".cpu()"),
        warning(FALLBACK, 0.1, line=7, says="cumprod has no kernel"),
    ),
    case(
        "the launches of its line are not its cost",
        run_of(
            traced(fallback("svd", 0.01)),
            training(sample("sync", 1, line(7), idle_s=1), sample("launch", 1, line(7))),
        ),
        warning(FALLBACK, 0.1, line=7),
    ),
    case(
        "cheap and in a library",
        run_of(traced(fallback("svd", 0.0001, library="kornia")), training(idle_s=0.01)),
        warning(FALLBACK, 0.001, line=7, says="Inside kornia", advises="newer torch"),
    ),
    case(
        "no cost in a short run", run_of(traced(fallback("svd", 0.01))), warning(FALLBACK, line=7)
    ),
)
def test_a_fallback(run, expected):
    assert diagnose(run) == expected
