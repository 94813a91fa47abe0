"""Steps that are too small, compiled again, or on a slow path."""

import time

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from tests.integration.kit import find, warnings
from tests.integration.kit_lightning import Net, fit
from tests.integration.kit_time import blamed, printed, said, silent
from tools.device import DEVICE, gpu
from utilcallbacks.records.thresholds import LIMITS

SECONDS_A_SAMPLE = 2e-6


class Tiny(Net):
    """A few dozen weights in float64, whose GPU time follows the batch."""

    def __init__(self, batch):
        super().__init__(batch * SECONDS_A_SAMPLE)
        self.body, self.head = torch.nn.Linear(4, 6).double(), torch.nn.Linear(6, 1).double()

    def on_train_batch_end(self, outputs, batch, index):
        if index % 20 == 0:
            self.latest = outputs["loss"].item()


class UntilJudged(pl.Callback):
    """Stops after twice the steady time and steps that a verdict needs, on a machine of any speed.

    The trainer's `max_time` would also count the warm-up, which can use all of it.
    """

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        steady_steps = trainer.global_step - LIMITS.warm_up_steps
        if steady_steps == 1:  # the monitor has read its trace of the step before
            self.until = time.monotonic() + 2 * LIMITS.least_steady_s
        if steady_steps >= 2 * LIMITS.least_steady_steps and time.monotonic() > self.until:
            trainer.should_stop = True


def judged(model, batches):
    report = fit(model, batches, callbacks=[UntilJudged()])
    assert "Too short" not in str(report)
    return report


def on_the_gpu(steps):
    batch = torch.rand(8, 4, dtype=torch.float64, device=DEVICE)
    return DataLoader([batch] * steps, batch_size=None)


def test_low_utilization_is_normal_for_a_tiny_model():
    finding = blamed(judged(Tiny(8), on_the_gpu(10_000)), "small-steps")
    assert "normal" in finding.message
    assert "larger batch" in finding.advice
    assert "the CPU may be faster" in finding.advice
    assert "workers" not in said(finding)


def test_with_a_far_larger_batch_there_is_no_warning():
    silent(fit(Tiny(15_000), on_the_gpu(50)))


def test_float64_matters_only_where_the_card_is_slow_at_it_and_is_the_limit(nvml):
    nvml.put("major", 8)
    nvml.put("minor", 6)
    assert warnings(fit(Tiny(15_000), on_the_gpu(50))) == ["slow-path/float64"]
    assert warnings(judged(Tiny(8), on_the_gpu(10_000))) == ["small-steps"]


def test_nothing_calls_a_mig_slice_idle(nvml):
    nvml.put("mig", 1)
    silent(judged(Tiny(8), on_the_gpu(10_000)))


def test_the_trainers_anomaly_detection_hides_its_syncs(caplog):
    report = fit(Net(0.01), 80, detect_anomaly=True)
    assert warnings(report) == ["slow-path/anomaly-detection"]
    assert "debugging" in find(report, "slow-path").advice
    assert printed(caplog) == ["slow-path", "epoch", "verdict"]


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_an_anomaly_block_inside_the_step():
    class Debugged(Net):
        def training_step(self, batch, index):
            with torch.autograd.detect_anomaly():
                return super().training_step(batch, index)

    assert warnings(fit(Debugged(), 10)) == ["slow-path/anomaly-detection"]


def test_launch_blocking_is_read_from_the_environment(monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    assert warnings(fit(train=6)) == ["slow-path/launch-blocking"]


def test_a_loop_over_the_samples():
    class Looped(Net):
        def training_step(self, batch, index):
            gpu.launch(0.002)
            losses = [self(sample).square().sum() for sample in batch]
            return torch.stack(losses).mean()

    batches = DataLoader([torch.rand(128, 16)] * 1000, batch_size=None)
    report = judged(Looped(), batches)
    assert "for sample in batch" in blamed(report, "slow-path/per-sample-loop").source


class Compiled(Net):
    def __init__(self, lengths):
        super().__init__(0.03)
        torch._dynamo.reset()
        self.lengths = lengths
        self.pool = torch.compile(lambda x: x.tanh().mean(), backend="eager", dynamic=False)

    def training_step(self, batch, index):
        self.pool(batch.repeat(1, 1 + index % self.lengths)).item()
        return super().training_step(batch, index)


def test_compiling_for_each_new_shape():
    with torch._dynamo.config.patch(cache_size_limit=64):
        report = fit(Compiled(lengths=40), 40)
    assert "dynamic=True" in blamed(report, "recompiling/torch-compile").advice


def test_compiling_at_the_start_is_reported_apart():
    report = fit(Compiled(lengths=2), 45)
    silent(report)
    assert report.time.compile_s > 0
