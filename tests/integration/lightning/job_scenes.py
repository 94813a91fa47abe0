"""What each of two ranks does on the simulated GPU. `kit_job` plays these, and they fill `seen`."""

import contextlib
import datetime
import logging
import os
import signal
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import utilcallbacks.torch
from tests.integration.kit import wait_until
from tests.integration.kit_job import RANK
from tests.integration.kit_lightning import QUIET, Net, loader, paced
from tools.device import DEVICE, gpu
from tools.simgpu import nvml
from utilcallbacks.distributed.store_client import StoreClient
from utilcallbacks.lightning import GPUMonitor

warnings.simplefilter("ignore")
METHODS = {cls: dict(vars(cls)) for cls in (dist.ProcessGroup, dist.Work)}


class Rows(pl.loggers.Logger):
    """A logger that keeps its rows in a list."""

    name = "rows"
    version = 0

    def __init__(self, rows):
        self.rows = rows

    def log_metrics(self, metrics, step):
        self.rows.append(dict(metrics))

    def log_hyperparams(self, params):
        pass


class Watch(pl.Callback):
    """Counts steps, and notes each epoch's metrics and the monitor's keys in the store."""

    def __init__(self, seen):
        self.seen = seen
        seen.shown = []
        seen.keys = []

    def on_train_batch_start(self, trainer, *_):
        self.seen.steps += 1

    def on_train_epoch_end(self, trainer, module):
        self.seen.shown.append({k: v.item() for k, v in trainer.callback_metrics.items()})
        self.seen.keys.append(_our_keys())


def _our_keys():
    if not hasattr(dist.Store, "list_keys"):  # an older torch
        return None
    store = dist.group.WORLD.get_group_store().underlying_store.underlying_store
    return sum("utilcallbacks/" in key for key in store.list_keys())


def _noting_time_outs(seen):
    """Fill `seen.waited_in_vain` with the step count at each wait for a rank that ran out."""
    wait = StoreClient.wait

    def noting(*args, **kwargs):
        in_time = wait(*args, **kwargs)
        if not in_time:
            seen.waited_in_vain.append(seen.steps)
        return in_time

    seen.steps = 0
    seen.waited_in_vain = []
    return mock.patch.object(StoreClient, "wait", noting)


def fit(seen, net, data, epochs=1, busy=True, on=(0, 1), callbacks=(), **options):
    """A Lightning fit with a monitor on the ranks `on`. With `busy`, a waiting GPU reads busy."""
    seen.monitor = GPUMonitor(**options) if RANK in on else None
    seen.rows = []
    arguments = QUIET | gpu.trainer_kwargs(devices=2) | {"logger": Rows(seen.rows)}
    arguments["enable_checkpointing"] = any(
        isinstance(callback, pl.callbacks.ModelCheckpoint) for callback in callbacks
    )
    gpu.set_busy_collectives(busy)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = pl.Trainer(
        max_epochs=epochs,
        use_distributed_sampler=False,
        limit_val_batches=0,
        callbacks=[Watch(seen), *callbacks, *filter(None, [seen.monitor])],
        **arguments,
    )
    with _noting_time_outs(seen):
        trainer.fit(net, data)
    dist.barrier()
    seen.keys_left = None if RANK else _our_keys()  # the store goes when rank 0 does
    seen.restored = all(dict(vars(cls)) == methods for cls, methods in METHODS.items())
    seen.hooks = sum(len(w._post_accumulate_grad_hooks or ()) for w in net.parameters())


def healthy(seen):
    """Each epoch outlasts a few of the driver's readings, so that it has every metric."""
    net = Net(0.05, after=paced)
    fit(seen, net, loader(15), epochs=3, metrics="all", output_dir=seen.folder)


def slow_input(seen):
    fit(seen, Net(0.02), loader(20, 0.06 * RANK), epochs=2, output_dir=seen.folder)


def slow_input_idle(seen):
    fit(seen, Net(0.02, after=_read), loader(35, 0.06 * RANK), busy=False)


def _wide(gpu_s):
    """Its gradients fill several buckets, and the wait is at the first."""
    net = Net(gpu_s)
    net.body = torch.nn.Sequential(torch.nn.Linear(16, 20_000), torch.nn.Linear(20_000, 16))
    return net


def several_buckets(seen):
    fit(seen, _wide(0.002), loader(8))


def reads_the_loss(seen):
    fit(seen, Net(0.002, after=_read), loader(8), busy=False)


def own_collectives(seen):
    """With no DDP, the loop's own call is the only collective."""
    net = torch.nn.Linear(16, 1).to(f"{DEVICE}:{RANK}")
    with utilcallbacks.torch.GPUMonitor(net) as seen.monitor:
        for batch in seen.monitor.epoch(loader(8)):
            net(batch.to(net.weight.device)).sum().backward()
            dist.all_reduce(net.weight.grad)
    dist.barrier()


