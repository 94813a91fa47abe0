"""The findings of a hand-written loop, each with its healthy twin, in virtual time."""

import io
import time

import pytest
import torch
from torch import nn, save
from torch.utils.data import DataLoader, Dataset

from tests.integration.kit import find, name, warnings, whole
from tests.integration.kit_time import about, in_virtual_time, sampled, silent
from tests.integration.lightning.loop_kit import Job, loader, nothing_compiled  # noqa: F401
from tests.virtual.libraries import library_call
from tools.device import DEVICE, gpu
from utilcallbacks.torch import GPUMonitor

pytestmark = in_virtual_time

decode_jpeg = library_call("PIL/ImageFile.py", "load")
copy_to_gpu = library_call("torch/_tensor.py", "to")


def run(job, train, epochs, in_step=None, after=None, reads=True, **options):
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
    def __len__(self):
        return 48

    def __getitem__(self, index):
        decode_jpeg(0.015)
        return torch.rand(3, 16, 16), index % 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)

    def forward(self, x):
        return torch.relu(x + self.norm(self.conv(x)))


@pytest.mark.parametrize("decodes", [True, False], ids=["as reported", "decoded ahead"])
def test_fine_tuning_a_frozen_resnet_on_jpegs_under_windows(decodes, nvml, caplog):
    nvml.put("wddm", 1)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), Block(), Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ).requires_grad_(False)
    model.append(nn.Linear(8, 2)).to(DEVICE)
    optimizer = torch.optim.SGD(model[-1].parameters(), lr=0.01, momentum=0.9)
    photos = Photos()
    batches = DataLoader(photos if decodes else [photos[0]] * 20, batch_size=4, shuffle=True)
    running_loss = 0.0
    with GPUMonitor(model, optimizer) as monitor:
        for _ in range(2):
            for images, labels in monitor.epoch(batches):
                images = images.to(DEVICE)
                labels = labels.to(DEVICE)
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
    assert "KiB of 8.0 GiB" in caplog.text
    if decodes:
        found = find(report, "input-bound")
        assert found.cost == about(0.75)
        assert found.source == "decode_jpeg(0.015)"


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
    time.sleep(0.3)


@pytest.mark.parametrize("every_epoch", [True, False], ids=["each epoch", "once"])
def test_host_code_between_epochs(every_epoch):
    epochs = iter([False, False, True])
    after = plot_embeddings if every_epoch else lambda _: next(epochs) and time.sleep(0.6)
    report = run(Job(0.03), loader(12), 3, after=after)
    assert warnings(report) == ["host-code"] * every_epoch
    if every_epoch:
        found = find(report, "host-code")
        assert found.cost == sampled(0.3 / 0.66)
        assert "an epoch" in found.message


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

    class Shard(dict):
        def items(self):
            time.sleep(0.1)
            return super().items()

    def checkpoint(_):
        save_file(Shard(weight=torch.ones(4)), tmp_path / "shard")

    report = run(Job(0.03), loader(12), 3, after=checkpoint)
    assert warnings(report) == ["loop-overhead/checkpoint"]
    assert "save_file" in find(report, "loop-overhead").source


@pytest.mark.usefixtures("nothing_compiled")
@pytest.mark.parametrize("batch", ["large", "many", "modest"])
def test_the_loops_own_upload(batch, monkeypatch):
    def upload(tensor, *args, **kwargs):
        moved = move(tensor, *args, **kwargs)
        if tensor.is_cpu:
            copy_to_gpu(each_s)
        return moved

    floats, count, each_s = {
        "large": (1 << 18, 1, 0.06),
        "many": (1 << 7, 120, 0.0005),
        "modest": (1 << 18, 1, 0.001),
    }[batch]
    job = Job(0.04 if batch == "modest" else 0.02)
    tensors = [torch.ones(floats) for _ in range(count)]
    move = torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", upload)
    with GPUMonitor(*job.parts) as monitor:
        for parts in monitor.epoch([tensors] * 30):
            moved = [part.view(-1, 16).to(DEVICE) for part in parts]
            job.step(moved[0][:8])
    report = whole(monitor.report)
    if batch == "modest":
        silent(report)
    else:
        assert warnings(report) == ["input-bound/batch-transfer"]
        assert find(report, "input-bound").cost == about(0.75)


@pytest.mark.parametrize("where", ["step", "between epochs", "validation", "validation in a step"])
def test_a_stall_is_a_loop_that_stands_still(where):
    job = Job(0.03)
    steps = iter(range(99))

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


class SlowRows(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        decode_jpeg(0.06)
        return torch.ones(8, 16)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["second", "first"])
def test_of_zipped_loaders_the_slow_one_is_described(order, strict):
    job = Job(0.03)
    ready = [torch.ones(8, 16)] * 30
    loaders = (DataLoader(ready, None, num_workers=1), DataLoader(SlowRows(), None))[::order]
    with GPUMonitor(*job.parts) as monitor:
        for _ in range(2):
            for first, second in zip(*map(monitor.epoch, loaders), strict=strict):
                job.step(first + second).item()
    assert find(whole(monitor.report), "input-bound/no-workers").source == "decode_jpeg(0.06)"
