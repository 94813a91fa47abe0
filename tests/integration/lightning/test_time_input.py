"""The GPU waits for batches."""

import os
import re
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.integration.kit import find, warnings
from tests.integration.kit_lightning import Batches, Net, fit, loader
from tests.integration.kit_time import (
    blamed,
    compute,
    confined_to,
    needs_two_cores,
    printed,
    said,
    silent,
)


def read_loss(net, loss):
    net.latest = loss.item()


@needs_two_cores
def test_no_workers_is_said_once_and_within_the_epoch(caplog):
    report = fit(train=loader(45, 0.06))
    finding = blamed(report, "input-bound/no-workers")
    assert finding.cost == pytest.approx(2 / 3, abs=0.15)
    assert finding.source == "self.work(self.seconds)"
    workers = int(re.search(r"num_workers=(\d+)", finding.advice)[1])
    assert 1 <= workers <= len(os.sched_getaffinity(0))
    assert printed(caplog) == ["input-bound", "epoch", "verdict"]
    assert report.time.gpu_wait["input"] > 0.5 > report.time.gpu_wait["step"]
    assert sum(report.time.host.values()) == pytest.approx(1, abs=0.01)


def test_a_loader_behind_queued_kernels_costs_nothing(caplog):
    report = fit(Net(0.04), loader(70, 0.015))
    silent(report)
    assert report.epochs[0].metrics["gpu/input_wait_pct"] > 30
    assert "(overlapped)" in caplog.text
    assert report.time.host["input"] > 0.3 > report.time.gpu_wait["input"]


@needs_two_cores
def test_one_read_exposes_that_loader():
    report = fit(Net(0.04, read_loss), loader(35, 0.017))
    assert warnings(report) == ["host-sync/scalar-read"]
    assert find(report, "host-sync").cost == pytest.approx(0.37, abs=0.15)
    assert find(report, "input-bound").cost == pytest.approx(0.3, abs=0.12)


def test_a_loader_that_has_long_been_slow_keeps_its_cost():
    report = fit(Net(0.002), loader(500, 0.012))
    waiting = report.time.host["input"] - 0.002 / (report.epochs[0].metrics["gpu/step_ms"] / 1e3)
    assert report.time.gpu_wait["input"] == pytest.approx(waiting, abs=0.15)
    assert find(report, "input-bound").severity == "warning"


@needs_two_cores
def test_too_few_workers_and_enough():
    finding = blamed(fit(train=loader(25, 0.06, num_workers=1)), "input-bound/too-few-workers")
    assert int(re.search(r"num_workers=(\d+)", finding.advice)[1]) > 1
    silent(fit(Net(0.05), loader(40, 0.06, num_workers=2)))


@pytest.mark.parametrize("workers", [0, 3])
def test_one_core_is_never_told_to_add_workers(workers):
    with confined_to(1):
        report = fit(Net(0.01), loader(30, 0.05, compute, num_workers=workers))
    finding = blamed(report, "input-bound/too-few-cores")
    assert "may use 1 core" in finding.message
    assert "scheduler" in finding.advice
    assert "workers" not in finding.advice


def multiply(seconds):
    image, end = torch.rand(400, 400), time.perf_counter() + seconds
    while time.perf_counter() < end:
        image @ image


@needs_two_cores
def test_workers_with_many_busy_threads():
    threads = {"num_workers": 2, "worker_init_fn": lambda _: torch.set_num_threads(6)}
    with confined_to(2):
        report = fit(train=loader(30, 0.12, multiply, **threads))
    assert "one thread" in blamed(report, "input-bound/thread-oversubscription").advice


@needs_two_cores
def test_a_thread_count_that_workers_do_not_use_is_not_blamed(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "16")
    with confined_to(2):
        report = fit(Net(0.01), loader(30, 0.08, compute, num_workers=2))
    blamed(report, "input-bound/too-few-cores")


@needs_two_cores
@pytest.mark.parametrize("reads", [True, False])
def test_workers_that_wait_are_blamed_on_storage_only_if_they_read(reads, tmp_path):
    (tmp_path / "image").write_bytes(bytes(200_000 * reads))

    def fetch(seconds):
        (tmp_path / "image").read_bytes()
        time.sleep(seconds)

    with confined_to(2):
        report = fit(train=loader(30, 0.12, fetch, num_workers=2))
    blamed(report, "input-bound/slow-storage" if reads else "input-bound")


@needs_two_cores
def test_an_iterable_dataset_must_be_sharded_first():
    class Stream(IterableDataset):
        def __iter__(self):
            return map(Batches(25, 0.06).__getitem__, range(25))

    report = fit(train=DataLoader(Stream(), batch_size=None))
    assert "shard" in blamed(report, "input-bound/no-workers").advice


@needs_two_cores
def test_a_slow_validation_loader():
    report = fit(Net(0.02, read_loss), 8, loader(4, 0.1), epochs=3)
    assert "validation batch" in find(report, "input-bound/no-workers").message
    assert report.verdict.bottleneck == "input-bound"


def test_a_slow_transfer():
    class Heavy(Net):
        def transfer_batch_to_device(self, batch, device, index):
            moved = batch.to(device)
            time.sleep(0.04)
            return moved

    finding = blamed(fit(Heavy(), 25), "input-bound/batch-transfer")
    assert "pin_memory" in finding.advice


class ReadsEachEpoch(Net):
    def on_train_epoch_end(self):
        self.norm = self.head.weight.norm().item()


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_start_again_each_epoch(persistent):
    slow = {"worker_init_fn": lambda _: time.sleep(0.3), "persistent_workers": persistent}
    report = fit(ReadsEachEpoch(0.03), loader(12, num_workers=2, **slow), epochs=3)
    if persistent:
        silent(report)
    else:
        finding = blamed(report, "epoch-start-stall/worker-restart")
        assert "persistent_workers=True" in finding.advice
        assert finding.cost == pytest.approx(0.5, abs=0.17)


def test_epochs_too_short_to_prefetch():
    batches = loader(4, 0.1, num_workers=4, persistent_workers=True)
    report = fit(ReadsEachEpoch(0.03), batches, epochs=7)
    assert "4 batches" in blamed(report, "epoch-start-stall/few-batches").message


def test_a_slow_sampler_is_named_and_no_cause_is_guessed():
    class Balanced:
        def __len__(self):
            return 10

        def __iter__(self):
            time.sleep(0.25)
            return iter(range(10))

    report = fit(ReadsEachEpoch(), loader(10, sampler=Balanced()), epochs=4)
    assert blamed(report, "epoch-start-stall").source == "time.sleep(0.25)"


@needs_two_cores
def test_a_loader_that_slows_late_in_the_run(caplog):
    def fetch(seconds):
        time.sleep(seconds if net.current_epoch == 2 else 0.001)

    net = ReadsEachEpoch()
    report = fit(net, loader(45, 0.06, fetch), epochs=3)
    blamed(report, "input-bound/no-workers")
    assert printed(caplog) == ["epoch", "epoch", "input-bound", "epoch", "verdict"]


@needs_two_cores
def test_the_queue_stands_in_for_utilization_on_a_mig_slice(nvml):
    nvml.put("mig", 1)
    report = fit(train=loader(25, 0.06))
    assert report.epochs[0].metrics["gpu/util_pct"] is None
    assert blamed(report, "input-bound/no-workers").cost == pytest.approx(2 / 3, abs=0.15)
    healthy = fit(Net(0.04), loader(60, 0.015))
    silent(healthy)
    assert not any("idle" in said(finding) for finding in healthy.findings if finding.cost)
