"""Fits on a device that behaves as Apple's MPS, with its driver and without, in virtual time."""

import io
import time
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger

from tests.integration.kit import find, whole
from tests.integration.kit_lightning import Net, fit, loader
from tests.integration.kit_time import about, blamed, in_virtual_time, said, sampled, silent
from tests.integration.lightning.loop_kit import Job
from tests.virtual.libraries import dispatch
from tools.device import DEVICE, gpu
from utilcallbacks.hardware.nvidia.handle import NvidiaHandle
from utilcallbacks.rules.diagnose.verdict import UNWATCHED
from utilcallbacks.torch import GPUMonitor

pytestmark = [in_virtual_time, pytest.mark.simulated]


@pytest.fixture(params=[False, True], ids=["no driver", "driver"])
def has_driver(request):
    with gpu.like_mps(utilization=request.param):
        yield request.param


@pytest.fixture
def driver():
    with gpu.like_mps(utilization=True):
        yield


@pytest.fixture
def no_driver():
    with gpu.like_mps():
        yield


class After(pl.Callback):
    def __init__(self, batch=lambda net: None, epoch=lambda net: None):
        self.batch, self.epoch = batch, epoch

    def on_train_batch_end(self, trainer, net, *_):
        self.batch(net)

    def on_train_epoch_end(self, trainer, net):
        self.epoch(net)


def read(net):
    net.latest = net.head.bias.item()


def evaluate(net):
    gpu.launch(0.5)
    read(net)


def score(model):
    """An evaluation that keeps the GPU busy, and that no traced step holds."""
    for _ in range(25):
        gpu.launch(0.03)
        dispatch(0.005)
        next(model.parameters()).sum().item()


def reads_and_scores(net):
    read(net)
    if net.global_step % 20 == 0:
        score(net)


def by_hand_and_then(work, every=None):
    """Each step ends in a read. `work` follows some of them, or else each epoch."""
    job = Job(0.04)
    with GPUMonitor(*job.parts) as monitor:
        for _ in range(3):
            for step, batch in enumerate(monitor.epoch(loader(22)), 1):
                loss = job.step(batch.to(DEVICE))
                loss.item()
                if every and step % every == 0:
                    work(job.parts[0])
            if not every:
                work(job.parts[0])
    return whole(monitor.report)


def by_hand_with_pauses(load_s, pause, non_blocking=False):
    """No step reads. `pause` is given the model after each epoch."""
    job = Job(0.05)
    with GPUMonitor(*job.parts) as monitor:
        for _ in range(4):
            for batch in monitor.epoch(loader(20, load_s)):
                job.step(batch.to(DEVICE, non_blocking=non_blocking))
            pause(job.parts[0])
    return whole(monitor.report)


def plot(model):
    next(model.parameters()).sum().item()
    time.sleep(1)


def with_bar(load_s):
    net = Net(0.05, lambda net, loss: net.log("loss", loss, prog_bar=True))
    return fit(net, loader(40, load_s), callbacks=[TQDMProgressBar()], enable_progress_bar=True)


def by_hand(load_s, reads=False, non_blocking=False):
    job = Job(0.05)
    with GPUMonitor(*job.parts) as monitor:
        for batch in monitor.epoch(loader(40, load_s)):
            loss = job.step(batch.to(DEVICE, non_blocking=non_blocking))
            if reads:
                loss.item()
    return whole(monitor.report)


def gain(faulty, fixed):
    before, after = (report.epochs[-1].metrics["gpu/step_ms"] for report in (faulty, fixed))
    return 1 - after / before


