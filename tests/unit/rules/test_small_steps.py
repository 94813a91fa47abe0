"""`small-steps`: launching a step takes longer than running it."""

from msgspec.structs import replace

from tests.unit.rules.builder import (
    JAX,
    KERAS_TORCH,
    LOOP,
    ON_CPU,
    ON_GPU,
    case,
    phase,
    run_of,
    sample,
    table,
    training,
    warning,
    window,
)
from utilcallbacks.records.setup import Pipeline
from utilcallbacks.rules.diagnose import diagnose

LARGE = replace(ON_GPU, weights=1_000_000)
IDLE = training(idle_s=8)


@table(
    case("40% idle", run_of(training(idle_s=4)), warning("small-steps", 0.4)),
    case("under 40%", run_of(training(idle_s=3.9))),
    case("on the CPU", run_of(IDLE, placement=ON_CPU)),
    case(
        "only the stream says idle",
        run_of(training(sample("launch", 8), measured_s=0, queue_seen=True)),
    ),
    case(
        "0.4 s of readings",
        run_of(replace(IDLE, measured_s=0.4, busy_s=0.08)),
        warning("small-steps", 0.8),
    ),
    case("fewer readings", run_of(replace(IDLE, measured_s=0.39, busy_s=0.08))),
    case("only the driver says idle", run_of(training(sample("launch", 1), idle_s=8))),
    case("one long step", run_of(window(1, phase("step", 4, longest=3)))),
    case(
        "even steps",
        run_of(window(1, phase("step", 4, longest=0.05))),
        warning("small-steps", 0.75),
    ),
    case(
        "the cost includes short waits for input",
        run_of(training(phase("input", 0.8, waits=100), idle_s=8)),
        warning("small-steps", 0.8),
    ),
    case(
        "but not a wait that has its own warning",
        run_of(training(phase("input", 3, waits=100), idle_s=8)),
        warning("small-steps", 0.5),
        warning("input-bound", 0.3),
    ),
)
def test_idle_time_in_the_step(run, expected):
    assert diagnose(run) == expected


@table(
    case(
        "a tiny model",
        run_of(Pipeline("train", "dataloader", batch_size=8), IDLE),
        warning(
            "small-steps",
            0.8,
            says="normal for 1,000 weights and a batch of 8",
            advises=["larger batch or torch.compile", "the CPU may be faster"],
            never="workers",
        ),
    ),
    case(
        "a million weights",
        run_of(IDLE, placement=LARGE),
        warning("small-steps", 0.8, says="1.0 M weights", never="CPU"),
    ),
    case(
        "a plain loop", run_of(IDLE, **LOOP), warning("small-steps", 0.8, advises="torch.compile")
    ),
    case(
        "Keras on torch",
        run_of(IDLE, **KERAS_TORCH),
        warning("small-steps", 0.8, advises="steps_per_execution"),
    ),
    case(
        "Keras on JAX",
        run_of(IDLE, **JAX),
        warning("small-steps", 0.8, advises="steps_per_execution", never="torch"),
    ),
)
def test_the_advice(run, expected):
    assert diagnose(run) == expected
