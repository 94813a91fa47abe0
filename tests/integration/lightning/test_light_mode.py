"""Light mode under Lightning and in hand-written loops, in virtual time."""

import time

import lightning.pytorch as pl
import pytest
import torch

from tests.integration.kit import find, ours_on, warnings, whole
from tests.integration.kit_light import MAX_CALLS, SETTLED, STEP_S, Script, steps_of
from tests.integration.kit_lightning import Net, fit, loader, paced, trainer
from tests.integration.kit_time import about, blamed, in_virtual_time, silent
from tests.integration.lightning.loop_kit import Job, counts, found_runs
from utilcallbacks import torch as by_hand
from utilcallbacks.lightning import GPUMonitor

pytestmark = [in_virtual_time, pytest.mark.simulated]


@pytest.fixture
def monitor():
    return GPUMonitor()


class EachStep(pl.Callback):
    def __init__(self, script):
        self.script = script

    def on_train_batch_end(self, *_):
        self.script()


def test_a_step_is_only_counted_and_the_weights_are_the_same(monitor):
    def weights(callbacks):
        torch.manual_seed(0)
        net = Net(STEP_S, paced)
        bar = pl.callbacks.TQDMProgressBar()
        trainer([bar, *callbacks], enable_progress_bar=True).fit(net, loader(300))
        return [weight.cpu() for weight in net.parameters()]

    script = Script()
    with script.counting_calls():
        monitored = weights([monitor, EachStep(script)])
    assert all(map(torch.equal, monitored, weights([])))
    assert script.usual_calls <= MAX_CALLS
    assert steps_of(whole(monitor.report)) == 300
    assert monitor.report.time.light_s > 15


def test_epochs_validation_and_checkpoints_are_still_followed(monitor, tmp_path):
    class Reads(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            seen.append(trainer.callback_metrics["gpu/step_ms"].item())

    class SlowToSave(Net):
        def on_save_checkpoint(self, checkpoint):
            time.sleep(0.25)

    seen = []
    saves = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=70)
    options = {"epochs": 3, "enable_checkpointing": True, "val_check_interval": 50}
    report = fit(SlowToSave(STEP_S, paced), 120, 4, monitor, [Reads(), saves], **options)
    silent(report)
    assert report.time.light_s > 15
    assert counts(report) == (3, 360, 6)
    assert seen == [epoch.metrics["gpu/step_ms"] for epoch in report.epochs]
    assert report.time.host["checkpoint"] * report.time.steady_s == about(5 * 0.25)


def test_a_long_callback_is_timed_and_is_no_stall(monitor):
    report = fit(Net(STEP_S, paced), 260, monitor=monitor, callbacks=[EachStep(Script(at_250=60))])
    assert report.time.light_s > 5
    assert "stalled" not in warnings(report)
    assert report.time.host["callbacks"] == about(60 / report.time.steady_s)


def test_a_late_cpu_op_is_found(monitor):
    def after(net, loss):
        paced(net, loss)
        if net.global_step > 250:
            torch.cumsum(net.body.weight.detach().cpu().repeat(8, 8), 0)
            time.sleep(STEP_S)

    report = fit(Net(STEP_S, after), 400, monitor=monitor)
    assert report.time.light_s > 5
    assert "cumsum" in find(report, "cpu-op").source


def test_a_loader_that_hangs_is_named(monitor):
    batches = loader(260, 1, Script(at_250=60))
    report = fit(Net(STEP_S, paced), batches, monitor=monitor)
    assert report.time.light_s > 5
    assert [stall.phase for stall in report.run.stalls] == ["input"]


def test_a_callbacks_own_validation_adds_no_steps(monitor):
    class Validates(pl.Callback):
        def on_train_batch_end(self, fitting, module, *_):
            if fitting.global_step == 250:
                trainer([monitor], limit_val_batches=1.0).validate(Net(0), loader(3), verbose=False)

    report = fit(Net(STEP_S, paced), 260, monitor=monitor, callbacks=[Validates()])
    assert report.time.light_s > 5
    assert counts(report) == (1, 260, 0)


def test_an_error_ends_the_run_and_leaves_nothing_behind(monitor):
    class Raises(pl.Callback):
        def on_exception(self, *_):
            raise KeyError

    fitting = trainer([Raises(), monitor, EachStep(Script(at_250=ValueError()))])
    with pytest.raises(KeyError):
        fitting.fit(Net(STEP_S, paced), loader(260))
    assert monitor.report.time.light_s > 5
    assert whole(monitor.report).run.end.error == "ValueError"
    assert not ours_on(fitting, fitting.profiler, fitting.fit_loop, fitting._logger_connector)


def step_and_wait(job, batch):
    job.step(batch).item()  # utilcallbacks: ignore


def test_a_hand_written_loop():
    job = Job(STEP_S)
    script = Script()
    with script.counting_calls(), by_hand.GPUMonitor(*job.parts) as monitor:
        for _ in range(2):
            for index, batch in enumerate(monitor.epoch(loader(200))):
                if script.step == 350:
                    break
                step_and_wait(job, batch)
                script()
                if index == 100:
                    with torch.no_grad():
                        job.evaluate(monitor.validation(loader(3)))
    silent(whole(monitor.report))
    assert monitor.report.time.light_s > 15
    assert script.usual_calls <= MAX_CALLS
    assert counts(monitor.report) == (2, 350, 2)


def test_a_hand_written_loop_whose_loader_turns_slow():
    job = Job(STEP_S)
    script = Script()
    batches = loader(500, 2 * STEP_S, lambda seconds: time.sleep(seconds * (script.step > SETTLED)))
    with by_hand.GPUMonitor(*job.parts) as monitor:
        for batch in monitor.epoch(batches):
            job.step(batch)
            script()
    assert monitor.report.time.light_s > 2
    blamed(whole(monitor.report), "input-bound/no-workers")


def test_a_loop_that_gathers_its_batches_stays_in_detail():
    job = Job(STEP_S)
    with by_hand.GPUMonitor(*job.parts) as monitor:
        batches = iter(monitor.epoch(loader(500)))
        for first, second in zip(batches, batches, strict=True):
            step_and_wait(job, first + second)
    assert whole(monitor.report).time.light_s == 0
    assert monitor.report.time.steady_s > 30


def test_a_skipped_batch_does_not_end_it():
    job = Job(STEP_S)
    with by_hand.GPUMonitor(*job.parts) as monitor:
        for index, batch in enumerate(monitor.epoch(loader(300))):
            if index not in (10, 140):
                step_and_wait(job, batch)
    assert whole(monitor.report).time.light_s > 15


def test_a_loop_that_is_found():
    def report_of(steps):
        job = Job(STEP_S)
        with found_runs() as reports:
            for _ in range(2):
                for batch in loader(steps):
                    step_and_wait(job, batch)
        return whole(*reports)

    report = report_of(150)
    silent(report)
    assert report.time.light_s > 15
    assert steps_of(report) == steps_of(report_of(10)) + 2 * 140