HEALTHY = {
    "blocked in the copy": lambda: fit(Net(0.05), 40),
    "blocked in the progress bar": lambda: with_bar(0),
    "blocked in a read": lambda: fit(Net(0.05, lambda net, loss: loss.item()), 40),
    "blocked in a callback": lambda: fit(Net(0.05), 40, callbacks=[After(read)]),
    "a hidden loader": lambda: fit(Net(0.05), loader(40, 0.04)),
    "a hidden callback": lambda: fit(Net(0.05), 40, callbacks=[After(lambda _: time.sleep(0.03))]),
    "hidden host code": lambda: fit(Net(0.05, lambda *_: time.sleep(0.03)), 40),
    "a callback's own GPU work": lambda: fit(
        Net(0.05), 10, callbacks=[After(epoch=evaluate)], epochs=4
    ),
    "hidden starts of epochs": lambda: fit(Net(0.2), loader(3, 0.08), epochs=6),
    "validation after long steps": lambda: fit(Net(0.05), 30, 1, val_check_interval=3),
    "a callback that now and then evaluates": lambda: fit(
        Net(0.04), 70, callbacks=[After(reads_and_scores)]
    ),
    "by hand, an evaluation after each epoch": lambda: by_hand_and_then(score),
    "by hand, an evaluation after some steps": lambda: by_hand_and_then(score, every=20),
    "by hand, a hidden loader": lambda: by_hand(0.04),
    "by hand, blocked in a read": lambda: by_hand(0, reads=True),
    "by hand, a hidden loader and a checkpoint": lambda: by_hand_with_pauses(
        0.04, partial(torch.save, f=io.BytesIO())
    ),
    "by hand, running ahead": lambda: by_hand(0.04, non_blocking=True),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_fit_is_silent(name, has_driver):
    report = HEALTHY[name]()
    silent(report)
    for finding in report.findings:
        assert finding.code in ("readings-limited", "host-sync")
        assert (finding.cost or 0) == about(0) if has_driver else finding.cost is None
    assert (UNWATCHED in str(report)) is not has_driver
    waits = report.time.gpu_wait
    assert waits["transfer"] == (0 if has_driver else None)
    assert waits["input"] == (about(0) if has_driver else None)


def test_a_logger_that_reads_in_each_step_is_silent(has_driver, tmp_path):
    net = Net(0.05, lambda net, loss: net.log("loss", loss))
    silent(fit(net, 40, logger=CSVLogger(tmp_path), log_every_n_steps=1))


def test_a_checkpoint_that_only_waits_for_the_last_step_is_silent(has_driver, tmp_path):
    silent(fit(Net(0.2), 3, epochs=6, enable_checkpointing=True, default_root_dir=tmp_path))


def test_a_checkpoint_that_waits_for_more_than_a_step_is_silent(has_driver, tmp_path):
    queues_work = After(epoch=lambda net: gpu.launch(1))
    options = {"enable_checkpointing": True, "default_root_dir": tmp_path}
    silent(fit(Net(0.05), 15, epochs=4, callbacks=[queues_work], **options))


def test_a_copy_that_waits_for_occasional_work_is_not_slow(no_driver):
    def reads_and_averages(net):
        read(net)
        if net.global_step % 10 == 0:
            gpu.launch(0.4)

    silent(fit(Net(0.05), 60, callbacks=[After(reads_and_averages)]))


class RunsAhead(Net):
    def transfer_batch_to_device(self, batch, device, _):
        return batch.to(device, non_blocking=True)

    def validation_step(self, batch, index):
        read(self)


def test_a_checkpoint_that_waits_for_a_whole_epochs_queue_is_silent(has_driver, tmp_path):
    silent(fit(RunsAhead(0.06), 12, epochs=6, enable_checkpointing=True, default_root_dir=tmp_path))


def test_a_validation_that_waits_for_a_whole_epochs_queue_is_silent(has_driver):
    silent(fit(RunsAhead(0.06), 12, 2, epochs=6))


def test_short_validations_are_not_charged_with_the_step_before(has_driver):
    class Quick(Net):
        def validation_step(self, batch, index):
            gpu.launch(0.002)

    silent(fit(Quick(0.05), 40, 2, val_check_interval=1))


@pytest.mark.parametrize("offset", range(2))
def test_a_read_in_some_steps_shows_no_cost_whichever_step_is_traced(no_driver, offset):
    def reads_now_and_then(net):
        if net.global_step % 2 == offset:
            read(net)

    report = fit(Net(0.05), loader(40, 0.02), callbacks=[After(reads_now_and_then)], epochs=2)
    silent(report)
    assert {finding.cost for finding in report.findings} == {None}


def test_long_validations_are_found(has_driver):
    report = fit(Net(0.05), 10, 40, epochs=3)
    assert blamed(report, "loop-overhead/validation").cost == sampled(0.8)


def test_a_slow_loader_beside_a_blocking_progress_bar_is_the_finding(has_driver):
    report = with_bar(0.06)
    finding = blamed(report, "input-bound/no-workers")
    assert finding.cost == about(gain(report, with_bar(0)))
    assert "pin_memory" not in str(report)


def test_a_read_that_ends_the_step_shows_the_loaders_cost(no_driver):
    report = by_hand(0.03, reads=True)
    assert blamed(report, "input-bound/no-workers").cost == about(gain(report, by_hand(0, True)))


def test_host_code_after_each_steps_read_has_its_cost(no_driver):
    report = by_hand_and_then(lambda _: time.sleep(0.04), every=1)
    assert blamed(report, "host-code").cost == sampled(0.5)


def test_host_code_between_epochs_has_the_drivers_idle_time(driver):
    report = by_hand_and_then(lambda _: time.sleep(0.88))
    assert blamed(report, "host-code").cost == sampled(0.5)


def test_with_the_driver_that_read_is_the_fix(driver):
    report = by_hand(0.03, reads=True)
    assert blamed(report, "host-sync/scalar-read").cost == sampled(gain(report, by_hand(0.03)))


SLOW_LOADERS = {
    "Lightning": lambda load_s: fit(Net(0.05), loader(40, load_s)),
    "by hand": by_hand,
}


@pytest.mark.parametrize("name", SLOW_LOADERS)
def test_a_slow_loader_has_the_drivers_idle_time(name, driver):
    report = SLOW_LOADERS[name](0.1)
    assert blamed(report, "input-bound/no-workers").cost == about(0.5)
    assert report.time.gpu_wait["input"] == about(0.5)
    assert gain(report, SLOW_LOADERS[name](0)) == sampled(0.5)


@pytest.mark.parametrize("name", SLOW_LOADERS)
def test_with_no_driver_it_is_named_without_a_cost(name, no_driver):
    report = SLOW_LOADERS[name](0.1)
    silent(report)
    finding = find(report, "input-bound/no-workers")
    assert finding.cost is None
    assert "%" not in finding.advice


def test_host_code_that_the_copy_exposes_is_the_finding_and_not_the_hidden_loader(driver):
    class Slow(Net):
        def training_step(self, batch, index):
            time.sleep(0.02)
            return super().training_step(batch, index)

    report = fit(Slow(0.05), loader(60, 0.015))
    finding = blamed(report, "host-code")
    assert finding.cost == sampled(gain(report, fit(Net(0.05), loader(60, 0.015))))
    assert "pin_memory" not in str(report)


def test_an_evaluation_does_not_take_a_slow_loaders_idle_time(driver):
    report = by_hand_with_pauses(0.1, score)
    assert blamed(report, "input-bound/no-workers").cost == sampled(1 / 2.75)


def test_an_evaluation_does_not_take_the_idle_time_of_host_code(driver):
    class Slow(Net):
        def training_step(self, batch, index):
            time.sleep(0.04)
            return super().training_step(batch, index)

    report = fit(Slow(0.05), 20, callbacks=[After(epoch=score)], epochs=4)
    assert blamed(report, "host-code").cost == sampled(0.8 / 2.55)


def test_host_code_beside_an_evaluation_is_the_finding(driver):
    report = by_hand_with_pauses(0.03, lambda model: (score(model), plot(model)))
    assert blamed(report, "host-code").source == "time.sleep(1)"


def test_a_loader_that_runs_ahead_does_not_take_a_pauses_idle_time(driver):
    report = by_hand_with_pauses(0.03, plot, non_blocking=True)
    assert blamed(report, "host-code").cost == sampled(0.5)


def test_of_a_callbacks_lines_the_one_after_its_read_is_named(driver):
    def around_a_read(net):
        time.sleep(0.04)
        net.head.bias.item()
        time.sleep(0.03)

    report = fit(Net(0.05), 80, callbacks=[After(around_a_read)])
    assert blamed(report, "loop-overhead/callback").source == "time.sleep(0.03)"


def test_a_callbacks_code_after_its_read_comes_before_a_hidden_loader(driver):
    def reads_and_averages(net):
        net.head.bias.item()
        time.sleep(0.06)
        gpu.launch(0.03)
        net.head.bias.detach().mul_(1)

    report = fit(Net(0.05), loader(80, 0.025), callbacks=[After(reads_and_averages)])
    assert blamed(report, "loop-overhead/callback").cost == sampled(0.06 / 0.14)


def test_a_slow_callback_has_the_drivers_idle_time(driver):
    report = fit(Net(0.02), 40, callbacks=[After(lambda _: time.sleep(0.06))])
    finding = blamed(report, "loop-overhead/callback")
    assert finding.cost == about(2 / 3)
    assert "after.on_train_batch_end" in said(finding)


def test_a_checkpoint_costs_what_outlasts_the_queued_step(has_driver, tmp_path):
    class Saved(Net):
        def on_save_checkpoint(self, checkpoint):
            time.sleep(0.55)

    report = fit(Saved(0.05), 10, epochs=6, enable_checkpointing=True, default_root_dir=tmp_path)
    assert blamed(report, "loop-overhead/checkpoint").cost == sampled(0.5)


@pytest.mark.parametrize("scene", ["blocked in the copy", "blocked in a read"])
def test_a_driver_that_is_stuck_at_0_is_not_believed(driver, monkeypatch, scene):
    monkeypatch.setattr(NvidiaHandle, "utilization_pct", lambda handle: 0)
    monkeypatch.setattr(NvidiaHandle, "utilization_history", lambda handle, max_age_s: ())
    report = HEALTHY[scene]()
    silent(report)
    assert report.epochs[0].metrics["gpu/util_pct"] is None
    assert UNWATCHED in report.verdict.summary