def slow_gpu(seen):
    fit(seen, _wide(0.09 if RANK == 0 else 0.03), loader(22))


def slow_host_code(seen):
    def prepare(net, loss):
        loss.item()
        if RANK == 1:
            time.sleep(0.06)
        net.log("loss", loss, on_step=True, sync_dist=True)

    fit(seen, Net(0.02, after=prepare), loader(30))


def slows_late(seen):
    def overheat(net, loss):
        gpu.launch(0.03 if RANK == 1 and net.global_step > 1200 else 0)

    fit(seen, Net(0.02, after=overheat), loader(1300))


def _read(net, loss):
    loss.item()


def slow_exchange(seen):
    """The ranks take turns to be late, so each of them waits, and neither is the straggler."""

    def take_turns(net, loss):
        gpu.launch(0.12 if net.global_step % 2 == RANK else 0)

    fit(seen, Net(0.01, after=take_turns), loader(20))


def _on_rank_1(net, loss):
    if RANK == 1:
        torch.linalg.svdvals(net.body.weight.detach().cpu())


def cpu_ops(seen):
    def step(net, loss):
        torch.linalg.inv(net.body.weight.detach().cpu())
        _on_rank_1(net, loss)

    fit(seen, Net(0, after=step), loader(12), epochs=2, output_dir=seen.folder)


def long_epoch(seen):
    fit(seen, Net(0.03, after=paced), loader(30), report_interval=0.3)


def callbacks_on_our_key(seen):
    key = "gpu/input_wait_pct"  # the ranks' own values are far apart
    saver = pl.callbacks.ModelCheckpoint(seen.folder, "{" + key + "}", key, save_top_k=2)
    stopper = pl.callbacks.EarlyStopping(key, min_delta=1000, patience=2)
    fit(seen, Net(0.002), loader(5, 0.02 * RANK), epochs=50, callbacks=[saver, stopper])
    seen.best = saver.best_model_path


def validates_often_and_alone(seen):
    """A fit that stops at a validation within its epoch, and then a `validate`."""
    seen.monitor = GPUMonitor()
    stopper = pl.callbacks.EarlyStopping("gpu/input_wait_pct", min_delta=1000, patience=2)
    trainer = pl.Trainer(
        val_check_interval=5,
        max_epochs=1,
        use_distributed_sampler=False,
        callbacks=[stopper, seen.monitor],
        **QUIET | gpu.trainer_kwargs(devices=2),
    )
    net = Net(0.002)
    trainer.fit(net, loader(50, 0.02 * RANK), loader(1))
    seen.stopped = (trainer.global_step, float(stopper.best_score))
    trainer.validate(net, loader(6), verbose=False)


def fails_on_one_rank(seen):
    options = {"fail_on": "cpu-op"} if RANK == 1 else {}
    fit(seen, Net(0.002, after=_on_rank_1), loader(5000), **options)


def fails_at_the_end(seen):
    fit(seen, Net(0.002, after=_on_rank_1), loader(6), fail_on="warning")


def only_rank_0(seen):
    fit(seen, Net(0.002), loader(4), epochs=7, on=[0])


def only_rank_1(seen):
    fit(seen, Net(0.002, after=_on_rank_1), loader(6), epochs=4, on=[1])


def hangs(seen):
    """Rank 1 hangs until rank 0 has logged it."""
    signal_file = Path("the stall is reported")
    reported = threading.Event()

    def relay():
        try:
            if RANK == 0:
                wait_until(lambda: any("[stalled]" in line for line in seen.log))
                signal_file.touch()
            wait_until(signal_file.exists)
        finally:
            reported.set()

    def hang(net, loss):
        if RANK == 1 and net.global_step == 8:
            reported.wait()

    threading.Thread(target=relay).start()
    fit(seen, Net(0, after=hang), loader(12), stall_timeout=1, output_dir=seen.folder)


def saves_for_long(seen):
    """Rank 0 saves until it has worked out why rank 1 stands still."""

    class Slow:
        def __reduce__(self):
            wait_until(lambda: seen.monitor.report.run.hangs)
            return int, ()

    def save(net, loss):
        if RANK == 0 and net.global_step == 8:
            torch.save(Slow(), os.devnull)

    fit(seen, Net(0.01, after=save), loader(12), stall_timeout=1)


def stray_context(seen):
    if RANK == 1:
        nvml.put("0.gpu", 90)
        nvml.put_processes(0, [nvml.Process(mem=500 << 20), nvml.Process(pid=7, util=90)])
    fit(seen, Net(0.05), loader(28))
    nvml.reset()


