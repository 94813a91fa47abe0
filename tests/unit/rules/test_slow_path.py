"""`slow-path`: a setting or a way of writing the step makes it slow."""

from msgspec.structs import replace

from tests.unit.rules.builder import (
    ON_GPU,
    TENSORFLOW,
    case,
    gpu,
    info,
    line,
    on_platform,
    run_of,
    sample,
    table,
    traced,
    training,
    warning,
)
from utilcallbacks.records.ops import Launches, Trace
from utilcallbacks.records.setup import Pipeline, Settings, SlowSetting
from utilcallbacks.rules.diagnose import diagnose

ANOMALY = "slow-path/anomaly-detection"
RNN = "slow-path/no-cudnn-rnn"
PER_SAMPLE = "slow-path/per-sample-loop"
PYTHON_LOOP = "slow-path/python-loop"
MANY = "slow-path/many-launches"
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
        "one that costs little",
        run_of(traced(anomaly=line(7)), training(idle_s=0.9)),
        info(ANOMALY, 0.09, line=7),
    ),
    case(
        "the setting, not also a block",
        run_of(Settings((DETECT,)), traced(anomaly=line(7))),
        warning(ANOMALY),
    ),
    case(
        "a Mac has no cuDNN, and reads no CUDA variable",
        run_of(on_platform("mps"), Settings((LSTM, BLOCKING)), training(idle_s=0)),
    ),
    case(
        "ROCm has MIOpen",
        run_of(on_platform("rocm"), Settings((LSTM,)), training(idle_s=6), **TENSORFLOW),
        warning(RNN, 0.6, layer="lstm", says="MIOpen", never="cuDNN"),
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


LOOP = Launches(800, line(7), "decoder", loops=20, lines=(6, 8), backward=400)
BACKWARD = line(30)


def all_launching(place, **fields):
    """Steps of 1,000 tiny ops: 3 s on the loop's lines, 5 s in backward, 2 s in the optimizer."""
    samples = (
        sample("launch", 3, line(20, "cell"), line(8)),
        sample("launch", 5, BACKWARD, inside="backward"),
        sample("launch", 1.5, inside="optimizer"),
        sample("framework", 0.5, inside="optimizer"),
    )
    trace = Trace("train", gpu_ops=1000, launches=(place,), backward_ops=500, **fields)
    return run_of(trace, training(*samples))


FORWARD_ONLY = replace(LOOP, backward=0)
ADAM = Launches(600, inside="Adam.step", loops=100, over="optimizer")


@table(
    case(
        "a loop has its own samples, less one turn's",
        all_launching(FORWARD_ONLY),
        warning(PYTHON_LOOP, 0.285, line=7, layer="decoder", says=["20 turns", "800 of the"]),
    ),
    case(
        "a batched loop also saves time on the GPU",
        all_launching(FORWARD_ONLY),
        warning(PYTHON_LOOP, 0.285, line=7, cost_is_lower_bound=True),
    ),
    case(
        "one turn is left in each of its calls",
        all_launching(replace(FORWARD_ONLY, calls=4)),
        warning(PYTHON_LOOP, 0.24, line=7, says="20 turns in its 4 calls"),
    ),
    case(
        "and its share of the backward pass",
        all_launching(LOOP),
        warning(PYTHON_LOOP, 0.665, line=7, advises="batched"),
    ),
    case(
        "over the samples",
        all_launching(FORWARD_ONLY, per_sample_loop=line(6)),
        warning(PER_SAMPLE, 0.285, line=7, layer="decoder", advises="torch.vmap"),
    ),
    case(
        "over as many time steps as there are samples",
        all_launching(replace(FORWARD_ONLY, over="time-steps"), per_sample_loop=line(6)),
        warning(PYTHON_LOOP, 0.285, line=7, advises="nn.LSTM"),
    ),
    case(
        "over the weights",
        all_launching(replace(FORWARD_ONLY, over="weights")),
        warning(PYTHON_LOOP, 0.285, line=7, advises=["_foreach_", "clip_grad_norm_"]),
    ),
    case(
        "a hook",
        all_launching(replace(FORWARD_ONLY, is_hook=True)),
        warning(MANY, 0.285, line=7, says="This hook runs 20 times"),
    ),
    case(
        "an optimizer has the samples in its ops, whatever its share of them",
        all_launching(ADAM),
        warning("slow-path/unfused-optimizer", 0.1485, says="Adam.step", advises="fused=True"),
    ),
    case(
        "a loop with less than half leaves the rest to small steps",
        all_launching(replace(FORWARD_ONLY, count=300)),
        warning("small-steps", 0.6125),
        warning(PYTHON_LOOP, 0.285, line=7),
    ),
    case(
        "a loop with a tenth is part of the model",
        all_launching(replace(FORWARD_ONLY, count=100)),
        warning("small-steps", 0.875),
    ),
    case(
        "an ignore comment does not turn it into small steps",
        all_launching(replace(FORWARD_ONLY, site=line(7, ignore="slow-path"))),
    ),
    case(
        "the GPU stays busy",
        run_of(
            Trace("train", 1000, launches=(LOOP,)), training(sample("launch", 6, line(8), idle_s=0))
        ),
    ),
    case(
        "a hook that only a slow step runs",
        run_of(
            Trace("train", gpu_ops=100, launches=()),
            Trace(
                "train", 900, launches=(replace(FORWARD_ONLY, is_hook=True),), slow_step_rate=0.1
            ),
            training(sample("launch", 3, line(8))),
        ),
        warning(MANY, 0.285, line=7, says="800 of a slow step's 900"),
    ),
    case(
        "a record that has only the line of a loop over samples",
        run_of(traced(per_sample_loop=line(7)), training(sample("launch", 6, line(8)))),
        warning(PER_SAMPLE, 0.6, line=7),
    ),
)
def test_a_place_that_launches_many_ops(run, expected):
    assert diagnose(run) == expected


def in_a_graph(place, **fields):
    trace = Trace("train", gpu_ops=1000, static=True, launches=(place,), **fields)
    return run_of(trace, training(idle_s=8.1), **TENSORFLOW)


@table(
    case(
        "a map over the samples has its share of the idle time",
        in_a_graph(Launches(800, line(7), "crop", loops=32), per_sample_loop=line(7)),
        warning(PER_SAMPLE, 0.62, line=7, layer="crop", advises="tf.vectorized_map", never="torch"),
    ),
    case(
        "the pipeline gives the length that the graph lacks",
        run_of(
            Pipeline("train", "tf.data", batch_size=101),
            Trace(
                "train",
                gpu_ops=200,
                static=True,
                launches=(Launches(8, line(7), "crop", in_open_loop=8),),
                per_sample_loop=line(7),
            ),
            training(idle_s=8.1),
            **TENSORFLOW,
        ),
        warning(PER_SAMPLE, 0.64, line=7, layer="crop"),
    ),
    case(
        "an unrolled loop",
        in_a_graph(Launches(800, line(7), "heads")),
        warning(MANY, 0.64, line=7, layer="heads", advises="jit_compile=True"),
    ),
)
def test_a_place_in_a_graph(run, expected):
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
    case(
        "a tenth of the work, in one op",
        computing((8, 6), float64_ops=1, float64_work_share=0.1, float64_site=line(7)),
        warning("slow-path/float64", line=7, says="10% of its arithmetic", advises="this line"),
    ),
    case("many ops with little work", computing((8, 6), float64_ops=8, float64_work_share=0.01)),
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
        "under Hugging Face's Trainer",
        run_of(
            gpu(capability=(8, 0)),
            traced(float32_matmul_flops=1.1e11),
            training(),
            adapter="transformers",
        ),
        info("slow-path/precision", advises="bf16=True in TrainingArguments"),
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
