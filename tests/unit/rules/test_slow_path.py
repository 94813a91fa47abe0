"""`slow-path`: a setting or a way of writing the step makes it slow."""

from msgspec.structs import replace

from tests.unit.rules.builder import (
    ON_GPU,
    TENSORFLOW,
    case,
    gpu,
    info,
    line,
    run_of,
    table,
    traced,
    training,
    warning,
)
from utilcallbacks.records.setup import Settings, SlowSetting
from utilcallbacks.rules.diagnose import diagnose

ANOMALY = "slow-path/anomaly-detection"
RNN = "slow-path/no-cudnn-rnn"
PER_SAMPLE = "slow-path/per-sample-loop"
EAGER = SlowSetting("eager", "run_eagerly=True")
DETECT = SlowSetting("anomaly-detection", "detect_anomaly=True")
BLOCKING = SlowSetting("launch-blocking", "CUDA_LAUNCH_BLOCKING=1")
LSTM = SlowSetting("no-cudnn-rnn", "recurrent_dropout=0.2", layer="lstm")


def using(*slow, idle_s=6):
    return run_of(Settings(slow), training(idle_s=idle_s), **TENSORFLOW)


@table(
    case("no slow setting", using(idle_s=1)),
    case(
        "eager",
        using(EAGER),
        warning("slow-path/eager", 0.6, says="run_eagerly=True", advises="debugging"),
    ),
    case("anomaly detection", using(DETECT), warning(ANOMALY, 0.6, says="detect_anomaly=True")),
    case(
        "launch blocking warns at any cost",
        using(BLOCKING, idle_s=0),
        warning("slow-path/launch-blocking", 0, says="CUDA_LAUNCH_BLOCKING=1"),
    ),
    case(
        "and before there is one",
        run_of(Settings((BLOCKING,)), ended=False),
        warning("slow-path/launch-blocking"),
    ),
    case(
        "an anomaly block",
        run_of(traced(anomaly=line(7)), training(idle_s=6)),
        warning(ANOMALY, 0.6, line=7, says="block"),
    ),
    case(
        "the setting, not also a block",
        run_of(Settings((DETECT,)), traced(anomaly=line(7))),
        warning(ANOMALY),
    ),
    case(
        "RNNs without cuDNN",
        using(LSTM, replace(LSTM, layer="gru")),
        warning(
            RNN,
            0.6,
            layer="lstm",
            says=["recurrent_dropout=0.2", "So do gru"],
            advises="changes the model",
            never="CPU",
        ),
    ),
    case("a cheap RNN", using(LSTM, idle_s=0.9), info(RNN, 0.09)),
    case("an RNN, not yet measured", run_of(Settings((LSTM,)), ended=False), info(RNN)),
    case("an RNN, never measured", run_of(Settings((LSTM,))), warning(RNN)),
    case(
        "eager mode takes the RNN's cost",
        using(LSTM, EAGER),
        warning("slow-path/eager", 0.6),
        warning(RNN),
    ),
)
def test_settings(run, expected):
    assert diagnose(run) == expected


def looping(idle_s):
    return run_of(traced(per_sample_loop=line(7)), training(idle_s=idle_s))


@table(
    case(
        "the idle time, less 1 ms a step",
        looping(6.1),
        warning(PER_SAMPLE, 0.6, line=7, advises="torch.vmap"),
    ),
    case("under 10%", looping(1), info(PER_SAMPLE, 0.09, line=7)),
    case("the GPU stays busy", looping(0.5)),
)
def test_a_loop_over_the_samples(run, expected):
    assert diagnose(run) == expected


DOUBLES = replace(ON_GPU, float64_bytes=4000)


def computing(capability, idle_s=0, placement=ON_GPU, **trace):
    return run_of(
        gpu(capability=capability), traced(**trace), training(idle_s=idle_s), placement=placement
    )


@table(
    case(
        "float64 weights",
        computing((8, 6), placement=DOUBLES),
        warning("slow-path/float64", says="1/32", advises="float32"),
    ),
    case(
        "float64 in five ops of nine",
        computing((8, 6), float64_ops=5),
        warning("slow-path/float64"),
    ),
    case("in four", computing((8, 6), float64_ops=4)),
    case("a GPU that is fast at float64", computing((8, 0), placement=DOUBLES)),
    case("80% busy", computing((8, 6), idle_s=2, placement=DOUBLES), warning("slow-path/float64")),
    case("the GPU is not the limit", computing((8, 6), idle_s=2.1, placement=DOUBLES)),
    case(
        "float32 on Ampere",
        computing((8, 0), float32_matmul_flops=1.1e11),
        info("slow-path/precision", advises="bf16"),
    ),
    case(
        "on Turing",
        computing((7, 5), float32_matmul_flops=1.1e11),
        info("slow-path/precision", advises="float16"),
    ),
    case("without tensor cores", computing((6, 1), float32_matmul_flops=1.1e11)),
    case("under a teraflop a second", computing((8, 0), float32_matmul_flops=0.9e11)),
    case(
        "float32 on a GPU that is not the limit",
        computing((8, 0), idle_s=3.5, float32_matmul_flops=1e12),
    ),
)
def test_arithmetic(run, expected):
    assert diagnose(run) == expected
