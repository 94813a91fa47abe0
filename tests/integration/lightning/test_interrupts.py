"""Ctrl-C, and what the user's signal handlers raise, wherever in the monitor they land."""

import contextlib
import gc
import multiprocessing
import sys
import threading
import time

import pytest
import torch

from tests.integration.kit import whole
from tests.integration.kit_lightning import Net, trainer
from tests.integration.lightning.loop_kit import Job, loader, nothing_compiled  # noqa: F401
from tests.interrupts import HANDLERS, Arrives, Sweep, collect_as_it_arrives, handled_by, send
from tools.device import DEVICE
from utilcallbacks import lightning
from utilcallbacks.collectors.gpu_waits import GpuWaitTimer
from utilcallbacks.collectors.phases import PhaseTimer
from utilcallbacks.distributed import torch as torch_job
from utilcallbacks.distributed.collective_timer import CollectiveTimer
from utilcallbacks.engines.torch.engine import TorchEngine
from utilcallbacks.monitor.run_monitor import RunMonitor
from utilcallbacks.runtime.guard import Guard
from utilcallbacks.torch import GPUMonitor

pytestmark = pytest.mark.harmless

each_handler = pytest.mark.parametrize(("handler", "error"), HANDLERS)


def our_threads():
    """Those that are still there after a moment: an interrupted clean-up does not wait for them."""
    deadline = time.monotonic() + 5
    while True:
        ours = [t.name for t in threading.enumerate() if t.name.startswith("utilcallbacks")]
        if not ours or time.monotonic() > deadline:
            return ours
        time.sleep(0.001)


def state():
    workers = multiprocessing.active_children()
    return our_threads(), workers, list(gc.callbacks), torch.save, sys.getswitchinterval()


@each_handler
def test_during_a_garbage_collection(handler, error):
    def collect(net, loss):
        if net.global_step == 6:
            collect_as_it_arrives()

    monitor = lightning.GPUMonitor()
    runner = trainer([monitor])
    # Lightning turns a KeyboardInterrupt into an exit.
    with handled_by(handler), pytest.raises((error, SystemExit)):
        runner.fit(Net(0, collect), loader(30))
    assert runner.global_step == 6
    assert whole(monitor.report).outcome == ("failed" if error is TimeoutError else "interrupted")


@each_handler
def test_within_a_call_to_the_engine(handler, error, monkeypatch):
    def settings(engine):
        if armed:
            armed.clear()
            send()
        return read_settings(engine)

    armed = []
    read_settings = TorchEngine.settings
    monkeypatch.setattr(TorchEngine, "settings", settings)
    job = Job()
    with handled_by(handler), pytest.raises(error), GPUMonitor(*job.parts) as monitor:
        for index, batch in enumerate(monitor.epoch(loader(8))):
            job.step(batch)
            if index == 7:
                armed.append(True)
    assert whole(monitor.report).outcome != "finished"


outlives_the_workers = pytest.mark.skipif(
    sys.version_info[:3] == (3, 13, 0),
    reason="on Python 3.13.0 the loader's finalizer drops the interrupt, as with no monitor",
)


@each_handler
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=outlives_the_workers)])
@pytest.mark.parametrize("last", [True, False], ids=["of the last loop", "of an earlier one"])
def test_at_a_break(handler, error, workers, last):
    def train():
        with handled_by(handler), monitor:
            for batch in monitor.epoch(loader(8, num_workers=workers)):
                job.step(batch)
                arrives = Arrives()
                del arrives  # as during `if loss < best:`, which waits for the GPU
                break
            if not last:
                job.step(batch)
                pytest.fail("the interrupt is late")
        pytest.fail("the interrupt was lost")

    job, before = Job(), state()
    monitor = GPUMonitor(*job.parts)
    with contextlib.suppress(error):  # pytest.raises would keep the traceback, and so the workers
        train()
    assert whole(monitor.report).outcome
    assert state() == before


@each_handler
def test_just_before_a_loader_is_freed(handler, error):
    job, freed_from_the_end = Job(), [loader(2), Arrives()]
    with handled_by(handler), GPUMonitor(*job.parts) as monitor:
        job.train(monitor.epoch(freed_from_the_end[0]))
        with pytest.raises(error):
            del freed_from_the_end
            job.step(torch.ones(8, 16))


CLEAN_UP = (
    "threading",
    "contextlib",
    "utilcallbacks.torch",
    "utilcallbacks.integrations",
    "utilcallbacks.monitor.run_monitor",
    "utilcallbacks.monitor.tracing",
    "utilcallbacks.monitor.base",
    "utilcallbacks.monitor.watcher",
    "utilcallbacks.hardware.sampler",
    "utilcallbacks.runtime.flag",
    "utilcallbacks.runtime.patches",
    "utilcallbacks.runtime.garbage",
)


@pytest.mark.usefixtures("nothing_compiled")
def test_anywhere_in_the_clean_up_of_a_hand_written_loop():
    job, big = Job(0), torch.ones(1 << 15, 16)  # large enough for its moves to be timed
    monitor, before = GPUMonitor(*job.parts, trace_ops=False, verbose=False), state()

    def train():
        with monitor:
            batches = iter(monitor.epoch([big] * 9))
            for _ in range(5):
                job.step(next(batches)[:8])
            assert vars(big)

    sweep = Sweep(GPUMonitor.__exit__, CLEAN_UP)
    while sweep.interrupts(train):
        assert state() == before and not vars(big)
        assert whole(monitor.report).outcome
    assert len(sweep.tried) > 50


def test_anywhere_in_the_undoing_of_a_trainers_patches():
    monitor = lightning.GPUMonitor(trace_ops=False, verbose=False)

    def train():
        try:
            runner.fit(Net(0), loader(1))
        except SystemExit:
            raise KeyboardInterrupt from None

    sweep = Sweep(
        RunMonitor.finish, ["utilcallbacks.monitor.run_monitor", "utilcallbacks.runtime.patches"]
    )
    runner = trainer([monitor])
    while sweep.interrupts(train):
        left = [*vars(runner.profiler).values(), *vars(runner._logger_connector).values()]
        assert not [value for value in left if type(value).__module__.startswith("utilcallbacks")]
        assert not our_threads() and whole(monitor.report).outcome
        runner = trainer([monitor])
    assert len(sweep.tried) > 5


def test_the_hooks_on_collectives_come_off_at_the_second_attempt(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch_job.private, "default_store", lambda: None)
    model, methods = torch.nn.Linear(2, 2, device=DEVICE), dict(vars(torch.distributed.Work))
    sweep = Sweep(torch_job._TorchJob.close, ["utilcallbacks.distributed.torch", "torch.utils"])
    interrupted = True
    while interrupted:
        job = torch_job._TorchJob([model], lambda: None)
        job.watch(CollectiveTimer(PhaseTimer(GpuWaitTimer()), Guard()))
        assert model.weight._post_accumulate_grad_hooks
        interrupted = sweep.interrupts(job.close)
        job.close()
        assert dict(vars(torch.distributed.Work)) == methods
        assert not any(weight._post_accumulate_grad_hooks for weight in model.parameters())
    assert len(sweep.tried) > 5
