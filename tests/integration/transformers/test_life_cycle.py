"""However a Trainer's call goes or ends, the monitor changes nothing and leaves nothing behind."""

import dataclasses
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from accelerate import data_loader
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from tests.integration.kit import find, ours_on, untimed_warnings, wait_until, whole
from tests.integration.transformers.trainer_kit import (
    BATCH,
    Net,
    Stream,
    Tokens,
    gpt2,
    make,
    on_the_cpu,
    rows,
    train,
)
from tools import simcuda
from tools.device import DEVICE, PHYSICAL, gpu
from utilcallbacks import FindingError
from utilcallbacks.monitor.options import Options
from utilcallbacks.transformers import GPUMonitor

EVALUATED = {"given": {"eval_dataset": Tokens(3)}, "eval_strategy": "epoch"}


def patched(trainer):
    handler = trainer.callback_handler
    others = [callback for callback in handler.callbacks if not isinstance(callback, GPUMonitor)]
    return ours_on(trainer, trainer.optimizer or trainer, handler, data_loader, *others)


def steps(report):
    return report.run.warm_up.steps + report.run.steady.steps


def epochs(report):
    return [epoch.epoch for epoch in report.run.epochs]


def test_it_has_the_options_of_the_other_monitors():
    defaults = dataclasses.asdict(Options())
    assert {
        p.name: p.default for p in inspect.signature(GPUMonitor).parameters.values()
    } == defaults
    assert [name for name in defaults if f" {name}: " not in GPUMonitor.__doc__] == []


@pytest.mark.harmless
@pytest.mark.parametrize("metrics", ["core", "none"])
def test_weights_history_and_syncs_are_the_same(metrics):
    def fit(callbacks):
        arguments = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "logging_steps": 2}
        trainer = make(gpt2(), callbacks=callbacks, **arguments, **EVALUATED)
        before = syncs()
        output = trainer.train()
        waits = syncs() - before
        history = [untimed(row) for row in (*trainer.state.log_history, output.metrics)]
        weights = [weight.tolist() for weight in trainer.model.parameters()]
        assert patched(trainer) == []
        return weights, history, waits, torch.get_rng_state().tolist()

    def syncs():
        if PHYSICAL and not simcuda.ACTIVE:  # a real GPU does not count them
            return 0
        return (simcuda if PHYSICAL else gpu).stats()["syncs"]

    def untimed(row):
        ours = ("gpu/", "host/") if metrics == "core" else ()
        timed = ("_runtime", "_per_second")
        return {k: v for k, v in row.items() if not k.startswith(ours) and not k.endswith(timed)}

    monitor = GPUMonitor(metrics=metrics)
    assert fit([monitor]) == fit([])
    assert whole(monitor.report).run.traces.keys() == {"train", "validation"}


def test_it_may_be_given_as_a_class_or_added_later():
    trainer = make(callbacks=[GPUMonitor])
    trainer.train()
    monitor = trainer.pop_callback(GPUMonitor)
    assert steps(whole(monitor.report)) == 8
    trainer = make(data=Tokens(5))
    trainer.add_callback(monitor)
    trainer.train()
    assert steps(whole(monitor.report)) == 5


def test_a_trainer_is_freed_as_soon_as_the_script_drops_it():
    """Left to the garbage collector, each persistent worker would take 5 s to stop."""
    make().train()  # an optimizer's first step imports torch.compile, which leaves cycles
    monitor = GPUMonitor()

    def freed(callbacks):
        trainer = make(callbacks=callbacks, **EVALUATED)
        trainer.train()
        trainer.evaluate()
        loader = trainer.callback_handler.train_dataloader
        dropped = [weakref.ref(part) for part in (trainer, trainer.model.head.weight, loader)]
        del trainer, loader
        return [part() is None for part in dropped]

    gc.disable()
    try:
        *_, loader_is_freed = freed([])  # an older Accelerate keeps it by itself
        assert freed([monitor]) == [True, True, loader_is_freed]
    finally:
        gc.enable()
    assert monitor.reports.keys() == {"fit", "evaluate"}


def test_training_twice_and_evaluating_are_runs_of_their_own():
    monitor = GPUMonitor()
    trainer = make(callbacks=[monitor], num_train_epochs=2, **EVALUATED)
    trainer.train()
    first = monitor.report
    trainer.evaluate()
    trainer.train()
    assert monitor.report is not first
    assert monitor.reports.keys() == {"fit", "evaluate"}
    assert (epochs(whole(monitor.report)), steps(monitor.report)) == ([0, 1], 16)
    assert pickle.loads(pickle.dumps(monitor)).report.verdict == monitor.report.verdict


@pytest.mark.parametrize(("step", "expected"), [(4, [1, 2]), (6, [1, 2]), (8, [2])])
def test_a_resumed_fit_numbers_its_epochs_as_the_trainer_does(step, expected):
    arguments = {"num_train_epochs": 3, "gradient_accumulation_steps": 2}
    make(save_strategy="steps", save_steps=2, **arguments).train()
    monitor = GPUMonitor()
    make(callbacks=[monitor], **arguments).train(f"out/checkpoint-{step}")
    assert (epochs(whole(monitor.report)), steps(monitor.report)) == (expected, 24 - 2 * step)


