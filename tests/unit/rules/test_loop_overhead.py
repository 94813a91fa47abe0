"""`loop-overhead`: time goes to the loop around the steps."""

import pytest

from tests.unit.rules.builder import (
    JAX,
    KERAS_TORCH,
    LOOP,
    ON_CPU,
    TENSORFLOW,
    case,
    info,
    line,
    phase,
    run_of,
    sample,
    table,
    training,
    warning,
)
from utilcallbacks.rules.diagnose import diagnose

CHECKPOINT = "loop-overhead/checkpoint"
LOGGING = "loop-overhead/logging"
CALLBACK = "loop-overhead/callback"
GARBAGE = "loop-overhead/garbage-collection"
EMPTY_CACHE = "loop-overhead/empty-cache"
VALIDATION = "loop-overhead/validation"
HOOK = "Plots.on_train_batch_end"


def saving(seconds, waits=10, **fields):
    return phase("checkpoint", seconds, waits, name="ModelCheckpoint.on_train_epoch_end", **fields)


def hook(seconds, waits=100, name=HOOK, **fields):
    return phase("callback", seconds, waits, name=name, site=line(70), **fields)


def in_hook(activity, seconds, number=71):
    return sample(activity, seconds, line(number), phase="callback", owner=HOOK)


def run_with(*parts, **options):
    return run_of(training(*parts), **options)


@table(
    case(
        "after each epoch",
        run_with(saving(4)),
        warning(
            CHECKPOINT,
            0.4,
            says="(ModelCheckpoint) stops the GPU for 400 ms each time, 10 times",
            advises="less often",
            never=["disable", "turn off"],
        ),
    ),
    case("10%", run_with(saving(1)), warning(CHECKPOINT, 0.1)),
    case("under 10%", run_with(saving(0.9)), info(CHECKPOINT, 0.09)),
    case("under 5%", run_with(saving(0.4))),
    case("once", run_with(saving(4, waits=1))),
    case("one slow save among quick ones", run_with(saving(4, longest=3.7))),
    case(
        "one save under three times the others",
        run_with(saving(1.19, longest=0.29)),
        warning(CHECKPOINT, 0.119),
    ),
    case(
        "one over that counts as a usual one",
        run_with(saving(1.39, longest=0.40)),
        warning(CHECKPOINT, 0.11),
    ),
    case(
        "on the CPU",
        run_with(saving(4), placement=ON_CPU),
        warning(CHECKPOINT, 0.4, says="stops training"),
    ),
    case(
        "in the step",
        run_with(sample("saving", 6, line(7))),
        warning(CHECKPOINT, 0.6, line=7, says="inside the step stops the GPU for 60 ms"),
    ),
    case("in one step", run_with(sample("saving", 3, line(7), visits=1))),
    case(
        "in a callback", run_with(hook(4), in_hook("saving", 4)), warning(CHECKPOINT, 0.4, line=71)
    ),
    case(
        "in two places",
        run_with(saving(2), sample("saving", 3, line(7))),
        warning(CHECKPOINT, 0.5, line=7),
    ),
    case(
        "between the epochs of a plain loop",
        run_with(phase("loop", 4, waits=4), sample("saving", 4, line(7), phase="loop"), **LOOP),
        warning(CHECKPOINT, 0.4, line=7, says="saving a checkpoint", advises="Save less often"),
    ),
)
def test_checkpoints(run, expected):
    assert diagnose(run) == expected


@pytest.mark.parametrize(
    ("hook", "advice"),
    [
        ("compute_metrics", "less often (eval_steps in TrainingArguments), or"),
        ("Upload.on_save", "less often (save_steps in TrainingArguments), or"),
        ("Upload.on_step_end", "less often, or"),
    ],
)
def test_a_hook_of_the_trainer_has_the_setting_that_calls_it(hook, advice):
    run = run_with(phase("callback", 4, waits=10, name=hook), adapter="transformers")
    assert diagnose(run) == [warning("loop-overhead/callback", 0.4, advises=advice)]


@table(
    case(
        "a slow logger",
        run_with(phase("logging", 3, waits=100, name="WandbLogger")),
        warning(LOGGING, 0.3, says="WandbLogger", advises="Log less often"),
    ),
    case("in few steps", run_with(phase("logging", 0.06, waits=2, name="WandbLogger"))),
    case(
        "in the step",
        run_with(sample("logging", 3, line(7), library="tensorboard")),
        warning(LOGGING, 0.3, line=7, says="Logging with tensorboard"),
    ),
    case("in the step, behind queued kernels", run_with(sample("logging", 3, line(7), idle_s=0))),
    case("in a callback", run_with(hook(3), in_hook("logging", 3)), warning(LOGGING, 0.3, line=71)),
    case(
        "between the epochs of a plain loop",
        run_with(
            phase("loop", 4, waits=4),
            sample("logging", 4, line(7), phase="loop", library="wandb"),
            **LOOP,
        ),
        warning(LOGGING, 0.4, line=7, says="logging with wandb"),
    ),
)
def test_logging(run, expected):
    assert diagnose(run) == expected


