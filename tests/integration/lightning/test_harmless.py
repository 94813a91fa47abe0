"""A monitored fit does what an unmonitored one does, and leaves nothing behind."""

import copy
import gc
import multiprocessing
import operator
import os
import pickle
import random
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as pl
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import utilcallbacks
from tests.integration import forks
from tests.integration.kit import run_script, untimed, wait_until, whole
from tests.integration.kit_lightning import Batches, Net, fit, loader, trainer
from tools.device import DEVICE, gpu
from utilcallbacks.lightning import GPUMonitor

pytestmark = pytest.mark.harmless

MIB = 1 << 20


def interpreter_state():
    return (
        sys.getswitchinterval(),
        sys.gettrace(),
        sys.getprofile(),
        gc.isenabled(),
        list(gc.callbacks),
        list(warnings.filters),
        warnings.showwarning,
        set(threading.enumerate()),
        torch.autograd._profiler_enabled(),
        dict(vars(torch.Tensor)),
        os.fork,
        torch._C._swap_tensor_impl,
        sys.excepthook,
    )


class Noisy(Net):
    def __init__(self):
        super().__init__(0)
        self.order = []

    def training_step(self, batch, index):
        self.order.append(batch[0, 0].item())
        return super().training_step(torch.nn.functional.dropout(batch), index)


def test_the_same_weights_random_state_and_batch_order():
    def outcome(callbacks):
        pl.seed_everything(0, verbose=False)
        net = Noisy()
        trainer(callbacks, 3, limit_val_batches=2).fit(
            net, loader(12, 0.003, shuffle=True), loader(2)
        )
        weights = [weight.tolist() for weight in net.parameters()]
        return weights, net.order, random.random(), np.random.rand(), torch.rand(1).item()

    assert outcome([GPUMonitor(metrics="all")]) == outcome([])


@pytest.mark.simulated
def test_no_device_sync_and_no_copy_is_added():
    def counts(callbacks):
        before = gpu.stats()
        trainer(callbacks, 3, limit_val_batches=3).fit(Net(0.004), loader(20, 0.003), loader(3))
        return [gpu.stats()[key] - before[key] for key in ("syncs", "d2h_bytes", "h2d_bytes")]

    assert counts([GPUMonitor(metrics="all")]) == counts([])


def test_a_steps_tensors_are_freed_when_it_ends():
    held = []

    def after(module, loss):
        held.append(torch.get_device_module(DEVICE).memory_allocated())
        activations = torch.empty(100 * MIB, dtype=torch.uint8, device=DEVICE)
        threading.Event().wait(0.02)
        return activations.numel()

    gc.collect()
    fit(Net(0, after), 20)
    assert np.median(held) - held[0] < 50 * MIB


def test_nothing_is_left_behind_and_the_model_can_be_collected(tmp_path):
    fit(Net(0))  # imports change the interpreter too
    before, net, monitor = interpreter_state(), Net(0.001), GPUMonitor()
    threads = set(threading.enumerate())
    runner = trainer([monitor], 2, logger=pl.loggers.CSVLogger(tmp_path))
    runner.fit(net, loader(20, 0.01))
    wait_until(lambda: set(threading.enumerate()) <= threads)
    assert interpreter_state() == before
    for owner in (runner, runner.profiler, runner.logger, runner._logger_connector, net):
        assert not [v for v in vars(owner).values() if type(v).__module__.startswith("utilcall")]
    alive = weakref.ref(net)
    del net, runner, owner
    gc.collect()
    assert alive() is None
    assert whole(monitor.report).epochs


