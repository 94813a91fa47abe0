"""The findings of a hand-written loop, each with its healthy twin."""

import gc
import io
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn, save
from torch.utils.data import DataLoader, Dataset

from tests.integration.kit import find, name, spin, warnings, whole
from tests.integration.lightning.loop_kit import Job, loader, nothing_compiled  # noqa: F401
from tools.device import DEVICE, gpu
from utilcallbacks.torch import GPUMonitor


def run(job, train, epochs, in_step=None, after=None, reads=True, **options):
    gc.collect()
    with GPUMonitor(*job.parts, **options) as monitor:
        for _ in range(epochs):
            for batch in monitor.epoch(train):
                loss = job.step(batch)
                if reads:
                    loss.item()
                if in_step:
                    in_step()
            if after:
                after(monitor)
    return whole(monitor.report)


class Photos(Dataset):
    def __init__(self, folder, count):
        self.file, self.count = folder / "photo.jpg", count
        noise = np.random.default_rng(0).integers(0, 256, (900, 900, 3), dtype=np.uint8)
        Image.fromarray(noise).save(self.file, quality=95)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        pixels = np.array(Image.open(self.file).convert("RGB").resize((16, 16)))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, index % 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        return torch.relu(x + self.norm(self.conv(x)))


@pytest.mark.parametrize("decodes", [True, False], ids=["as reported", "decoded ahead"])
def test_fine_tuning_a_frozen_resnet_on_jpegs_under_windows(decodes, nvml, tmp_path, caplog):
    nvml.put("wddm", 1)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), Block(), Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ).requires_grad_(False)
    model.append(nn.Linear(8, 2)).to(DEVICE)
    optimizer = torch.optim.SGD(model[-1].parameters(), lr=0.01, momentum=0.9)
    photos = Photos(tmp_path, 48)
    batches = DataLoader(photos if decodes else [photos[0]] * 20, batch_size=4, shuffle=True)
    running_loss = 0.0
    with GPUMonitor(model, optimizer) as monitor:
        for _ in range(2):
            for images, labels in monitor.epoch(batches):
                images, labels = images.to(DEVICE), labels.to(DEVICE)
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels)
                gpu.launch(0.02 if decodes else 0.25)
                loss.backward()
                optimizer.step()
                running_loss += loss.item()
    report = whole(monitor.report)
    assert report.verdict.ran_on == "gpu" and "ran on the GPU" in report.verdict.summary
    assert warnings(report) == ["input-bound/no-workers"] * decodes
    assert "Task Manager" in find(report, "readings-limited/wddm").message
    assert "KiB in use" in caplog.text and "GiB" in caplog.text
    if decodes:
        found = find(report, "input-bound")
        assert found.cost > 0.4 and "Image.open" in found.source


@pytest.mark.parametrize("fed", [False, True])
def test_unwrapped_validation_neither_adds_a_finding_nor_hides_one(fed):
    job = Job(0.025)

    def validate(_):
        with torch.no_grad():
            job.evaluate(loader(16))

    report = run(job, loader(10, 0 if fed else 0.06), 3, after=validate, reads=False)
    assert warnings(report) == ([] if fed else ["input-bound/no-workers"])
    assert fed or find(report, "input-bound").cost > 0.2


def test_wrapped_validation_has_its_own_findings():
    job = Job(0.02)

    def validate(monitor):
        with torch.no_grad():
            for batch in monitor.validation(loader(4)):
                torch.linalg.svdvals(job.model[0](batch.to(DEVICE)).cpu())

    report = run(job, loader(5), 2, after=validate)
    assert "svdvals" in find(report, "cpu-op").source


def plot_embeddings(_):
    spin(0.3)


@pytest.mark.parametrize("every_epoch", [True, False], ids=["each epoch", "once"])
def test_host_code_between_epochs(every_epoch):
    epochs = iter([False, False, True])
    after = plot_embeddings if every_epoch else lambda _: next(epochs) and time.sleep(0.6)
    report = run(Job(0.03), loader(12), 3, after=after)
    assert warnings(report) == ["host-code"] * every_epoch
    if every_epoch:
        found = find(report, "host-code")
        assert 0.3 < found.cost < 0.65 and "an epoch" in found.message


def test_host_code_in_the_step():
    report = run(Job(0.005), loader(20), 2, in_step=lambda: time.sleep(0.03), reads=False)
    assert warnings(report) == ["host-code"] and "sleep" in find(report, "host-code").source


class SlowDisk(io.BytesIO):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def write(self, data):
        time.sleep(0 if self.tell() else self.seconds)
        return super().write(data)


@pytest.mark.parametrize("where", ["between epochs", "in each step", "fast"])
def test_checkpoints(where):
    job = Job(0.03)

    def checkpoint(_=None):
        seconds = {"between epochs": 0.25, "in each step": 0.07, "fast": 0}[where]
        (torch.save if where == "between epochs" else save)(
            job.model.state_dict(), SlowDisk(seconds)
        )

    hook = "in_step" if where == "in each step" else "after"
    report = run(job, loader(12), 3, reads=hook == "after", **{hook: checkpoint})
    assert warnings(report) == ["loop-overhead/checkpoint"] * (where != "fast")
    if where != "fast":
        found = find(report, "loop-overhead")
        assert found.cost > 0.25 and found.file == __file__


def test_saving_with_safetensors_between_epochs(tmp_path):
    save_file = pytest.importorskip("safetensors.torch").save_file

    def checkpoint(_):
        until = time.perf_counter() + 0.25
        while time.perf_counter() < until:
            save_file(shard, tmp_path / "shard")

    shard = {"weight": torch.ones(1 << 20)}
    report = run(Job(0.03), loader(12), 3, after=checkpoint)
    assert warnings(report) == ["loop-overhead/checkpoint"]
    assert "save_file" in find(report, "loop-overhead").source


@pytest.mark.usefixtures("nothing_compiled")
@pytest.mark.simulated  # a real link is faster than these batches are large
@pytest.mark.parametrize("batch", ["large", "many", "modest"])
def test_the_loops_own_upload(batch):
    job = Job(0.03 if batch == "modest" else 0.002)
    shape, count = {"large": (1 << 24, 1), "many": (1 << 14, 600), "modest": (1 << 18, 1)}[batch]
    tensors = [torch.ones(shape) for _ in range(count)]
    gc.collect()
    with GPUMonitor(*job.parts) as monitor:
        for parts in monitor.epoch([tensors] * (100 if batch == "many" else 40)):
            moved = [part.view(-1, 16).to(DEVICE) for part in parts]
            job.step(moved[0][:8])
    report = whole(monitor.report)
    # The simulator takes milliseconds to free so much, and that is host code.
    found = [one for one in warnings(report) if (one, batch) != ("host-code", "large")]
    assert found == ["input-bound/batch-transfer"] * (batch != "modest")


@pytest.mark.parametrize("where", ["step", "between epochs", "validation", "validation in a step"])
def test_a_stall_is_a_loop_that_stands_still(where):
    job, steps = Job(0.03), iter(range(99))

    def pause(_=None):
        if "validation" in where:
            job.model.eval()
            job.evaluate(loader(50))
            job.model.train()
        else:
            time.sleep(1.5)

    hook = (
        {"in_step": lambda: next(steps) == 4 and pause()} if "step" in where else {"after": pause}
    )
    report = run(job, loader(6), 1, stall_timeout=0.7, **hook)
    assert ("stalled" in map(name, report.findings)) == ("validation" not in where)