READS = phase("loop", 5, waits=100)


@table(
    case(
        "in each step",
        run_with(hook(3)),
        warning(
            CALLBACK, 0.3, line=70, op=HOOK, says="30 ms each time", advises="background thread"
        ),
    ),
    case(
        "its slowest line",
        run_with(hook(3), in_hook("code", 1), in_hook("code", 2, 72)),
        warning(CALLBACK, 0.3, line=72),
    ),
    case("behind queued kernels", run_with(hook(3, wait_s=0))),
    case(
        "Lightning's progress bar",
        run_with(hook(3, name="TQDMProgressBar.on_train_batch_end")),
        warning(CALLBACK, 0.3, line=70, advises="refresh_rate", never="background"),
    ),
    case(
        "Keras's",
        run_with(hook(3, name="ProgbarLogger.on_train_batch_end"), **TENSORFLOW),
        warning(CALLBACK, 0.3, line=70, advises="verbose=2"),
    ),
    case(
        "one that launches a kernel for each weight",
        run_with(hook(3), in_hook("launch", 3)),
        warning(CALLBACK, 0.3, line=71, advises="_foreach_", never="background"),
    ),
    case(
        "two hooks of one callback",
        run_with(hook(3), hook(1, waits=4, name="Plots.on_train_epoch_end")),
        warning(CALLBACK, 0.4, line=70),
    ),
    case(
        "two callbacks",
        run_with(hook(3), hook(1, waits=4, name="Mail.on_train_epoch_end")),
        warning(CALLBACK, 0.3, line=70, says="Plots"),
        warning(CALLBACK, 0.1, line=70, says="Mail"),
    ),
    case(
        "a quick hook turns async dispatch off",
        run_with(READS, hook(0.01, waits=0), **JAX),
        warning(CALLBACK, 0.5, line=70, advises="async_safe = True"),
    ),
    case("on torch, Keras waits in any case", run_with(READS, hook(0.01, waits=0), **KERAS_TORCH)),
    case("no such hook", run_with(READS, **JAX)),
)
def test_callbacks(run, expected):
    assert diagnose(run) == expected


@table(
    case(
        "gc.collect()",
        run_with(phase("garbage-collection", 3, waits=100, name="gc.collect", site=line(7))),
        warning(GARBAGE, 0.3, line=7, says="gc.collect() takes 30 ms", advises="Drop the call"),
    ),
    case(
        "four automatic collections",
        run_with(phase("garbage-collection", 3, waits=4)),
        warning(GARBAGE, 0.3, says="4 full", advises="gc.freeze()"),
    ),
    case("three are left over from set-up", run_with(phase("garbage-collection", 3, waits=3))),
    case(
        "empty_cache() costs its time and its wait",
        run_with(sample("empty-cache", 3, line(7), idle_s=1), sample("launch", 2)),
        warning(EMPTY_CACHE, 0.3, line=7, advises="no more memory"),
    ),
    case(
        "empty_cache() in a callback",
        run_with(hook(3), in_hook("empty-cache", 3)),
        warning(EMPTY_CACHE, 0.3, line=71),
    ),
    case("empty_cache() once", run_with(sample("empty-cache", 3, line(7), visits=1))),
)
def test_freeing_memory(run, expected):
    assert diagnose(run) == expected


def validating(seconds, **options):
    steps = training(
        phase("step", seconds, mode="validation"),
        validations=3,
        epoch_starts=2,
        validation_s=seconds,
        timed_s=10 - seconds,
    )
    return run_of(steps, **options)


@table(
    case(
        "Lightning",
        validating(6),
        warning(VALIDATION, 0.6, says="2.0 s each time", advises="limit_val_batches"),
    ),
    case(
        "Keras",
        validating(6, **TENSORFLOW),
        warning(VALIDATION, 0.6, advises="validation_freq", never="limit_val"),
    ),
    case(
        "a plain loop",
        validating(6, **LOOP),
        warning(VALIDATION, 0.6, advises="part of the data, and"),
    ),
    case(
        "after every batch, with the host far ahead of the GPU",
        run_of(
            training(steps=900, timed_steps=170, timed_s=1.7, validations=170, validation_s=8.3)
        ),
        warning(VALIDATION, 0.83, advises="val_check_interval", never="check_val_every"),
    ),
    case("just over half", validating(5.1), warning(VALIDATION, 0.51)),
    case("just under half", validating(4.9)),
    case("on the CPU", validating(6, placement=ON_CPU)),
)
def test_validation(run, expected):
    assert diagnose(run) == expected
