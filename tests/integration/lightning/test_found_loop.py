"""A loop in which nothing is wrapped is found, however it is written.

A pass is followed from the fetch after the first update, so a run's first step is not counted.
"""

import gc
import itertools
import re
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset
from tqdm import tqdm

from tests.integration.kit import find, untimed_warnings, whole
from tests.integration.kit_lightning import Net, fit
from tests.integration.kit_time import about, blamed, in_virtual_time, silent
from tests.integration.lightning.loop_kit import (  # noqa: F401
    Job,
    counts,
    found_runs,
    loader,
    nothing_compiled,
)
from tools.device import DEVICE
from utilcallbacks.integrations.torch import discovery
from utilcallbacks.torch import GPUMonitor

pytestmark = pytest.mark.usefixtures("nothing_compiled")

BATCH = torch.ones(8, 16)


def on_the_cpu(batch):
    return torch.fft.fft(batch.to(DEVICE).cpu()).abs()


def is_planted_op(report):
    return (
        find(whole(report), "cpu-op").source == "return torch.fft.fft(batch.to(DEVICE).cpu()).abs()"
    )


def settle():
    torch.get_device_module(DEVICE).synchronize()


@pytest.mark.parametrize(
    "over",
    [
        iter,
        tqdm,
        lambda batches: (batch for _, batch in enumerate(batches)),
        lambda batches: (batch for batch, _ in zip(batches, loader(9), strict=False)),
        lambda batches: (batch for batch, _ in zip(batches, itertools.cycle(loader(2)))),
        lambda batches: itertools.islice(batches, 6),
    ],
    ids=["plain", "tqdm", "enumerate", "zip", "zip with cycle", "islice"],
)
@pytest.mark.parametrize("planted", [True, False])
def test_epochs_steps_and_ops(over, planted):
    train = loader(6)
    with found_runs() as reports:
        job = Job()
        for _ in range(3):
            job.train(on_the_cpu(batch) if planted else batch for batch in over(train))
    (report,) = reports
    assert counts(whole(report)) == (3, 17, 0)
    assert is_planted_op(report) if planted else untimed_warnings(report) == []


@in_virtual_time
def test_a_slow_loader_and_its_healthy_twin():
    def run(seconds):
        train = loader(40, seconds)
        with found_runs() as reports:
            job = Job(0.02)
            for batch in itertools.chain(train, train):
                job.step(batch)
        return whole(*reports)

    assert blamed(run(0.04), "input-bound/no-workers").cost == about(0.5)
    silent(run(0))


def test_passes_that_feed_no_model_begin_no_run():
    with found_runs() as reports:
        job, train = Job(device="cpu"), loader(6)
        assert sum(batch.mean() for batch in train) > 0
        kept = iter(train)
        next(kept)
        assert reports == []
        job.model.to(DEVICE)
        job.train(train)
    assert counts(whole(*reports)) == (1, 5, 0) and untimed_warnings(*reports) == []


@pytest.mark.parametrize("how", ["no_grad round it", "no_grad within", "eval"])
def test_validation_is_no_epoch(how):
    train, held_out = loader(6), loader(5)
    with found_runs() as reports:
        job = Job()
        for _ in range(3):
            job.model.train()
            job.train(train)
            job.model.train(how != "eval")
            with torch.set_grad_enabled(how != "no_grad round it"):
                for batch in held_out:
                    with torch.no_grad():
                        job.infer(batch)
            settle()
    assert counts(whole(*reports)) == (3, 17, 3)


def test_evaluation_on_the_training_set_is_no_epoch():
    train = loader(6)
    with found_runs() as reports:
        job = Job()
        for _ in range(3):
            job.model.train()
            job.train(train)
            job.model.eval()
            for batch in train:
                with torch.no_grad():
                    job.infer(batch)
            settle()
    assert counts(whole(*reports)) == (3, 17, 3)


@pytest.mark.parametrize("reads_ahead", [False, True])
def test_training_that_is_left_in_eval_mode_is_no_validation(reads_ahead):
    train = loader(6)
    with found_runs() as reports:
        job = Job()
        for _ in range(3):
            job.train(read_ahead(train) if reads_ahead else train)
            job.model.eval()
    epochs, _, validations = counts(whole(*reports))
    assert epochs == 3
    assert validations == reads_ahead  # its first fetch looks like one, once


