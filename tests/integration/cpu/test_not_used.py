"""Why torch trains on the CPU. A CUDA build is stood in for by its version."""

import logging
import time

import lightning.pytorch as pl
import pytest
import torch

from tests.integration.kit import whole
from tests.integration.machines import (
    MISMATCH,
    NO_LIBRARY,
    NOT_LOADED,
    as_mac,
    assert_not_used,
    stage,
)
from utilcallbacks import FindingError
from utilcallbacks.lightning import GPUMonitor
from utilcallbacks.torch import GPUMonitor as LoopMonitor

STEPS = 6
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@pytest.fixture(autouse=True)
def a_host_with_a_gpu(nvml, virtual_time, monkeypatch, tmp_path):
    """In virtual time the driver answers at once, however busy the machine is."""
    stage(monkeypatch, tmp_path)


@pytest.fixture
def cuda_build(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.4")


class Net(pl.LightningModule):
    def __init__(self, on_step=lambda: None):
        super().__init__()
        self.layer, self.on_step = torch.nn.Linear(8, 1), on_step

    def training_step(self, batch, index):
        self.on_step()
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def batches(seconds=0.0):
    for _ in range(STEPS):
        time.sleep(seconds)
        yield torch.ones(4, 8)


def with_lightning(on_step=lambda: None, data=None, **options):
    monitor = GPUMonitor(**options)
    trainer = pl.Trainer(max_epochs=1, accelerator="auto", callbacks=[monitor], **QUIET)
    trainer.fit(Net(on_step), data or batches())
    return whole(monitor.report).to_dict()


def with_keras(on_step=lambda: None):
    import keras

    from utilcallbacks.keras import GPUMonitor

    assert keras.backend.backend() == "torch"
    model, monitor = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)]), GPUMonitor()
    model.compile("sgd", "mse")
    hook = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: on_step())
    x = torch.ones(4 * STEPS, 8).numpy()
    model.fit(x, x[:, :1], 4, callbacks=[monitor, hook], verbose=0)
    return whole(monitor.report).to_dict()


def with_a_loop(on_step=lambda: None):
    net = Net(on_step)
    optimizer = net.configure_optimizers()
    with LoopMonitor(net, optimizer) as monitor:
        for batch in monitor.epoch(list(batches())):
            net.training_step(batch, 0).backward()
            optimizer.step()
    return whole(monitor.report).to_dict()


