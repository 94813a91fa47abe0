"""The peak of each epoch, and what holds the memory at the steady peak."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from tests.integration.kit import PEAK_MARK, ours_on, untimed, untimed_warnings, whole
from tests.integration.kit_lightning import Net, fit, loader
from tests.integration.lightning.memory_kit import (
    MIB,
    block,
    nothing_is_kept_from_the_last_test,  # noqa: F401
)
from tools.device import DEVICE, gpu
from utilcallbacks.torch import GPUMonitor

counters = torch.get_device_module(DEVICE)


def near(mib):
    """Allows for a small model, and for the workspaces that CUDA's libraries keep."""
    return pytest.approx(mib + 40, abs=40)


def spiking(*mib_by_epoch):
    """A net with one long batch in each epoch of ten steps, which is never the traced one."""
    return Net(
        0, lambda net, _: net.global_step % 10 == 7 and block(mib_by_epoch[net.current_epoch])
    )


def peaks(report):
    return [epoch.metrics["gpu/mem_peak_mib"] for epoch in report.epochs]


def test_identical_epochs_have_the_same_exact_peak(caplog):
    report = fit(spiking(400, 400, 400), epochs=3)
    assert peaks(report) == [near(400)] * 3
    assert not report.peak_is_lower_bound
    assert not any(PEAK_MARK in epoch.metrics for epoch in report.epochs)
    assert "peak at least" not in " ".join(caplog.text.split())


def test_a_higher_peak_before_the_fit_leaves_what_was_measured_as_a_lower_bound(caplog):
    block(900)
    report = fit(Net(0, lambda net, loss: block(400)), epochs=2)
    assert peaks(report) == [near(400)] * 2
    assert report.peak_is_lower_bound
    assert [epoch.metrics[PEAK_MARK] for epoch in report.epochs] == [1, 1]
    assert "peak at least 4" in " ".join(caplog.text.split())
    assert "activations at least 4" in str(report)
    assert counters.max_memory_allocated() >= 900 * MIB


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_end"])
def test_the_users_resets_give_each_epoch_its_own_peak_and_read_as_without_us(hook):
    read = []

    def reset(*_):
        read.append(counters.max_memory_allocated() / MIB)
        counters.reset_peak_memory_stats()

    report = fit(
        spiking(400, 200, 100), epochs=3, callbacks=[pl.callbacks.LambdaCallback(**{hook: reset})]
    )
    assert peaks(report) == [near(400), near(200), near(100)]
    assert near(200) in read
    assert ours_on(torch._C) == []


def test_a_reset_in_a_compiled_function_compiles_nothing_of_ours():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def resets(loss):
        counters.reset_peak_memory_stats()
        return loss.sin()

    fit(Net(0, lambda net, loss: resets(loss.detach())), 5)
    assert len(graphs) == 1


class Tuned(Net):
    def __init__(self):
        super().__init__(0)
        self.tuned = set()

    def forward(self, x):
        if self.training not in self.tuned:  # as cuDNN does, in the first step of each mode
            self.tuned.add(self.training)
            counters.empty_cache()
            block(930 if self.training else 935)
            counters.empty_cache()
        y = super().forward(x)
        block(100)
        return y


def test_a_first_steps_workspace_is_not_the_steady_peak():
    gpu.set_memory_limit(1024 * MIB)
    gpu.set_caching(True)
    report = fit(Tuned(), 6, 3, epochs=2)
    assert untimed(report) == []
    assert "Not seen" not in report.verdict.summary
    assert peaks(report) == [near(935)] * 2
    assert report.memory.activations_mib == near(100)
    assert 1024 - report.memory.headroom_mib == near(100)


def test_a_gpu_that_every_step_fills_is_nearly_full_though_the_counter_stands_still():
    gpu.set_memory_limit(1024 * MIB)
    block(985)
    report = fit(Net(0, lambda net, loss: block(975)), 6)
    assert untimed_warnings(report) == ["memory-pressure/nearly-full"]


class Parts(nn.Module):
    """4 MiB each of trained, frozen and unused weights, of which the first are used twice."""

    def __init__(self):
        super().__init__()
        self.trained, self.tied, self.frozen, self.unused = (
            nn.Linear(1024, 1024, bias=False) for _ in range(4)
        )
        self.tied.weight = self.trained.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.tied(self.frozen(self.trained(x)))


@pytest.mark.parametrize("set_to_none", [False, True])
def test_the_split_of_a_hand_written_loop(set_to_none):
    model = Parts().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    with GPUMonitor(model, optimizer) as monitor:
        for batch in monitor.epoch([torch.ones(2, 1024)] * 5):
            model(batch.to(DEVICE)).sum().backward()
            block(200)
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    memory = whole(monitor.report).memory
    assert (memory.weights_mib, memory.gradients_mib, memory.optimizer_mib) == (12, 4, 8)
    assert memory.activations_mib == pytest.approx(counters.max_memory_allocated() / MIB - 24)
    assert memory.is_bound is False


@pytest.mark.usefixtures("virtual_time")
def test_the_headroom_leaves_out_the_context_and_other_processes(nvml):
    nvml.put("foreign", 2048 * MIB)
    report = fit(Net(0.05), loader(20, 0.05))
    metrics = report.epochs[0].metrics
    assert metrics["gpu/mem_device_mib"] > 2048 + 100
    free = report.run.capacity / MIB - metrics["gpu/mem_device_mib"]
    assert report.memory.headroom_mib == pytest.approx(free, abs=1)
