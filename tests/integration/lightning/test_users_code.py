"""The user's code is called as often as without the monitor, and what we wrap works as before."""

import copy
import csv
import inspect
import pickle
import threading
import warnings
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, RandomSampler, Subset

from tests.integration.kit import in_a_fork, ours_on, spy, whole
from tests.integration.kit_lightning import Batches, Net, fit, loader, trainer
from tests.integration.lightning.loop_kit import Job, counts
from tools.device import DEVICE
from utilcallbacks import lightning
from utilcallbacks.engines.torch import loaders
from utilcallbacks.engines.torch.engine import TorchEngine
from utilcallbacks.runtime.sites import Sources
from utilcallbacks.torch import GPUMonitor

pytestmark = pytest.mark.harmless


class Stack:
    def __call__(self, samples):
        return torch.cat(samples)


class Bare:
    """An iterable that is no DataLoader."""

    __slots__ = ()

    def __iter__(self):
        return iter(loader(4))


class Hooked(pl.Callback):
    def on_train_epoch_end(self, runner, module):
        pass


def spied_loader(calls):
    data = spy(Batches, calls, "__len__", "__getitem__")(8)
    data.labels = spy(list, calls, "__len__", "__getitem__", "__iter__")([1, 2])
    batches = spy(BatchSampler, calls, "__len__", "__iter__")(RandomSampler(data), 2, False)
    kind = spy(DataLoader, calls, "__len__", "__iter__")
    return kind(data, batch_sampler=batches, collate_fn=spy(Stack, calls, "__call__")())


SOURCES = {"loader": spied_loader, "iterable": lambda calls: spy(Bare, calls, "__iter__")()}


@pytest.mark.parametrize("source", SOURCES)
def test_a_trainer_calls_nothing_more(source):
    def calls_with(monitors):
        calls = Counter()
        runner = trainer([spy(Hooked, calls, "state_key")(), *monitors], 2, limit_val_batches=1.0)
        runner.fit(Net(0), SOURCES[source](calls), SOURCES[source](calls))
        return calls

    monitor = lightning.GPUMonitor()
    assert calls_with([monitor]) == calls_with([])
    run = whole(monitor.report).run
    assert "Hooked.on_train_epoch_end" in {phase.name for phase in run.steady.phases.values()}
    expected = (4, 2) if source == "loader" else (None, None)
    assert [(one.batches, one.batch_size) for one in run.pipelines.values()] == [expected] * 2


@pytest.mark.parametrize("source", SOURCES)
def test_a_hand_written_loop_calls_nothing_more(source):
    def train(epoch, validation):
        calls = Counter()
        batches, others = SOURCES[source](calls), SOURCES[source](calls)
        for _ in range(2):
            job.train(epoch(batches))
            job.evaluate(validation(others))
        return calls

    job = Job(0)
    with GPUMonitor(*job.parts) as monitor:
        monitored = train(monitor.epoch, monitor.validation)
    assert monitored == train(lambda batches: batches, lambda batches: batches)
    assert [one.batches for one in whole(monitor.report).run.pipelines.values()] == [4, 4]


def test_a_model_and_its_weights_are_asked_nothing():
    class Watched(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, *args):
            calls[function] += 1
            return super().__torch_function__(function, *args)

    calls = Counter()
    model = spy(torch.nn.Sequential, calls, "__len__")(torch.nn.Linear(2, 2))
    model[0].bias = Watched(torch.ones(2))
    calls.clear()
    GPUMonitor(model)
    assert TorchEngine([model], (), Sources()).placement().weights == 6
    assert not calls


def test_a_lone_validation_batch_is_traced_though_its_length_is_not_asked():
    job = Job(0)
    with GPUMonitor(*job.parts) as monitor:
        job.train(monitor.epoch(loader(5)))
        job.evaluate(monitor.validation(loader(1)))
    assert "validation" in whole(monitor.report).run.traces


def test_describing_a_loader_ends_whatever_it_holds():
    endless = Subset(None, [0])
    endless.dataset = ConcatDataset([endless])
    nested = [DataLoader(endless, 4)]
    nested += [nested] * 1000
    assert loaders.describe("train", nested, Sources()).batch_size == 4


def test_the_wrapper_has_the_whole_of_a_loaders_interface():
    job, batches, items = Job(0), loader(3), list(loader(3))
    with GPUMonitor(*job.parts) as monitor:
        wrapped = monitor.epoch(batches)
        wrapped.note = wrapped._private = 1
        assert (batches.note, wrapped._private, wrapped._dataset_kind) == (1, 1, 0)
        del wrapped.note
        assert "dataset" in dir(wrapped) and not hasattr(batches, "note")
        assert len(copy.copy(wrapped)) == len(pickle.loads(pickle.dumps(wrapped))) == 3
        iterator = iter(wrapped)
        assert (len(iterator), iterator._num_yielded) == (3, 0)
        job.train(iterator)
        assert monitor.epoch(items)[-1] is items[-1] and 2 in monitor.epoch(range(3))
        job.train(reversed(monitor.epoch(items)))
        generated = iter(monitor.epoch(item for item in items))
        assert generated
        generated.close()
        assert next(generated, None) is None
    assert counts(whole(monitor.report)) == (2, 6, 0)


def test_next_on_an_iterator_does_not_start_it_again():
    class Restarting:
        def __iter__(self):
            pytest.fail("the user's loop never calls this")

        def __next__(self):
            return torch.ones(8, 16)

    job = Job(0)
    with GPUMonitor(*job.parts) as monitor:
        batches = monitor.epoch(Restarting())
        job.train(next(batches) for _ in range(4))
    assert counts(whole(monitor.report)) == (1, 4, 0)


