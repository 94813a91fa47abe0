"""A hand-written loop, however it is written: its epochs and steps, and that it is left alone."""

import copy
import gc
import io
import itertools
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import utilcallbacks
from tests.integration.kit import CORE_METRICS, PEAK_MARK, find, untimed_warnings, whole
from tests.integration.lightning.loop_kit import Job, counts, loader, nothing_compiled  # noqa: F401
from tools.device import DEVICE, gpu
from utilcallbacks.torch import GPUMonitor

pytestmark = pytest.mark.usefixtures("nothing_compiled")


def settle():
    """A validation pass is counted once the device has finished it."""
    torch.get_device_module(DEVICE).synchronize()


def test_each_epoch_is_logged_as_it_ends(tmp_path, caplog):
    job = Job()
    with GPUMonitor(*job.parts, output_dir=tmp_path) as monitor:
        for epoch in range(3):
            job.train(monitor.epoch(loader(6)))
            assert f"epoch {epoch} | GPU" in caplog.text
    report = whole(monitor.report)
    assert counts(report) == (3, 18, 0) and untimed_warnings(report) == []
    assert (report.verdict.ran_on, report.outcome) == ("gpu", "finished")
    metrics = report.epochs[-1].metrics
    assert set(metrics) - {PEAK_MARK} == CORE_METRICS
    assert metrics["gpu/weights_on_gpu_pct"] == metrics["gpu/ops_on_gpu_pct"] == 100
    assert utilcallbacks.load(tmp_path) == report


@pytest.mark.parametrize("bar", [iter, tqdm, enumerate])
@pytest.mark.parametrize("first", [True, False], ids=["before the work", "after it"])
def test_break_ends_the_epoch(bar, first):
    job = Job()
    with GPUMonitor(*job.parts) as monitor:
        for _ in range(3):
            for index, _ in enumerate(bar(monitor.epoch(itertools.repeat(None)))):
                if first and index == 4:
                    break
                job.step(torch.ones(8, 16))
                if not first and index == 3:
                    break
            assert not torch.autograd._profiler_enabled()
    assert counts(whole(monitor.report)) == (3, 12, 0)
    assert [epoch.epoch for epoch in monitor.report.epochs] == [0, 1, 2]


@pytest.mark.parametrize(
    ("error", "outcome"), [(ValueError, "failed"), (KeyboardInterrupt, "interrupted")]
)
@pytest.mark.parametrize("at", range(4))  # one of them is traced
def test_an_exception_reaches_the_user_and_leaves_a_report(error, outcome, at):
    job, save = Job(), torch.save
    with pytest.raises(error, match="mine"), GPUMonitor(*job.parts) as monitor:
        job.train(monitor.epoch(loader(5)))
        for index, batch in enumerate(monitor.epoch(loader(5))):
            job.step(batch)
            if index == at:
                raise error("mine")
    assert (whole(monitor.report).outcome, len(monitor.report.epochs)) == (outcome, 1)
    assert torch.save is save and not torch.autograd._profiler_enabled()


def test_an_exception_in_the_loader():
    def batches():
        yield torch.ones(8, 16)
        raise OSError("mine")

    job = Job()
    with pytest.raises(OSError, match="mine"), GPUMonitor(*job.parts) as monitor:
        job.train(monitor.epoch(batches()))
    assert whole(monitor.report).outcome == "failed"


def test_running_out_of_memory_before_the_first_epoch():
    gpu.set_memory_limit(1 << 30)
    with pytest.raises(torch.OutOfMemoryError), GPUMonitor(*Job().parts) as monitor:
        torch.empty(2 << 30, dtype=torch.uint8, device=DEVICE)
    assert untimed_warnings(whole(monitor.report)) == ["out-of-memory"]


@pytest.mark.parametrize("leave", [False, True], ids=["to the end", "break"])
def test_fail_on(leave):
    job = Job()
    with (
        pytest.raises(utilcallbacks.FindingError, match="cpu-op"),
        GPUMonitor(*job.parts, fail_on="cpu-op") as monitor,
    ):
        for _ in range(6):
            for batch in monitor.epoch(loader(5)):
                torch.linalg.svdvals(job.model[0].weight.cpu())
                job.step(batch)
                if leave:
                    break
    assert len(monitor.report.epochs) < 6