@pytest.mark.parametrize("has_loader", [True, False])
def test_validation_after_the_first_update_belongs_to_the_fit(has_loader):
    with found_runs() as reports:
        job = Job()
        for step, batch in enumerate(loader(12) if has_loader else [BATCH] * 12):
            job.step(batch)
            if step == 0:
                with torch.no_grad():
                    job.evaluate(loader(6))
    (report,) = reports
    assert (whole(report).task, len(report.epochs)) == ("fit", 1)
    assert (report.epochs[0].metrics["gpu/input_wait_pct"] is not None) == has_loader


def test_a_new_dataset_in_the_place_of_a_dead_one_is_not_taken_for_it(monkeypatch):
    def same_place(value):  # as when Python uses a freed object's memory again
        return 0 if isinstance(value, Dataset) else id(value)

    monkeypatch.setattr(discovery, "id", same_place, raising=False)
    with found_runs() as reports:
        job = Job()
        for _ in range(3):
            job.train(DataLoader(Subset(BATCH, range(6))))
            for batch in DataLoader(Subset(BATCH, range(6))):
                with torch.no_grad():
                    job.infer(batch)
    assert len(whole(*reports).epochs) == 3


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_model_that_is_moved_to_the_cpu_to_be_saved_has_trained_on_the_gpu(has_loader):
    with found_runs() as reports:
        job = Job()
        job.train(itertools.islice(loader(20) if has_loader else [BATCH] * 20, 12))
        job.model.cpu()
    assert "ran on the GPU (100% of weights" in whole(*reports).verdict.summary
    assert reports[0].memory.weights_mib and untimed_warnings(*reports) == []


def test_evaluation_before_training_is_a_run_of_its_own():
    with found_runs() as reports:
        job = Job()
        with torch.no_grad():
            job.evaluate(loader(6))
        job.train(loader(6))
    assert [(whole(report).task, *counts(report)) for report in reports] == [
        ("predict", 1, 4, 0),
        ("fit", 1, 5, 0),
    ]


def test_accumulation_under_a_grad_scaler():
    with found_runs() as reports:
        job, scaler = Job(), torch.amp.GradScaler("cpu", enabled=False)
        for index, batch in enumerate(loader(24)):
            scaler.scale(job.infer(on_the_cpu(batch))).backward()
            if index % 8 == 7:
                scaler.step(job.optimizer)
    assert counts(*reports) == (1, 22, 0) and is_planted_op(*reports)


@pytest.mark.parametrize("every", [1, 5])
def test_two_models_that_train_together_are_one_run(every):
    with found_runs() as reports:
        critic, generator, unused = Job(), Job(), Job(device="cpu")
        for index, batch in enumerate(loader(12)):
            critic.step(batch)
            if index % every == every - 1:
                generator.step(batch)
    weights = sum(weight.numel() for weight in unused.model.parameters())
    assert whole(*reports).run.placement.weights == 2 * weights
    assert untimed_warnings(*reports) == []


def test_the_frozen_part_of_a_model_is_checked_too():
    with found_runs() as reports:
        model = nn.ModuleDict({"body": nn.Linear(16, 16), "head": nn.Linear(16, 1).to(DEVICE)})
        optimizer = torch.optim.SGD(model["head"].parameters(), 0.1)
        model["body"].requires_grad_(False)
        for batch in loader(6):
            model["head"](model["body"](batch).to(DEVICE)).sum().backward()
            optimizer.step()
    assert find(whole(*reports), "cpu-tensor").layer == "body"


@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize("has_loader", [True, False])
def test_each_fold_is_a_run(kept, has_loader):
    train, jobs = loader(8) if has_loader else [BATCH] * 11, []
    with found_runs() as reports:
        for _ in range(3):
            jobs = [*jobs, Job()] if kept else [Job()]
            jobs[-1].train(train)
    assert [counts(whole(report)) for report in reports] == [(1, 7, 0)] * 3


def test_a_new_optimizer_for_the_same_model_goes_on_with_its_run():
    with found_runs() as reports:
        job, train = Job(), loader(6)
        for _ in range(2):
            job.optimizer = torch.optim.Adam(job.model.parameters())
            job.train(train)
    assert counts(whole(*reports)) == (2, 11, 0)