def test_a_large_batch_can_be_swapped():
    job, marked = Job(0), 0
    with GPUMonitor(*job.parts, trace_ops=False) as monitor:
        for batch in monitor.epoch(torch.ones(1 << 15, 16) for _ in range(6)):
            marked += "to" in vars(batch)
            assert (batch.to.__name__, batch.view.__doc__) == ("to", torch.Tensor.view.__doc__)
            torch.utils.swap_tensors(batch, other := torch.zeros(8, 16))
            assert (batch.to(DEVICE).shape, other.float().shape) == ((8, 16), (1 << 15, 16))
            job.step(batch)
    assert marked and not vars(other)


def test_torch_save_keeps_its_interface(tmp_path):
    def described():
        savers = torch.save, torch.jit.save
        return [
            (inspect.signature(one), one.__doc__, one.__module__, pickle.loads(pickle.dumps(one)))
            for one in savers
        ]

    job, before = Job(0), described()
    with GPUMonitor(*job.parts) as monitor:
        for _ in monitor.epoch(loader(1)):
            assert ours_on(torch) == ["save"] and described() == before
            torch.save(obj=[1], f=tmp_path / "saved")
    assert torch.load(tmp_path / "saved") == [1]


@pytest.mark.parametrize("monitors", [1, 2])
def test_the_idle_profiler_keeps_its_interface(monitors):
    def use(module, loss):
        profile = module.trainer.profiler.profile
        with profile(action_name="mine") as first, profile(("any", "name")) as second:
            seen.append((first, second, profile("mine.on_exception")(lambda x: x + 1)(1)))

    seen, others = [], [lightning.GPUMonitor() for _ in range(monitors - 1)]
    assert fit(Net(0, use), 2, callbacks=others).outcome == "finished"
    assert seen == [("mine", ("any", "name"), 2)] * 2


def test_a_profiler_of_the_users_keeps_its_arguments_and_results():
    class Timer(pl.profilers.Profiler):
        def start(self, name, level=0):
            return level

        def stop(self, name):
            return name

    def use(module, loss):
        seen.append((timer.start(name="mine", level=3), timer.stop(name="mine")))

    seen, timer = [], Timer()
    fit(Net(0, use), 1, profiler=timer)
    assert seen == [(3, "mine")]


def test_a_csv_logger_that_resumes_in_its_folder_has_the_rows_that_it_has_alone(tmp_path):
    def rows(name, *monitors):
        for monitored in monitors:
            torch.manual_seed(0)
            net = Net(0, lambda module, loss: module.log("loss", loss, on_epoch=True))
            logger = pl.loggers.CSVLogger(tmp_path, name, version=0)
            callbacks = [lightning.GPUMonitor()] * monitored
            trainer(callbacks, 2, logger=logger, log_every_n_steps=1).fit(net, loader(2))
        with open(logger.experiment.metrics_file_path) as file:
            filled = [{k: v for k, v in row.items() if v} for row in csv.DictReader(file)]
        return [row for row in filled if "gpu/weights_on_gpu_pct" not in row]

    assert rows("added", False, True) == rows("removed", True, False) == rows("alone", False)


def our_filters():
    return [one for one in warnings.filters if type(one[1]).__module__.startswith("utilcallbacks")]


def test_a_forked_worker_has_nothing_of_a_trainers_monitor(tmp_path):
    def left():
        runner = net.trainer
        wrapped = ours_on(runner.profiler, runner.logger, runner._logger_connector)
        return wrapped, len(our_filters())

    def fork(*_):
        if net.global_step == 0:
            seen.append((left() != ([], 0), in_a_fork(left)))

    seen, net = [], Net(0, fork)
    net.on_validation_start = fork  # in the sanity check
    fit(net, 2, 1, num_sanity_val_steps=1, logger=pl.loggers.CSVLogger(tmp_path))
    assert seen == [(True, ([], 0))] * 2


def test_a_forked_worker_has_nothing_of_a_loops_monitor_and_takes_no_lock(tmp_path):
    def left():
        return ours_on(torch, torch.serialization), list(vars(big)), monitor.report

    def hold_lock():
        with monitor._run._recorder.lock:  # as the watchdog does while it reports a stall
            held.set()
            forked.wait()

    job, big, held, forked = Job(0), torch.ones(1 << 15, 16), threading.Event(), threading.Event()
    with GPUMonitor(*job.parts, output_dir=tmp_path, trace_ops=False) as monitor:
        for index, batch in enumerate(monitor.epoch([big] * 5)):
            job.step(batch[:8])
            if index == 4:
                assert all(left())
                threading.Thread(target=hold_lock).start()
                held.wait()
                try:
                    assert in_a_fork(left) == ([], [], None)
                finally:
                    forked.set()
    assert counts(whole(monitor.report)) == (1, 5, 0)


def test_a_forked_worker_has_nothing_of_a_ranks_monitor():
    from utilcallbacks.distributed.torch import collectives, gradients

    def left():
        timed = vars(torch.distributed.Work)["wait"] is not wait
        return (
            timed,
            len(model.weight._post_accumulate_grad_hooks),
            "<locked" in repr(collectives._lock),
        )

    wait, model = vars(torch.distributed.Work)["wait"], torch.nn.Linear(1, 1)
    watchers = gradients.Gradients(None), collectives.Collectives(None, lambda: None, print)
    watchers[0].attach([model])
    watchers[1].attach()
    try:
        with collectives._lock:
            assert (left(), in_a_fork(left)) == ((True, 1, True), (False, 0, False))
    finally:
        for watcher in watchers:
            watcher.close()