def test_the_wrapper_stands_in_for_the_loader():
    job, batches = Job(), loader(5)
    with GPUMonitor(*job.parts) as monitor:
        wrapped = monitor.epoch(batches)
        assert len(wrapped) == 5 and wrapped.dataset is batches.dataset
        for bar in (tqdm(wrapped), tqdm(wrapped), monitor.epoch(tqdm(batches))):
            assert bar.total == 5
            job.train(bar)
        job.train(tqdm(monitor.epoch(batch for batch in batches)))
    assert counts(whole(monitor.report)) == (4, 20, 0)


def test_a_peek_and_a_zip_add_no_epochs():
    job = Job()
    with GPUMonitor(*job.parts) as monitor:
        next(iter(monitor.epoch(loader(5))))
        job.train(monitor.epoch([]))
        for lengths in ((5, 9), (9, 5)):
            job.train(a + b for a, b in zip(*map(monitor.epoch, map(loader, lengths))))  # noqa: B905
    assert counts(whole(monitor.report)) == (2, 10, 0)


def test_iterators_that_are_kept_and_advanced_by_hand():
    job = Job()
    with GPUMonitor(*job.parts) as monitor:
        train, held_out = iter(monitor.epoch(loader(99))), monitor.validation(iter(loader(99)))
        for step in range(12):
            job.step(next(train))
            if step % 4 == 1:
                job.infer(next(held_out))
        settle()
    assert counts(whole(monitor.report)) == (1, 12, 3)


@pytest.mark.parametrize("how", ["validation", "no_grad", "inference_mode", "eval"])
def test_validation_is_no_epoch(how):
    job, train, held_out = Job(), loader(5), loader(3)
    scope = getattr(torch, how) if how in ("no_grad", "inference_mode") else torch.enable_grad
    with GPUMonitor(*job.parts) as monitor:
        wrap = monitor.validation if how == "validation" else monitor.epoch
        for _ in range(3):
            job.model.train()
            job.train(monitor.epoch(train))
            job.model.train(how != "eval")
            with scope():
                job.evaluate(wrap(held_out))
        job.train(monitor.epoch(train))  # in eval mode, by oversight
    assert counts(whole(monitor.report)) == (4, 20, 3)


def test_validation_within_an_epoch_and_before_the_first():
    job = Job()
    with GPUMonitor(*job.parts) as monitor:
        job.evaluate(monitor.validation(loader(2)))
        for index, batch in enumerate(monitor.epoch(loader(12))):
            job.step(batch)
            if index in (5, 8):
                with torch.no_grad():
                    job.evaluate(monitor.epoch(loader(2)))
    assert counts(whole(monitor.report))[:2] == (1, 12)
    assert monitor.report.run.steady.validations == 2


def test_training_in_eval_mode_on_a_new_loader_is_training():
    job = Job()
    with GPUMonitor(*job.parts) as monitor:
        for _ in range(3):
            job.train(monitor.epoch(loader(5)))
            job.model.eval()
    assert len(whole(monitor.report).epochs) == 3


def test_an_inference_loop_with_no_optimizer_has_epochs():
    job = Job()
    with GPUMonitor(job.model.eval()) as monitor, torch.no_grad():
        for _ in range(2):
            job.evaluate(monitor.epoch(loader(5)))
    assert counts(whole(monitor.report)) == (2, 10, 0)


@pytest.mark.parametrize(
    ("group", "layer"),
    [(list, "Sequential[1].1"), (lambda two: dict(zip("gd", two, strict=True)), "d.1")],
)
def test_several_models_and_optimizers(group, layer):
    jobs = Job(), Job()
    jobs[1].model.add_module("1", nn.Identity())
    jobs[1].model[1].register_buffer("table", torch.ones(4096))
    models, optimizers = (group([job.parts[n] for job in jobs]) for n in (0, 1))
    with GPUMonitor(models, optimizers) as monitor:
        for batch in monitor.epoch(loader(6)):
            for job in jobs:
                job.step(batch)
    assert find(whole(monitor.report), "cpu-tensor/buffer").layer == layer


