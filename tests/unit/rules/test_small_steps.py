"""`small-steps`: launching a step takes longer than running it."""

from msgspec.structs import replace

from tests.unit.rules.builder import (
    GIB,
    JAX,
    KERAS_TORCH,
    ON_CPU,
    ON_GPU,
    TENSORFLOW,
    case,
    gpu,
    line,
    phase,
    run_of,
    sample,
    table,
    training,
    warning,
    window,
    work,
)
from utilcallbacks.records.gpus import Gpus
from utilcallbacks.records.ops import Launches, Trace
from utilcallbacks.records.placement import Allocator, Device
from utilcallbacks.records.setup import Pipeline
from utilcallbacks.rules.diagnose import diagnose

LARGE = replace(ON_GPU, weights=1_000_000)
SPREAD = Trace("train", gpu_ops=1000, launches=())
IDLE = training(sample("launch", 8))
TWO_GPUS = Gpus(tuple(replace(gpu().cards[0], device=Device(f"cuda:{n}")) for n in range(2)))


@table(
    case("40% idle", run_of(SPREAD, training(sample("launch", 4))), warning("small-steps", 0.4)),
    case("under 40%", run_of(SPREAD, training(sample("launch", 3.9)))),
    case("with no traced step", run_of(IDLE), warning("small-steps", 0.7, never="No one line")),
    case("an estimate, with no traced step", run_of(replace(IDLE, util_is_estimate=True))),
    case(
        "an estimate",
        run_of(SPREAD, replace(IDLE, util_is_estimate=True)),
        warning("small-steps", 0.8),
    ),
    case("on the CPU", run_of(IDLE, placement=ON_CPU)),
    case(
        "DataParallel's threads may run anything",
        run_of(SPREAD, training(sample("framework", 8, inside="replicas"))),
    ),
    case("only the stream says idle", run_of(replace(IDLE, measured_s=0, queue_seen=True))),
    case(
        "0.4 s of readings",
        run_of(SPREAD, replace(IDLE, measured_s=0.4, busy_s=0.08)),
        warning("small-steps", 0.8),
    ),
    case("fewer readings", run_of(replace(IDLE, measured_s=0.39, busy_s=0.08))),
    case("only the driver says idle", run_of(training(sample("launch", 1), idle_s=8))),
    case("no sample shows launching", run_of(SPREAD, training(idle_s=8))),
    case(
        "the idle time is in code that one step ran",
        run_of(SPREAD, training(sample("code", 8, line(7), visits=1))),
    ),
    case("too few ops to take that long", run_of(replace(SPREAD, gpu_ops=100), IDLE)),
    case(
        "unless compiled code hides them",
        run_of(replace(SPREAD, gpu_ops=100, unseen="fused ops", not_counted="compiled code"), IDLE),
        warning("small-steps", 0.8),
    ),
    case(
        "launches that are quicker than the kernels, and idle only after a sync",
        run_of(
            SPREAD, training(sample("launch", 4.5), sample("sync", 5, line(7, ignore="host-sync")))
        ),
    ),
)
def test_steps_that_python_launches(run, expected):
    assert diagnose(run) == expected


def graph(idle_s=8, ops=1000, launches=(), **fields):
    trace = Trace("train", gpu_ops=ops, static=True, launches=launches, **fields)
    return run_of(trace, training(idle_s=idle_s), **TENSORFLOW)


def reading(input_seen=False, **pipeline):
    trace = Trace("train", gpu_ops=1000, static=True, launches=())
    steps = training(idle_s=8, input_seen=input_seen)
    return run_of(Pipeline("train", "tf.data", **pipeline), trace, steps, **TENSORFLOW)


@table(
    case("many ops", graph(), warning("small-steps", 0.8, says="most of its 1,000 ops")),
    case(
        "an op on the CPU that was not timed",
        graph(work=(work("cpu-op/pinned"),)),
        warning("cpu-op/pinned", cost=None, line=7),
    ),
    case("it reads a pipeline that does work", reading(site=line(3))),
    case("it reads tensors", reading(), warning("small-steps", 0.8)),
    case("the wait for input is timed", reading(True, site=line(3)), warning("small-steps", 0.8)),
    case("under 40% idle", graph(idle_s=3.9)),
    case("too few ops to take that long", graph(ops=100)),
    case("one program", run_of(training(idle_s=8), **JAX), warning("small-steps", 0.8)),
    case("one long step", run_of(window(1, phase("step", 4, longest=3)), **JAX)),
    case(
        "even steps",
        run_of(window(1, phase("step", 4, longest=0.05)), **JAX),
        warning("small-steps", 0.75),
    ),
    case(
        "a layer with less than half of the ops",
        graph(launches=(Launches(400, layer="dense"),)),
        warning("small-steps", 0.8),
    ),
)
def test_steps_that_are_a_graph(run, expected):
    assert diagnose(run) == expected


def with_batch(size, idle_s, *entries, **options):
    pipeline = Pipeline("train", "dataloader", batch_size=size)
    return run_of(
        *entries,
        pipeline,
        replace(SPREAD, gpu_ops=2000),
        training(sample("launch", idle_s)),
        **options,
    )


def with_peak(peak_bytes):
    return run_of(
        gpu(), SPREAD, replace(IDLE, peak_bytes=peak_bytes, allocator=Allocator(0, peak_bytes))
    )


@table(
    case(
        "a batch that fills the GPU",
        with_batch(32, 7),
        warning(
            "small-steps",
            0.7,
            advises=["4 times as large (128 instead of 32)", "torch.compile", "CPU may be faster"],
            never=["workers", "normal"],
        ),
    ),
    case(
        "the Trainer's option, as it is typed",
        with_batch(256, 7, adapter="transformers"),
        warning("small-steps", 0.7, advises="(per_device_train_batch_size=1024 instead of 256)"),
    ),
    case(
        "under DataParallel the loader's batch is not the option's",
        with_batch(32, 7, TWO_GPUS, adapter="transformers"),
        warning("small-steps", 0.7, advises="as large (per_device_train_batch_size),"),
    ),
    case(
        "eight times the batch gives back no more than seven eighths",
        with_batch(64, 9.9),
        warning("small-steps", 0.875, advises="512 instead of 64"),
    ),
    case(
        "a tiny batch can grow further",
        with_batch(1, 9.5),
        warning("small-steps", 0.95, advises="32 instead of 1"),
    ),
    case(
        "memory has room for twice the batch",
        with_peak(3 * GIB),
        warning("small-steps", 0.5, advises="2 times as large"),
    ),
    case(
        "or not even for that",
        with_peak(5 * GIB),
        warning("small-steps", advises="no room", never="Use a batch"),
    ),
    case(
        "a million weights",
        run_of(SPREAD, IDLE, placement=LARGE),
        warning("small-steps", 0.8, never="CPU"),
    ),
    case(
        "Keras on torch",
        run_of(IDLE, **KERAS_TORCH),
        warning("small-steps", 0.7, advises="steps_per_execution"),
    ),
    case(
        "steps_per_execution is set",
        graph(steps_per_execution=16),
        warning("small-steps", 0.8, advises="jit_compile", never="steps_per_execution"),
    ),
    case(
        "and XLA is on",
        graph(steps_per_execution=16, launches=None),
        warning("small-steps", 0.8, never="launch more"),
    ),
    case(
        "Keras on JAX",
        run_of(training(idle_s=8), **JAX),
        warning("small-steps", 0.8, advises="steps_per_execution", never="torch"),
    ),
)
def test_the_advice(run, expected):
    assert diagnose(run) == expected
