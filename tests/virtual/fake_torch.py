"""A stand-in for a framework: ops, a loader and a training loop, under the real monitor.

    def test_slow_host_code(torch):
        def step():
            torch.launch(0.02)
            time.sleep(0.06)

        assert find(torch.fit(step), "host-code").cost == sampled(2 / 3)

Stack samples are real, and name the test's own lines. To the monitor, this file is part of torch.
"""

import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from tests.integration.kit import whole
from tests.virtual import fake_gpu
from tests.virtual.clock import VirtualClock
from utilcallbacks.engines.base import Engine, Tracer
from utilcallbacks.hardware import ram
from utilcallbacks.monitor.options import Options
from utilcallbacks.monitor.run_monitor import RunMonitor
from utilcallbacks.records.ops import HostWork, Trace
from utilcallbacks.records.placement import Allocator, Device, Placement
from utilcallbacks.records.setup import Compile, Pipeline, Settings
from utilcallbacks.runtime.guard import Guard
from utilcallbacks.runtime.offsets import position
from utilcallbacks.runtime.sites import Sources

MIB = 1 << 20
CORES = 8
HOST_BYTES = 16 << 30


@contextmanager
def fake_torch():
    """A `FakeTorch` with a clock of its own, on a machine that has only its GPU."""
    clock = VirtualClock()
    torch = FakeTorch(clock)
    backend = fake_gpu.FakeBackend(torch.gpu)
    with pytest.MonkeyPatch.context() as patch:
        clock.install(patch)
        patch.setattr("utilcallbacks.hardware.vendors.open_backend", lambda: backend)
        patch.setattr("utilcallbacks.monitor.run_monitor.usable_cores", lambda: torch.cores)
        patch.setattr("os.cpu_count", lambda: CORES)
        patch.setattr(ram, "of_process", lambda pid: ram.Ram(torch.ram_bytes, torch.ram_bytes))
        patch.setattr(ram, "available_bytes", lambda: HOST_BYTES - torch.ram_bytes)
        patch.setattr("utilcallbacks.collectors.host_ram.worker_pids", list)
        yield torch
        clock.close()


@dataclass
class Loader:
    """Batches that each take `batch_s` to make. As in a DataLoader, a worker keeps two ready."""

    batches: int = 50
    batch_s: float = 0
    workers: int = 0
    persistent: bool = False
    start_s: float = 0  # for the workers to start
    computes: bool = False  # with no workers, making a batch takes a core instead of waiting
    _started: bool = False

    def pipeline(self, mode):
        return Pipeline(
            mode,
            "dataloader",
            batches=self.batches,
            workers=self.workers,
            processes=True,
            persistent=self.persistent,
        )

    def fetch_all(self, clock):
        """Yields once for each batch, when it has arrived."""
        if not self.workers:
            for _ in range(self.batches):
                yield (clock.compute if self.computes else time.sleep)(self.batch_s)
            return
        began = clock.now() + (0 if self._started and self.persistent else self.start_s)
        self._started = True
        worker_free_at = [began] * self.workers
        asked_at = [began] * (2 * self.workers)
        for index in range(self.batches):
            worker = index % self.workers
            worker_free_at[worker] = max(worker_free_at[worker], asked_at[index]) + self.batch_s
            clock.wait_until(worker_free_at[worker])
            asked_at.append(clock.now())
            yield