@pytest.mark.parametrize("moved", [True, False])
def test_the_model_may_move_until_the_first_epoch(moved):
    job = Job(device="cpu")
    with GPUMonitor(*job.parts) as monitor:
        job.model.to(DEVICE if moved else "cpu")
        for batch in monitor.epoch(loader(5)):
            job.model(batch.to(job.model[0].weight.device)).sum().backward()
    assert untimed_warnings(whole(monitor.report)) == (
        [] if moved else ["gpu-not-used/not-selected"]
    )


def test_an_instance_can_be_reused_and_then_keeps_no_model():
    job = Job()
    monitor = GPUMonitor(*job.parts)
    assert monitor.report is None
    for epochs in (2, 1):
        with monitor:
            for _ in range(epochs):
                job.train(monitor.epoch(loader(4)))
            assert pickle.loads(pickle.dumps(monitor)).report is None
        assert counts(whole(monitor.report)) == (epochs, 4 * epochs, 0)
    model = weakref.ref(job.model)
    del job
    gc.collect()
    assert model() is None


def test_outside_the_block_or_on_another_thread_batches_pass_through(caplog):
    job, seen = Job(), []
    with GPUMonitor(*job.parts) as monitor:
        thread = threading.Thread(target=lambda: seen.extend(monitor.epoch(range(3))))
        thread.start()
        thread.join()
    assert seen == list(monitor.validation(range(3))) == [0, 1, 2]
    assert caplog.text.count("its steps are not seen") == 1


@pytest.mark.parametrize(
    ("arguments", "options", "told"),
    [
        ((nn.Linear,), {}, "model must be a torch.nn.Module"),
        (([],), {}, "model must be"),
        ((nn.Linear(1, 1), loader(1)), {}, "optimizer must be .* not DataLoader"),
        ((nn.Linear(1, 1),), {"verbos": False}, "Did you mean 'verbose'"),
    ],
)
def test_a_wrong_argument_raises_at_once(arguments, options, told):
    with pytest.raises(TypeError, match=told):
        GPUMonitor(*arguments, **options)


def test_the_same_weights_and_random_state_as_without():
    def train(wrap, job):
        for _ in range(2):
            first, second = (DataLoader(torch.randn(32, 16), 8, True) for _ in range(2))
            job.train(a - b for a, b in zip(wrap(first), second, strict=True))
        return job.model[0].weight.cpu(), torch.get_rng_state()

    torch.manual_seed(0)
    alone = train(iter, Job())
    torch.manual_seed(0)
    job = Job()
    with GPUMonitor(*job.parts) as monitor:
        assert all(map(torch.equal, alone, train(monitor.epoch, job)))


def test_a_large_batch_can_be_saved_and_copied():
    job, big = Job(), torch.ones(1 << 15, 16)
    with GPUMonitor(*job.parts) as monitor:
        for index, batch in enumerate(monitor.epoch([big] * 6)):
            assert ("to" in vars(batch)) == (index >= 3)
            assert not vars(copy.deepcopy(batch.view(-1)))
            torch.save([batch.view(-1), batch], file := io.BytesIO())
            assert not vars(torch.load(io.BytesIO(file.getvalue()), weights_only=True)[1])
            job.step(batch[:8])
    assert not vars(big) and whole(monitor.report)


@pytest.mark.parametrize("first", [0, 4], ids=["from the start", "late"])
def test_a_compiled_function_that_takes_the_batch_compiles_once(first):
    job, graphs = Job(), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend, fullgraph=True)
    def prepare(batch):
        return batch.float().view(-1, 16)[:8].to(DEVICE)

    with GPUMonitor(*job.parts) as monitor:
        for index, batch in enumerate(monitor.epoch([torch.ones(1 << 15, 16)] * 9)):
            job.step(prepare(batch) if index >= first else batch[:8])
    assert 1 <= len(graphs) <= 1 + bool(first) and whole(monitor.report)


def test_moving_the_model_away_after_break_does_not_change_the_epoch():
    model = torch.nn.Linear(4, 1, device=DEVICE)
    with GPUMonitor(model) as monitor:
        for step, batch in enumerate(monitor.epoch(torch.zeros(20, 4))):
            model(batch.to(DEVICE)).sum().backward()
            if step == 6:
                break
        model.cpu()
    assert monitor.report.epochs[0].metrics["gpu/weights_on_gpu_pct"] == 100
