"""Loaders, and work that is on the CPU by mistake, for the fits that run on torch."""

import io
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from . import work

WIDTH = 16


class Batches(Dataset):
    """A dataset of `count` whole batches that each take `ms` to make."""

    def __init__(self, setup, count, ms):
        self.setup = setup
        self.count = count
        self.ms = ms
        self.target = torch.ones(setup.batch, 4, device="cpu")
        self.ballast = [torch.ones(setup.batch_mib << 18)] if setup.batch_mib else []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.ms:
            work.KINDS[self.setup.load_by](self.ms)
        return torch.rand(self.setup.batch, WIDTH, device="cpu"), self.target, *self.ballast


def _start_worker(setup, worker):
    torch.set_num_threads(setup.threads)
    work.sleep(setup.worker_start)


def loader(setup, count, ms):
    """A DataLoader of `Batches`, with the setup's workers."""
    return DataLoader(
        Batches(setup, count, ms),
        batch_size=None,
        num_workers=setup.workers,
        persistent_workers=setup.persistent and setup.workers > 0,
        worker_init_fn=partial(_start_worker, setup),
    )


class SlowDisk(io.BytesIO):
    """A file that takes a while to flush."""

    def __init__(self, ms):
        super().__init__()
        self.ms = ms

    def flush(self):
        work.sleep(self.ms)
        self.ms = 0


class Spectrum(torch.nn.Module):
    """Runs an SVD on a CPU copy of a GPU matrix."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, hidden):
        noise = torch.rand(self.size, self.size, device=hidden.device) + hidden.detach().mean()
        return torch.linalg.svd(noise.cpu())[1][-1].to(hidden.device)


class Mask(Spectrum):
    """Makes a mask on the CPU in each step."""

    def forward(self, hidden):
        mask = torch.triu(torch.ones(self.size, self.size)).to(hidden.device)
        return hidden.mean() * mask[0, 0]


class RoundTrip(Spectrum):
    """Takes its input through NumPy and back, which takes `size` milliseconds."""

    def forward(self, hidden):
        values = hidden.detach().cpu().numpy()
        work.sleep(self.size)
        return torch.from_numpy(np.tanh(values)).to(hidden.device).mean()


class Table(torch.nn.Module):
    """Uploads a constant in each step."""

    def __init__(self, mib):
        super().__init__()
        self.table = torch.ones(mib << 18)

    def forward(self, hidden):
        return hidden.mean() * self.table.to(hidden.device)[0]


class Wide(torch.nn.Module):
    """Two layers that expect to be left on the CPU."""

    def __init__(self, size):
        super().__init__()
        self.up = torch.nn.Linear(WIDTH, size)
        self.across = torch.nn.Linear(size, size)

    def forward(self, hidden):
        return self.across(self.up(hidden.cpu())).to(hidden.device).square().mean()


def place(setup):
    """The module that `setup.placed` names. It turns activations into a term of the loss."""
    kinds = {"svd": Spectrum, "mask": Mask, "round-trip": RoundTrip, "upload": Table, "layer": Wide}
    return kinds[setup.placed](setup.size) if setup.placed else None