@pytest.mark.parametrize("fits", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_many_fits_in_one_process(nvml, fits):
    monitor, process = GPUMonitor(), psutil.Process()
    threads = set(threading.enumerate())
    fit(Net(0), 4, monitor=monitor)
    wait_until(lambda: set(threading.enumerate()) <= threads)
    before = interpreter_state(), process.num_fds(), nvml.get("refcount")
    for _ in range(fits):
        fit(Net(0), 4, monitor=monitor)
    wait_until(lambda: set(threading.enumerate()) <= threads)
    assert (interpreter_state(), process.num_fds(), nvml.get("refcount")) == before


@pytest.mark.parametrize(
    ("method", "epochs"),
    [("fork", 3), (forks.CONTEXT, 1), pytest.param("spawn", 1, marks=pytest.mark.slow)],
    ids=["inherited", "pickled", "spawned"],
)
def test_loader_workers_that_get_a_copy_of_the_monitor(method, epochs, tmp_path):
    monitor = GPUMonitor(output_dir=tmp_path)
    data = TensorDataset(torch.zeros(8, 16))
    data.held = monitor
    batches = DataLoader(
        data, num_workers=1, multiprocessing_context=method, collate_fn=operator.itemgetter(0)
    )
    net = Net(0)
    net.on_before_batch_transfer = lambda batch, index: batch[0]
    report = fit(net, batches, monitor=monitor, epochs=epochs)
    assert len(report.epochs) == epochs
    assert utilcallbacks.load(tmp_path) == report


def test_copies_made_mid_fit_have_no_part_in_it():
    monitor, copies = GPUMonitor(ignore="small-steps"), []

    class Copier(pl.Callback):
        def on_train_batch_end(self, runner, module, outputs, batch, index):
            if index == 2:  # a traced step
                copies.extend([pickle.loads(pickle.dumps(monitor)), copy.deepcopy(monitor)])
                copy.deepcopy(module)
                assert pickle.loads(pickle.dumps(runner.profiler)).profile("action")

    assert len(fit(Net(0), monitor=monitor, callbacks=[Copier()], epochs=2).epochs) == 2
    assert [len(fit(Net(0), monitor=one).epochs) for one in copies[:2]] == [1, 1]
    assert pickle.loads(pickle.dumps(monitor)).report == monitor.report


def test_a_checkpoint_holds_nothing_of_ours(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path)
    fit(Net(0), callbacks=[saver], enable_checkpointing=True)
    assert b"utilcallbacks" not in next(tmp_path.glob("*.ckpt")).read_bytes()


def test_two_monitors_at_once():
    other = GPUMonitor()
    report = fit(Net(0), 12, callbacks=[other], epochs=2)
    for one in (report, whole(other.report)):
        assert [epoch.metrics["gpu/ops_on_gpu_pct"] for epoch in one.epochs] == [100, 100]
        assert not untimed(one)


def test_fits_on_two_threads():
    def on_the_cpu(module, loss):
        module.body.weight.detach().cpu().exp()

    fit(Net(0))
    before = interpreter_state()
    with ThreadPoolExecutor(2) as pool:
        nets = [Net(0.01, on_the_cpu), Net(0.01)]
        reports = list(pool.map(lambda net: fit(net, 20, epochs=2), nets))
    assert [report.verdict.ran_on for report in reports] == ["mixed", "gpu"]
    assert interpreter_state()[:4] == before[:4]


def test_the_tuner(tmp_path):
    class Tuned(Net):
        lr, batch_size = 0.01, 2

        def val_dataloader(self):
            return loader(2)

        def train_dataloader(self):
            return DataLoader(Batches(16), self.batch_size)

    net, monitor = Tuned(0), GPUMonitor()
    runner = trainer([monitor], 2, default_root_dir=tmp_path)
    tuner = pl.tuner.Tuner(runner)
    tuner.lr_find(net, num_training=5, update_attr=False)
    tuner.scale_batch_size(net, max_trials=2)
    runner.fit(net)
    assert [epoch.epoch for epoch in whole(monitor.report).epochs] == [0, 1]


def test_warnings_as_errors(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", module="lightning")
        report = fit(Net(0), 10, 2, GPUMonitor(output_dir=tmp_path, metrics="all"), epochs=2)
    assert report.epochs[1].metrics["gpu/ops_on_gpu_pct"] == 100


@pytest.mark.simulated
@pytest.mark.parametrize(
    "run", [forks.run_forked, pytest.param(run_script, marks=pytest.mark.slow)]
)
def test_an_uncaught_error_ends_the_process_with_the_users_traceback(tmp_path, run):
    source = """
        from tests.integration.kit_lightning import *
        fit(Net(0, lambda module, loss: 1 / (5 - module.global_step)))
    """
    done = run(tmp_path, source)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("ZeroDivisionError")
    assert "During handling" not in done.stderr


def _in_a_child(results):
    from utilcallbacks.hardware.sampler import GpuSampler
    from utilcallbacks.records.placement import Device

    sampler = GpuSampler(0.05, False, results.put)
    sampler.start()
    sampler.watch((Device("sim:0", cuda_ordinal=0),))
    sampler.reading.wait(10)
    results.put(sampler.readers[0].latest.used_bytes)


def test_a_forked_child_gets_its_own_readings_and_the_parents_go_on(nvml):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=_in_a_child, args=(results,))

    def fork_and_wait_for_a_reading(module, loss):
        if module.global_step == 8:
            child.start()
            child.join()
            polls = nvml.get("calls.nvmlDeviceGetUtilizationRates")
            wait_until(lambda: nvml.get("calls.nvmlDeviceGetUtilizationRates") > polls)

    assert fit(Net(0, fork_and_wait_for_a_reading)).outcome == "finished"
    assert results.get(timeout=20) > 0