@pytest.fixture(params=[with_lightning, with_keras, with_a_loop])
def fit(request, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    return request.param


def test_a_cpu_only_build(fit, caplog):
    said = []
    report = fit(lambda: said.append(caplog.text))
    assert_not_used(report, "cpu-only-build", ["CUDA build of torch"], ["driver", "toolkit"])
    assert "WARNING [gpu-not-used]" in said[0]  # before the first step
    assert caplog.text.count("WARNING [gpu-not-used]") == 1


def test_a_machine_with_no_gpu_gets_one_calm_line(fit, nvml, caplog):
    nvml.put("fail.nvmlInitWithFlags", NO_LIBRARY)
    assert_not_used(fit(), "no-gpu", never=["install", "driver"])
    ours = [record for record in caplog.records if record.name == "utilcallbacks"]
    assert {record.levelno for record in ours} == {logging.INFO}
    assert sum("no GPU was found" in record.getMessage() for record in ours) == 1


def test_a_cuda_wheel_on_a_machine_with_no_gpu(cuda_build, nvml):
    nvml.put("fail.nvmlInitWithFlags", NO_LIBRARY)
    assert_not_used(with_lightning(), "no-gpu")


def test_it_hides_a_slow_loader():
    assert_not_used(with_lightning(data=batches(0.2)), "cpu-only-build")


def test_a_driver_that_is_too_old(cuda_build, nvml):
    nvml.put("driver", "470.82.01")
    nvml.put("cuda", 11040)
    says = ["11.4", "12.4", "newer NVIDIA driver", "a build for CUDA 11"]
    assert_not_used(with_lightning(), "driver-too-old", says)


def test_a_container_with_no_gpu_devices(cuda_build, nvml, monkeypatch, tmp_path):
    stage(monkeypatch, tmp_path, container=True, bus=["NVIDIA"])
    nvml.put("fail.nvmlInitWithFlags", NO_LIBRARY)
    assert_not_used(with_lightning(), "no-container-access", ["--gpus all"], ["install", "driver"])


def test_a_cuda_image_on_a_host_with_no_gpu(cuda_build, nvml, monkeypatch, tmp_path):
    stage(monkeypatch, tmp_path, container=True)
    nvml.put("fail.nvmlInitWithFlags", NO_LIBRARY)
    assert_not_used(with_lightning(), "no-gpu")


def test_a_container_with_a_cpu_build_on_a_host_with_no_gpu(nvml, monkeypatch, tmp_path):
    stage(monkeypatch, tmp_path, container=True)
    nvml.put("fail.nvmlInitWithFlags", NO_LIBRARY)
    assert_not_used(with_lightning(), "no-gpu")


@pytest.mark.parametrize(
    ("error", "fix"), [(MISMATCH, "reboot"), (NOT_LOADED, "reboot"), (NO_LIBRARY, "install")]
)
def test_a_broken_driver(error, fix, cuda_build, nvml, monkeypatch, tmp_path):
    stage(monkeypatch, tmp_path, bus=["NVIDIA"])
    nvml.put("fail.nvmlInitWithFlags", error)
    assert_not_used(with_lightning(), "driver-broken", [fix], ["CPU-only", "no GPU"])


@pytest.mark.parametrize("mask", ["", "-1", "3"])
def test_a_mask_that_hides_every_card(mask, cuda_build, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    says = [f"CUDA_VISIBLE_DEVICES={mask!r}"]
    assert_not_used(with_lightning(), "hidden-by-env", says, ["driver", "install"])


def test_a_card_below_the_builds_minimum(cuda_build, nvml, monkeypatch):
    nvml.put("major", 3)
    nvml.put("minor", 5)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_70", "sm_80", "compute_90"])
    assert_not_used(with_lightning(), "unsupported-card", ["3.5", "7.0"], ["driver", "CPU-only"])


def test_another_makers_card(cuda_build, nvml, monkeypatch, tmp_path):
    stage(monkeypatch, tmp_path, bus=["AMD"])
    nvml.put("fail.nvmlInitWithFlags", NO_LIBRARY)
    assert_not_used(with_lightning(), "unsupported-card", ["ROCm"], ["driver"])


def test_a_colab_runtime_without_a_gpu(fit, cuda_build, nvml, monkeypatch, tmp_path):
    stage(monkeypatch, tmp_path, container=True)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release-colab")
    nvml.put("fail.nvmlInitWithFlags", NO_LIBRARY)
    assert_not_used(fit(), "cpu-runtime", ["Runtime > Change runtime type"], ["docker", "driver"])


def test_a_mac_whose_gpu_was_not_selected(nvml, monkeypatch):
    as_mac(monkeypatch)
    nvml.put("fail.nvmlInitWithFlags", NO_LIBRARY)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert_not_used(with_a_loop(), "not-selected", ["Apple GPU", '.to("mps")'], ["NVIDIA"])
    assert_not_used(with_lightning(), "not-selected", ['accelerator="gpu"'], ["NVIDIA", "CUDA"])


def test_no_cause_is_guessed(cuda_build):
    assert_not_used(with_lightning(), None, ["cannot reach", "torch.cuda.init()"])


def test_a_slow_driver_delays_the_warning_but_not_training(nvml):
    nvml.put("delay.nvmlInitWithFlags", 1_000_000)
    asked = []
    report = with_lightning(lambda: asked.append(nvml.get("calls.nvmlDeviceGetCount_v2")))
    assert_not_used(report, "cpu-only-build")
    assert asked[0] == 0


def test_fail_on_raises_before_the_first_step():
    steps = []
    with pytest.raises(FindingError, match="CPU-only build"):
        with_lightning(lambda: steps.append(1), fail_on="gpu-not-used")
    assert not steps


def test_it_can_be_ignored():
    report = with_lightning(ignore=["gpu-not-used"])
    assert not report["findings"] and report["verdict"]["ran_on"] == "cpu"