def test_max_steps_over_a_stream_that_ends_sooner():
    report = train(data=Stream(Tokens(6)), max_steps=8, gradient_accumulation_steps=2)
    assert (epochs(report), steps(report), untimed_warnings(report)) == ([0, 1, 2], 16, [])


def test_early_stopping():
    best = {"metric_for_best_model": "loss", "load_best_model_at_end": True}
    arguments = {"num_train_epochs": 9, "learning_rate": 0.0, "save_strategy": "epoch"}
    report = train(callbacks=[EarlyStoppingCallback()], **best, **arguments, **EVALUATED)
    assert (epochs(report), report.run.end.outcome) == ([0, 1], "finished")


def test_a_subclass_with_its_own_step_loss_and_log():
    class Custom(Trainer):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.log({"loss": 0.0, "own": True})
            return on_the_cpu(model(**inputs)["logits"]).mean()

        def log(self, logs, start_time=None):
            super().log({**logs, "reward": 1.0}, start_time)

    monitor = GPUMonitor()
    trainer = make(callbacks=[monitor], kind=Custom, logging_steps=4)
    trainer.train()
    assert untimed_warnings(whole(monitor.report)) == ["cpu-op/cpu-inputs"]
    ours = [row for row in rows(trainer) if "gpu/weights_on_gpu_pct" in row]
    assert [(row["step"], row["reward"], "own" in row) for row in ours] == [
        (4, 1, False),
        (8, 1, False),
    ]


def test_a_callback_may_predict_and_catch_an_error():
    class Samples(TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            trainer.predict(Tokens(2))
            with pytest.raises(TypeError):
                trainer.evaluate([{"labels": Tokens().ids[0]}])

    monitor = GPUMonitor()
    trainer = make(callbacks=[monitor, Samples()], num_train_epochs=2)
    trainer.train()
    report = whole(monitor.report)
    assert monitor.reports.keys() == {"fit"}
    assert (steps(report), report.run.end.outcome) == (16, "finished")


def raising(error, at):
    """A function that passes its argument on, until its call number `at`."""
    calls = iter(range(1, 1000))

    def function(value=None, *args, **kwargs):
        if next(calls) == at:
            raise error
        return value

    return function


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["model", "traced step", "loader", "optimizer", "callback"])
def test_an_error_ends_the_run_and_undoes_every_patch(place, kind):
    error = kind("planted")
    fail = raising(error, at=3 if place == "traced step" else 5)
    monitor = GPUMonitor()
    model = Net(fault=fail if place in ("model", "traced step") else None)
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), lr=0.1)
    trainer = make(model, callbacks=[monitor], given={"optimizers": (optimizer, None)})
    if place == "loader":
        trainer.data_collator = lambda samples, own=trainer.data_collator: own(fail(samples))
    elif place == "optimizer":
        optimizer.register_step_pre_hook(lambda *_: fail())
    elif place == "callback":
        trainer.add_callback(
            type("Fails", (TrainerCallback,), {"on_step_end": lambda *_, **__: fail()})
        )
    with pytest.raises(kind) as caught:
        trainer.train()
    assert caught.value is error
    assert patched(trainer) == []
    outcome = whole(monitor.report).run.end.outcome
    assert outcome == ("failed" if kind is ValueError else "interrupted")


@pytest.mark.parametrize("task", ["train", "evaluate"])
def test_an_error_that_passes_no_wrapper_ends_the_run_soon_after(task):
    monitor = GPUMonitor()
    trainer = make(callbacks=[monitor], given={"eval_dataset": Tokens()})
    fail = raising(ValueError(), 5)
    if task == "train":  # before `_run_epoch`, the Trainer called this from its outermost loop
        trainer.floating_point_ops = lambda inputs: fail(0)
    else:
        trainer.data_collator = lambda samples, own=trainer.data_collator: own(fail(samples))
    with pytest.raises(ValueError):
        getattr(trainer, task)()
    assert monitor.report.run.end.outcome == "failed"
    wait_until(lambda: not patched(trainer))


def needs_a_small_batch(hidden):
    if len(hidden) > BATCH:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB.")
    return hidden


def test_running_out_of_memory_is_explained():
    monitor = GPUMonitor()
    trainer = make(
        Net(fault=needs_a_small_batch), callbacks=[monitor], per_device_train_batch_size=8
    )
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert "per_device_train_batch_size" in find(monitor.report, "out-of-memory").advice


def test_auto_find_batch_size_reports_the_attempt_that_fitted(caplog):
    arguments = {"per_device_train_batch_size": 8, "auto_find_batch_size": True}
    report = train(Net(fault=needs_a_small_batch), **arguments)
    assert (report.run.end.outcome, untimed_warnings(report)) == ("finished", [])
    assert report.run.pipelines["train"].batch_size == BATCH
    assert caplog.text.count("WARNING [out-of-memory]") == 1


def test_fail_on_stops_the_fit():
    trainer = make(Net(fault=on_the_cpu), callbacks=[GPUMonitor(fail_on="cpu-op")])
    with pytest.raises(FindingError):
        trainer.train()
    assert patched(trainer) == []