def test_a_model_on_the_cpu_beside_a_gpu():
    with found_runs() as reports:
        job = Job(device="cpu")
        for batch in loader(6):
            job.model(batch).sum().backward()
            job.optimizer.step()
    assert untimed_warnings(whole(*reports)) == ["gpu-not-used/not-selected"]


@pytest.mark.parametrize(
    "batches",
    [
        lambda: [BATCH] * 30,
        lambda: (next(iter(loader(2))) for _ in range(30)),
        lambda: itertools.repeat(next(iter(loader(2))), 30),
    ],
    ids=["a list", "a new iterator for each", "one batch"],
)
@pytest.mark.parametrize("planted", [True, False])
def test_updates_mark_the_steps_that_no_loader_feeds(batches, planted):
    with found_runs() as reports:
        Job().train(on_the_cpu(batch) if planted else batch for batch in batches())
    (report,) = reports
    assert counts(whole(report)) == (1, 26, 0)
    assert is_planted_op(report) if planted else untimed_warnings(report) == []
    assert report.epochs[0].metrics["gpu/input_wait_pct"] is None
    assert "Not seen: the wait for input" in report.verdict.summary


@in_virtual_time
def test_a_cheap_get_batch_is_no_warning(caplog):
    data = torch.ones(1000, 16)

    def get_batch():
        return torch.stack([data[index] + 1 for index in torch.randint(1000, (512,))[:8]])

    with found_runs() as reports:
        Job(0.02).train(get_batch().repeat(64, 1) for _ in range(100))
    assert find(whole(*reports), "cpu-op").severity == "info"
    assert reports[0].verdict.ran_on == "gpu" and "WARNING" not in caplog.text


def test_steps_go_on_when_a_cycle_no_longer_asks_its_loader():
    with found_runs() as reports:
        Job().train(itertools.islice(itertools.cycle(loader(6)), 30))
    assert counts(whole(*reports)) == (2, 5 + 20, 0)


def test_weights_that_are_in_no_module():
    gc.collect()  # or another test's model would be taken for this one's
    with found_runs() as reports:
        image = torch.ones(64, device=DEVICE, requires_grad=True)
        optimizer = torch.optim.Adam([image])
        for _ in range(10):
            image.square().sum().backward()
            optimizer.step()
    assert (whole(*reports).verdict.ran_on, reports[0].run.placement.weights) == ("gpu", 64)


def test_an_optimizer_for_each_batch_is_one_run():
    with found_runs() as reports:
        job = Job()
        for batch in loader(8):
            attack = batch.to(DEVICE).requires_grad_()
            optimizer = torch.optim.SGD([attack], 0.1)
            for _ in range(6):
                job.model(attack).sum().backward()
                optimizer.step()
    assert counts(whole(*reports)) == (1, 7, 0)


@in_virtual_time
@pytest.mark.parametrize("has_loader", [True, False])
def test_what_a_script_does_after_training_is_no_fault(has_loader):
    with found_runs() as reports:
        job = Job(0.02)
        job.train(loader(150) if has_loader else [BATCH] * 150)
        for _ in range(100):
            time.sleep(1)
    silent(whole(*reports))


@in_virtual_time
def test_evaluation_between_updates_is_no_fault():
    with found_runs() as reports:
        job = Job(0.02)
        for step in range(300):
            job.step(BATCH)
            if step % 100 == 99:
                job.model.eval()
                with torch.no_grad():
                    job.evaluate([BATCH] * 50)
                job.model.train()
    silent(whole(*reports))


def test_it_leaves_a_trainer_and_a_block_to_their_own_monitors():
    with found_runs() as reports:
        assert len(fit(Net(0), 8).epochs) == 1
        job = Job()
        for wrap in (GPUMonitor.epoch, lambda _, batches: batches):
            with GPUMonitor(*job.parts) as monitor:
                job.train(wrap(monitor, loader(8)))
            assert len(whole(monitor.report).epochs) == 1
    assert reports == []


