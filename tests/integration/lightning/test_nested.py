"""A run that a callback starts within the fit does not end the fit's record, or add to it."""

import contextlib
import os

import lightning.pytorch as pl
import pytest

import utilcallbacks
from tests.integration.kit import find, ours_on, whole
from tests.integration.kit_lightning import Net, fit, loader, trainer
from tests.integration.lightning.loop_kit import counts
from tools.device import DEVICE
from utilcallbacks.lightning import GPUMonitor
from utilcallbacks.reports.html import page

pytestmark = pytest.mark.harmless


class Inner(Net):
    lr = 0.01
    test_step = Net.validation_step


def failing():
    return Inner(0, lambda module, loss: 1 / 0)


def caught(inner):
    with contextlib.suppress(ZeroDivisionError):
        inner.fit(failing(), loader(2))


RUNS = {
    "test": lambda inner: inner.test(Inner(0), loader(2), verbose=False),
    "validate": lambda inner: inner.validate(Inner(0), loader(2), verbose=False),
    "predict": lambda inner: inner.predict(Inner(0), loader(2)),
    "fit": lambda inner: inner.fit(Inner(0), loader(2), loader(2)),
    "tuner": lambda inner: pl.tuner.Tuner(inner).lr_find(
        Inner(0), loader(2), loader(2), num_training=2, update_attr=False
    ),
    "caught error": caught,
}


def at(hook, action):
    """A callback that calls `action(trainer)` in that hook, but not from within the action."""

    def method(self, runner, *_):
        if not running:
            running.append(True)
            action(runner)
            running.pop()

    running = []
    return type("Starter", (pl.Callback,), {hook: method})()


def assert_one_whole_fit(report, folder):
    assert (counts(whole(report)), report.outcome) == ((2, 8, 2), "finished")
    assert [epoch.epoch for epoch in report.epochs] == [0, 1]
    assert [utilcallbacks.load(record) for record in folder.iterdir()] == [report]


@pytest.mark.parametrize(
    ("run", "hook"),
    [(run, "on_train_epoch_end") for run in RUNS]
    + [("fit", "on_train_batch_end"), ("validate", "on_validation_start")]
    + [("caught error", "on_fit_start"), ("caught error", "on_train_epoch_start")],
)
def test_another_trainer_with_the_same_callbacks_and_profiler(run, hook, tmp_path):
    def start(outer):
        options = {"profiler": outer.profiler, "default_root_dir": tmp_path}
        RUNS[run](trainer(outer.callbacks, limit_val_batches=1.0, **options))

    monitor = GPUMonitor(output_dir=tmp_path / "runs")
    report = fit(Net(0), 4, 1, monitor, [at(hook, start)], epochs=2)
    assert_one_whole_fit(report, tmp_path / "runs")


def test_the_same_trainer_tests_between_epochs(tmp_path):
    def test(runner):
        state = runner.state.fn, runner.state.stage, runner.state.status
        optimizers = runner.optimizers
        runner.test(net, loader(3), verbose=False)
        runner.state.fn, runner.state.stage, runner.state.status = state
        net.to(DEVICE)
        for values in optimizers[0].state.values():
            values["momentum_buffer"] = values["momentum_buffer"].to(DEVICE)

    class WithLoaders(Inner):  # `test` makes the Trainer forget those that `fit` was given
        def train_dataloader(self):
            return loader(4)

        def val_dataloader(self):
            return loader(1)

    net, monitor = WithLoaders(0), GPUMonitor(output_dir=tmp_path)
    report = fit(net, 4, 1, monitor, [at("on_train_epoch_end", test)], epochs=2)
    assert_one_whole_fit(report, tmp_path)


def test_the_learning_rate_is_searched_in_the_middle_of_the_fit(tmp_path):
    class Again(pl.callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, runner, module):
            if runner.current_epoch == 1:
                self.lr_find(runner, module)

    class Counter(pl.Callback):
        steps = 0

        def on_train_batch_end(self, *_):
            self.steps += 1

    counter, finder = Counter(), Again(num_training_steps=6, update_attr=False)
    report = fit(Inner(0), 4, callbacks=[finder, counter], epochs=3, default_root_dir=tmp_path)
    assert counts(report)[1] == counter.steps
    assert [epoch.epoch for epoch in report.epochs] == [0, 1, 2]


def test_an_inner_error_that_nobody_catches_ends_the_fit():
    starter = at("on_train_epoch_end", lambda o: trainer(o.callbacks).fit(failing(), loader(1)))
    monitor = GPUMonitor()
    runner = trainer([starter, monitor], 2)
    with pytest.raises(ZeroDivisionError):
        runner.fit(Net(0), loader(4))
    assert "Stopped by ZeroDivisionError" in whole(monitor.report).verdict.summary
    assert not ours_on(runner.profiler)
    assert len(fit(Net(0), 2, monitor=monitor).epochs) == 1


def test_a_script_with_a_secret_in_a_folder_whose_name_is_not_utf_8(tmp_path, caplog):
    odd = os.fsdecode(b"caf\xe9")
    line = 'dict(password="swordfish", w=module.body.weight.detach().cpu().exp())'
    script = tmp_path / odd / "train.py"
    script.parent.mkdir()
    script.write_text(f"def after(module, loss):\n    {line}\n")
    exec(compile(script.read_text(), script, "exec"), names := {})
    net = Net(0, names["after"])
    net.add_module(odd, Net().head)
    report = fit(net, 4, 1, GPUMonitor(output_dir=tmp_path / "runs"), epochs=2)
    assert_one_whole_fit(report, tmp_path / "runs")
    assert find(report, "cpu-op").source == line.replace("swordfish", "***")
    for text in (caplog.text, report.path.read_text("utf-8"), page(report)):
        assert b"password=" in text.encode() and "swordfish" not in text