def _hand_written(seen, steps, epochs, gpu_s):
    """`steps` and `gpu_s` have a value for each rank."""
    net = torch.nn.Linear(16, 1).to(f"{DEVICE}:{RANK}")
    ddp = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    seen.rows = []
    seen.monitor = utilcallbacks.torch.GPUMonitor(ddp, optimizer, log=seen.rows.append)
    with _noting_time_outs(seen), seen.monitor as monitor:
        for _ in range(epochs):
            with ddp.join() if steps[0] != steps[1] else contextlib.nullcontext():
                for batch in monitor.epoch(loader(steps[RANK])):
                    loss = ddp(batch.to(net.weight.device)).square().mean()
                    gpu.launch(gpu_s[RANK])
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
    dist.barrier()


def hand_written(seen):
    _hand_written(seen, steps=(8, 8), epochs=1, gpu_s=(0.002, 0.002))


def slow_hand_written(seen):
    _hand_written(seen, steps=(30, 30), epochs=2, gpu_s=(0.01, 0.03))


def uneven_inputs(seen):
    _hand_written(seen, steps=(12, 16), epochs=4, gpu_s=(0.01, 0.03))


class Branches(torch.nn.Module):
    """With buffers, a checkpointed block and a weight that no step uses."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16)
        self.block, self.spare = torch.nn.Linear(16, 1), torch.nn.Linear(1, 1)

    def forward(self, x):
        return checkpoint(self.block, self.norm(self.first(x)), use_reentrant=False)


def _weights(seen, watched, compiled):
    torch.manual_seed(RANK)
    net = Branches().to(f"{DEVICE}:{RANK}")
    ddp = DistributedDataParallel(net, find_unused_parameters=True)
    torch._dynamo.reset()
    graphs = []
    forward = torch.compile(ddp, backend=lambda g, _: graphs.append(g) or g) if compiled else ddp
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with contextlib.ExitStack() as stack:
        batches = torch.randn(14, 8, 16).to(net.first.weight.device)
        if watched:
            seen.monitor = stack.enter_context(utilcallbacks.torch.GPUMonitor(ddp, optimizer))
            batches = seen.monitor.epoch(batches)
        for index, batch in enumerate(batches):
            with contextlib.nullcontext() if index % 2 else ddp.no_sync():
                forward(batch).square().mean().backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    return [weight.tolist() for weight in net.state_dict().values()], len(graphs)


def harmless(seen):
    seen.results = [_weights(seen, watched, compiled=False) for watched in (False, True)]


def harmless_compiled(seen):
    seen.results = [_weights(seen, watched, compiled=True) for watched in (False, True)]


def subclassed_work(seen):
    """Through our wrapper, its call to the base class must not come back to itself."""

    class Counted(dist.Work):
        calls = 0

        def wait(self, timeout=None):
            self.calls += 1
            return super().wait(datetime.timedelta(milliseconds=10))

    with utilcallbacks.torch.GPUMonitor(torch.nn.Linear(1, 1)) as seen.monitor:
        for _ in seen.monitor.epoch(range(1)):
            work = Counted()
            with contextlib.suppress(RuntimeError):  # it times out
                work.wait()
            seen.calls = work.calls


def keras_on_torch(seen):
    os.environ.update(KERAS_BACKEND="torch", KERAS_TORCH_DEVICE=f"{DEVICE}:{RANK}")
    from tests.integration import kit_keras

    seen.monitor, net = kit_keras.GPUMonitor(), kit_keras.model(0.02)
    dist.barrier()
    kit_keras.fit(net, 12, seen.monitor, epochs=2)
    seen.history = net.history.history["gpu/step_ms"]


def raises(seen):
    def fail(net, loss):
        if RANK == 1 and net.global_step == 8:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    fit(seen, Net(0.01, after=fail), loader(50), output_dir=seen.folder)


def _killed(seen, victim):
    def die(net, loss):
        if victim == RANK and net.global_step == 12:
            os.kill(os.getpid(), signal.SIGKILL)

    fit(seen, Net(0.01, after=die), loader(5), epochs=9, output_dir=seen.folder)


def rank_1_is_killed(seen):
    _killed(seen, 1)


def rank_0_is_killed(seen):
    _killed(seen, 0)


def rank_0_is_frozen(seen):
    """A call that keeps Python's lock stops the monitor's threads too, but not the store's."""
    import ctypes

    def freeze(net, loss):
        if RANK == 0 and net.global_step == 8:
            ctypes.PyDLL(None).sleep(13)

    fit(seen, Net(0.01, after=freeze), loader(12), stall_timeout=1)