@in_virtual_time
@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_block_finds_a_loader_that_is_not_wrapped(has_optimizer):
    job = Job(0.02)
    with GPUMonitor(job.model, job.optimizer if has_optimizer else None) as monitor:
        for batch in loader(80, 0.04):
            job.step(batch)
    assert blamed(whole(monitor.report), "input-bound/no-workers").cost == about(0.5)


def test_a_block_that_moves_its_model_and_shows_no_loop_says_what_it_missed():
    job = Job(device="cpu")
    with GPUMonitor(*job.parts) as monitor:
        job.model.to(DEVICE)
    summary = whole(monitor.report).verdict.summary
    assert "100% of weights" in summary and "Not seen: its steps" in summary
    assert "Too short" not in summary


@in_virtual_time
def test_a_block_with_no_sign_of_a_loop_says_what_it_missed():
    job = Job(0.02)
    with GPUMonitor(*job.parts) as monitor, torch.no_grad():
        for _ in range(100):
            job.infer(BATCH).item()
            time.sleep(0.02)
    summary = whole(monitor.report).verdict.summary
    assert "100% of weights" in summary and "The GPU was busy 50% of 4" in summary
    assert "Not seen: its steps" in summary and "Too short" not in summary
    assert monitor.report.memory.weights_mib


@pytest.mark.parametrize("steps", [3, 9])
def test_a_warm_up_before_the_wrapped_loader_leaves_its_input_timed(steps):
    job = Job()
    with GPUMonitor(*job.parts) as monitor:
        job.train([BATCH] * steps)
        job.train(monitor.epoch(loader(8)))
    assert counts(whole(monitor.report)) == (1, 8, 0)
    assert monitor.report.epochs[0].metrics["gpu/input_wait_pct"] is not None


@pytest.mark.parametrize("over", [iter, itertools.cycle])
def test_a_loader_that_is_started_before_it_is_wrapped_is_followed_once(over):
    job = Job()
    with GPUMonitor(*job.parts) as monitor:
        job.train(monitor.epoch(itertools.islice(over(loader(12)), 12)))
    assert counts(whole(monitor.report)) == (1, 12, 0)


def gathered(batches, size):
    """Fetches all the micro-batches of an update, before the first is used."""
    batches = iter(batches)
    while group := list(itertools.islice(batches, size)):
        yield from group


def read_ahead(batches):
    batches = iter(batches)
    held = next(batches)
    for batch in batches:
        yield held
        held = batch
    yield held


@pytest.mark.parametrize("size", [2, 4, 7])
@pytest.mark.parametrize("planted", [True, False])
def test_a_loop_that_fetches_its_micro_batches_first(size, planted):
    job = Job()
    with GPUMonitor(job.model) as monitor:
        for batch in gathered(monitor.epoch(DataLoader(torch.rand(320, 16), 8)), size):
            job.infer(on_the_cpu(batch) if planted else batch).backward()
    report = whole(monitor.report)
    assert is_planted_op(report) if planted else untimed_warnings(report) == []
    assert report.run.traces["train"].gpu_ops > 0 and len(report.epochs) == 1


@in_virtual_time
def test_the_last_step_of_a_loader_that_is_read_ahead_is_in_its_epoch():
    job = Job(0.1)
    with GPUMonitor(*job.parts) as monitor:
        for _ in range(6):
            for batch in read_ahead(monitor.epoch(loader(4))):
                job.step(on_the_cpu(batch)).item()
    assert is_planted_op(monitor.report)
    assert monitor.report.epochs[-1].metrics["gpu/step_ms"] == pytest.approx(100, abs=1)
    assert counts(monitor.report) == (6, 25, 0)  # the first fetch was not known to be idle


@in_virtual_time
def test_a_slow_loader_whose_micro_batches_are_fetched_first():
    job = Job(0.02)
    with GPUMonitor(job.model) as monitor:
        for batch in gathered(monitor.epoch(loader(160, 0.04)), 4):
            job.step(batch)
    finding = blamed(whole(monitor.report), "input-bound/no-workers")
    # The GPU works on a step's last batch while the next step's are fetched.
    assert finding.cost == about(1 - 80 / (160 + 60))
    assert int(re.search(r"a batch takes (\d+) ms", finding.message)[1]) == pytest.approx(40, abs=1)
