"""A script whose loop is found does what it would have done alone."""

import contextlib
import copy
import gc
import io
import itertools
import pickle
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules import module as module_source
from torch.optim import optimizer as optimizer_source
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tests.integration.kit import in_a_fork, wait_until, whole
from tests.integration.lightning.loop_kit import (  # noqa: F401
    Job,
    found_runs,
    loader,
    nothing_compiled,
)
from tests.integration.lightning.test_harmless import interpreter_state
from tools.device import DEVICE, gpu

pytestmark = [pytest.mark.harmless, pytest.mark.usefixtures("nothing_compiled")]

with_and_without_loader = pytest.mark.parametrize(
    "data", [loader, lambda steps: [torch.ones(8, 16)] * steps], ids=["loader", "no loader"]
)


def alone_and_found(script):
    """What `script` returns alone, and when it is watched."""
    alone = script()
    with found_runs() as reports:
        found = script()
    assert reports and all(map(whole, reports))
    return alone, found


def taps():
    hooks = optimizer_source._global_optimizer_post_hooks, module_source._global_forward_pre_hooks
    return DataLoader.__iter__, *map(dict, hooks), torch.save


@pytest.mark.parametrize("workers", [None, 0, 1], ids=["no loader", "no workers", "a worker"])
def test_the_same_weights_random_state_and_batch_order(workers):
    def script():
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        job, order, data = Job(0), [], torch.randn(64, 16)
        train = data.split(8) if workers is None else DataLoader(data, 8, True, num_workers=workers)
        schedule = torch.optim.lr_scheduler.StepLR(job.optimizer, 1)
        for _ in range(3):
            order.append(sum(batch.sum().item() for batch in train))
            for batch in train:
                order.append(batch[0, 0].item())
                job.step(nn.functional.dropout(batch))
            schedule.step()
        weights = [weight.tolist() for weight in job.model.parameters()]
        return weights, order, random.random(), np.random.rand(), torch.rand(1).item()

    alone, found = alone_and_found(script)
    assert found == alone


@pytest.mark.simulated
@with_and_without_loader
def test_no_device_sync_and_no_copy_is_added(data):
    def script():
        before = gpu.stats()
        Job().train(data(20))
        return [gpu.stats()[key] - before[key] for key in ("syncs", "d2h_bytes", "h2d_bytes")]

    alone, found = alone_and_found(script)
    assert found == alone


def test_the_model_the_loader_and_the_optimizer_are_saved_and_copied_as_they_were():
    def script():
        torch.manual_seed(0)
        job, saved = Job(0), []
        train = DataLoader(TensorDataset(torch.ones(64, 16)), 8)
        batches = iter(train)
        assert isinstance(batches, _BaseDataLoaderIter) and len(batches) == 8
        assert iter(batches) is batches and batches._num_workers == 0
        for (batch,) in batches:
            job.step(batch)
            for part in (job.model, job.optimizer, train):
                torch.save(copy.deepcopy(part), file := io.BytesIO())
                assert b"utilcallbacks" not in file.getvalue() + pickle.dumps(part)
                saved.append((type(part), sorted(vars(part)), len(file.getvalue())))
        return saved

    alone, found = alone_and_found(script)
    assert found == alone


@with_and_without_loader
def test_a_model_is_freed_as_soon_as_the_script_drops_it(data):
    Job().train(data(1))  # an optimizer's first step imports torch.compile, which leaves cycles
    gc.disable()
    try:
        with found_runs() as reports:
            job = Job()
            job.train(data(20))
            job.model.eval()
            job.evaluate(loader(5))
            dropped = [weakref.ref(part) for part in (*job.parts, job.model[0].weight)]
            del job
            assert [part() for part in dropped] == [None] * 3
    finally:
        gc.enable()
    assert whole(*reports).verdict.ran_on == "gpu"


@pytest.mark.parametrize("steps", [5, 8], ids=["break", "to its end"])
def test_a_loader_is_freed_as_soon_as_the_script_drops_it(steps):
    with found_runs() as reports:
        job, train = Job(), loader(8)
        job.train(itertools.islice(train, steps + 1))
        dropped = weakref.ref(train)
        del train
        gc.collect()
        assert dropped() is None
    whole(*reports)


@with_and_without_loader
@pytest.mark.parametrize("what", ["model", "forward", "whole step"])
def test_nothing_more_is_compiled(data, what):
    from torch._dynamo.utils import counters

    def script():
        torch.compiler.reset()
        counters.clear()
        job = Job(0)
        if what == "model":
            job.model = torch.compile(job.model, backend="eager", fullgraph=True)
        forward = lambda batch: job.model(batch).square().mean()  # noqa: E731
        if what == "forward":
            forward = torch.compile(forward, backend="eager", fullgraph=True)

        def step(batch):
            forward(batch).backward()
            job.optimizer.step()

        step = torch.compile(step, backend="eager") if what == "whole step" else step
        for _ in range(2):
            for batch in data(8):
                step(batch.to(DEVICE))
        return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())

    alone = script()
    with found_runs() as reports:
        assert script() == alone
    # A compiled optimizer's step tells no hook, so only a loader shows such a loop.
    assert len(reports) == (what != "whole step" or data is loader)


def test_a_global_hook_lasts_only_until_a_model_is_called():
    job, hooked = Job(), []
    job.model[1].register_forward_hook(
        lambda *_: hooked.append(bool(module_source._global_forward_pre_hooks))
    )
    with found_runs() as reports, torch.no_grad():
        list(loader(2))
        assert not module_source._global_forward_pre_hooks
        job.evaluate(loader(6))
    assert hooked == [False] * 6 and len(reports) == 1


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_nothing_is_left_behind(error):
    with found_runs():  # imports change the interpreter too
        Job().train(loader(8))
    threads = {thread for thread in threading.enumerate() if "utilcallbacks" not in thread.name}
    wait_until(lambda: set(threading.enumerate()) <= threads)
    before = interpreter_state(), taps()
    with contextlib.suppress(KeyboardInterrupt), found_runs():
        job = Job()
        for index, batch in enumerate(loader(8)):
            job.step(batch)
            if error and index == 3:  # a traced step
                raise error
    wait_until(lambda: set(threading.enumerate()) <= threads)
    assert (interpreter_state(), taps()) == before


def test_a_forked_child_and_another_thread_are_not_watched():
    before, kinds = taps(), []
    with found_runs() as reports:
        Job().train(loader(6))
        assert taps() != before and in_a_fork(lambda: taps() == before)
        thread = threading.Thread(target=lambda: kinds.append(type(iter(loader(2)))))
        thread.start()
        thread.join()
    assert issubclass(kinds[0], _BaseDataLoaderIter) and len(reports) == 1