class FakeTorch:
    """A test's step calls the ops. While it runs, `epoch` and `step` say where the fit is."""

    def __init__(self, clock):
        self.clock = clock
        self.cores = CORES  # that the process may use
        self.ram_bytes = 500 * MIB  # that it holds
        self.gpu = fake_gpu.FakeGpu(clock)
        self.sources = _Sources()
        self.engine = _Engine(self)
        self.monitor = None
        self.report = None
        self.epoch = 0
        self.step = 0  # training steps that have ended
        self.traced = []  # the mode, the epoch and the `step` of each traced step

    def launch(self, seconds):
        """Queue a kernel."""
        self.engine.fake_tracer.note_launch(sys._getframe(1))
        self.gpu.launch(seconds)

    def item(self):
        """Read a value, which waits for the GPU."""
        self.engine.fake_tracer.note_work(sys._getframe(1), "host-sync", "scalar-read", "item")
        self.gpu.synchronize()

    def cpu_op(self, seconds):
        """Copy a tensor from the GPU, and compute on it."""
        frame = sys._getframe(1)
        self.engine.fake_tracer.note_work(frame, "cpu-op", "cpu-inputs", "linalg_svd", seconds)
        self.gpu.synchronize()
        time.sleep(seconds)

    def compile(self, cause, seconds):
        self.engine.compile = Compile(cause)
        time.sleep(seconds)

    def fit(
        self, step, train=50, *, epochs=1, validation=None, after_epoch=None, light=True, **options
    ):
        """Train, and return the report. `train` and `validation` are `Loader`s or step counts.

        `step` runs in both modes, and `options` are the monitor's. Without `light`, every step is
        measured in detail.
        """
        self.step = 0
        self.monitor = monitor = RunMonitor(
            framework="lightning",
            engine=self.engine,
            sources=self.sources,
            options=Options(**options),
            guard=Guard(),
            on_finish=lambda report: setattr(self, "report", report),
        )
        try:
            if light:
                monitor.allow_light_mode(_fetch)
            monitor.start()
            for self.epoch in range(epochs):
                monitor.epoch_begin(self.epoch)
                self._run_steps("train", step, train)
                if validation:
                    self._run_steps("validation", step, validation)
                if after_epoch:
                    after_epoch()
                monitor.epoch_end()
                monitor.log_epoch()
        except BaseException as error:
            monitor.finish(error)
            raise
        monitor.finish()
        return whole(self.report)

    def _run_steps(self, mode, step, loader):
        monitor = self.monitor
        loader = Loader(loader) if isinstance(loader, int) else loader
        monitor.describe_input(mode, lambda: loader)
        if mode == "validation":
            monitor.validation_begin()
        batches = loader.fetch_all(self.clock)
        light = monitor.light_steps()
        for _ in range(loader.batches):
            if light.is_on:
                _fetch(batches)
                step()
                self.step += 1
                light.count()
                continue
            with monitor.fetching():
                next(batches)
            monitor.step_begin(mode)
            step()
            self.step += mode == "train"
            monitor.step_end()
        if mode == "validation":
            monitor.validation_end()


def _fetch(batches):
    next(batches)


class _Sources(Sources):
    def library(self, filename):
        return "torch" if filename in (__file__, fake_gpu.__file__) else super().library(filename)


class _Engine(Engine):
    name = "torch"

    def __init__(self, torch):
        self.fake_tracer = _Tracer(torch)
        self.compile = None
        self.slow_settings = ()
        self.in_use_bytes = 100 * MIB
        self._peak_bytes = 0
        self._gpu = torch.gpu

    def placement(self):
        return Placement(gpu_bytes=4000, cpu_bytes=0, weights=1000, devices=("cuda:0",))

    def devices(self, labels):
        return tuple(Device(label, cuda_ordinal=0) for label in labels)

    def allocator(self):
        self._peak_bytes = max(self._peak_bytes, self.in_use_bytes)
        return Allocator(self.in_use_bytes, self._peak_bytes, reserved_bytes=self.in_use_bytes)

    def stream(self):
        return self._gpu

    def tracer(self):
        return self.fake_tracer

    def settings(self):
        return Settings(self.slow_settings)

    def pipeline(self, mode, source):
        return source.pipeline(mode)

    def compiled(self, mode, batch):
        compiled, self.compile = self.compile, None
        return compiled


class _Tracer(Tracer):
    """Like a real one, it learns of an op only if a traced step runs it."""

    needs_gpu_memory = True
    follows_schedule = True

    def __init__(self, torch):
        super().__init__()
        self._torch = torch
        self._mode = None
        self._launched = 0
        self._work = []

    def begin(self, mode, batch):
        self._torch.traced.append((mode, self._torch.epoch, self._torch.step))
        self._mode = mode
        self._launched = 0
        self._work = []
        return True

    def end(self, failed=False):
        mode, self._mode = self._mode, None
        cpu_ops = sum(work.code == "cpu-op" for work in self._work)
        trace = Trace(mode, gpu_ops=self._launched, cpu_ops=cpu_ops, work=tuple(self._work))
        return None if failed else trace

    def note_launch(self, caller):
        if self._mode:
            self._launched += 1
            self.launches.add(position(caller.f_code, caller.f_lasti))

    def note_work(self, caller, code, cause, op, seconds=None):
        if self._mode:
            self.syncs.add(position(caller.f_code, caller.f_lasti))
            site = self._torch.sources.site_of(caller)
            self._work.append(HostWork(code, cause, op, site, from_gpu=True, seconds=seconds))
