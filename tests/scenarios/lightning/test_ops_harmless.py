"""Tracing changes nothing, and leaves nothing behind."""

import gc
import threading
import weakref

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from tests.scenarios.device import DEVICE, gpu
from tests.scenarios.lightning.ops_kit import (
    BATCH,
    WIDTH,
    Head,
    Net,
    fit,
    fit_unwatched,
    only,
    op_findings,
)
from utilcallbacks.probes.sites import Sources
from utilcallbacks.probes.torch.tracing import TorchTracer, private


def faulty(self, h):
    return F.dropout(h.cpu().tanh(), 0.5).to(h.device) + torch.randn(BATCH, WIDTH).to(h.device)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def tracer():
    tracer = TorchTracer([], [], Sources())
    yield tracer
    tracer.close()
    assert _get_current_dispatch_mode_stack() == []


@pytest.fixture
def x():
    return torch.ones(BATCH, WIDTH, device=DEVICE)


def test_weights_and_random_state_are_the_same():
    def outcome(train):
        torch.manual_seed(0)
        model = Net(Head(faulty))
        report = train(model, validation=3, epochs=2)
        assert report is None or op_findings(report)
        return [*model.parameters(), torch.get_rng_state()]

    assert all(map(torch.equal, outcome(fit), outcome(fit_unwatched)))


def test_compiled_code_stays_compiled_and_is_not_compiled_again():
    def compiles(train):
        torch.compiler.reset()
        counter, runs = CompileCounter(), []

        def backend(graph, inputs):
            run = counter(graph, inputs)
            return lambda *args: runs.append(1) or run(*args)

        def branch(self, h):
            return torch.cond(h.sum() > 0, torch.sin, torch.cos, (self.linear(h),))

        layer = Head(branch, linear=nn.Linear(WIDTH, WIDTH))
        model = Net(torch.compile(layer, backend=backend, fullgraph=True))
        report = train(model, validation=3, epochs=2)
        assert report is None or [f for f in op_findings(report) if f.severity == "warning"] == []
        return counter.frame_count, len(runs)

    assert compiles(fit) == compiles(fit_unwatched)


def test_cpu_work_in_a_compiled_layer_is_found():
    torch.compiler.reset()
    layer = Head(lambda _, h: h.cpu().tanh().to(h.device))
    found = only(fit(Net(torch.compile(layer, backend="aot_eager"))))
    assert (found.code, found.file.endswith("ops_kit.py")) == ("cpu-op", True)


def test_a_torch_without_the_compile_hook_traces_only_while_nothing_is_compiled(
    tracer, x, monkeypatch
):
    from torch._dynamo.utils import counters

    def step():
        with monkeypatch.context() as patch:
            patch.delattr(TorchDispatchMode, "ignore_compile_internals")
            assert tracer.begin("train", x)
            x.sin()
            return tracer.end()

    counters.clear()
    assert step().gpu_ops == 1
    torch.compile(lambda x: x.cos() + 1, backend="eager")(x)
    skipped = step()
    assert (skipped.on_gpu_pct, "torch.compile" in skipped.unseen) == (None, True)


def test_the_ctc_loss_takes_lengths_on_the_cpu(tracer, x):
    def loss():
        targets = torch.ones(BATCH, 2, dtype=torch.long, device=x.device)
        lengths = torch.full((BATCH,), 8), torch.full((BATCH,), 2)
        return F.ctc_loss(x.view(8, BATCH, 8).log_softmax(2), targets, *lengths)

    original = torch.ctc_loss
    tracer.begin("train", x)
    traced = loss()
    assert tracer.end().work == ()
    assert torch.equal(traced, loss())
    assert torch.ctc_loss is original


def test_a_users_mode_sees_the_same_ops_and_is_not_blamed():
    class Wraps(pl.Callback):
        def __init__(self):
            self.mode = Counting()

        def on_before_backward(self, *_):
            self.mode.__enter__()

        def on_train_batch_end(self, *_):
            self.mode.__exit__(None, None, None)

    plain, watched = Wraps(), Wraps()
    fit_unwatched(Net(), callbacks=[plain])
    assert op_findings(fit(Net(), callbacks=[watched])) == []
    assert watched.mode.ops == plain.mode.ops


def test_a_users_mode_may_cross_either_end_of_the_step(tracer, x):
    before, after = Counting(), Counting()
    with before:
        tracer.begin("train", x)
    x.sin()
    with after:
        assert tracer.end().gpu_ops == 1
        assert _get_current_dispatch_mode_stack() == [after]
    assert (before.ops, after.ops) == ([], [])


def test_a_users_profiler_keeps_its_events():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert only(fit(Net(Head(lambda _, h: h.cpu().erf().to(h.device))))).op == "erf"
    assert sum(event.name == "aten::erf" for event in profile.events()) >= 10


def test_no_tensor_is_kept_alive(tracer, x):
    def step():
        big = x * 2
        alive = weakref.ref(big), weakref.ref(copy := big.cpu().tanh())
        copy.to(x.device)
        del big, copy
        return [ref() for ref in alive]

    gc.disable()
    try:
        tracer.begin("train", x)
        assert step() == [None, None]
        assert tracer.end().cpu_ops == 1
    finally:
        gc.enable()


def test_an_error_in_recording_waits_for_the_end_of_the_step(tracer, x, monkeypatch):
    monkeypatch.setattr(private, "backward_node", lambda: 1 / 0)
    tracer.begin("train", x)
    assert (x + 1).sum().item() == 2 * x.numel()
    with pytest.raises(ZeroDivisionError):
        tracer.end()
    assert _get_current_dispatch_mode_stack() == []


def test_an_error_in_a_traced_step_reaches_the_user():
    def fails(self, h):
        return h @ h if _get_current_dispatch_mode_stack() else h

    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fit(Net(Head(fails)))
    assert _get_current_dispatch_mode_stack() == []


def test_one_tracer_at_a_time_and_none_during_graph_capture(tracer, x, monkeypatch):
    other = TorchTracer([], [], Sources())
    assert other.begin("train", x)
    assert (tracer.begin("train", x), tracer.wanted) == (False, {"train"})
    closer = threading.Thread(target=other.close)
    closer.start()
    closer.join()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert not tracer.begin("train", x)
    assert tracer.begin("train", x)
    assert (tracer.end().follow_up, tracer.wanted) == (False, set())


@pytest.mark.simulated
def test_it_adds_no_wait_copy_or_kernel_and_holds_no_memory():
    class Memory(pl.Callback):
        def __init__(self):
            self.held = []

        def on_train_epoch_end(self, *_):
            self.held.append(gpu.stats()["live_bytes"])

    def counts(train):
        gc.collect()
        memory, before = Memory(), gpu.stats()
        train(Net(Head(faulty)), steps=6, validation=3, epochs=4, callbacks=[memory])
        after = gpu.stats()
        totals = [
            after[key] - before[key] for key in ("syncs", "h2d_bytes", "d2h_bytes", "kernels")
        ]
        return totals, [held - memory.held[0] for held in memory.held]

    gc.disable()  # or a cycle that holds tensors might go unnoticed
    try:
        assert counts(fit) == counts(fit_unwatched)
    finally:
        gc.enable()


def test_the_model_is_not_kept_alive():
    model = Net(Head(faulty))
    alive = weakref.ref(model)
    report = fit(model, validation=3, epochs=2)
    del model
    gc.collect()
    assert op_findings(report)
    assert alive() is None


@pytest.mark.simulated
def test_a_nearly_full_card_is_not_traced():
    def fails_if_traced(self, h):
        assert not _get_current_dispatch_mode_stack()
        return h

    gpu.set_memory_limit(1 << 30)
    _ballast = torch.empty(980 << 20, dtype=torch.uint8, device=DEVICE)
    report = fit(Net(Head(fails_if_traced)))
    assert report.epochs[-1].metrics["gpu/ops_on_gpu_pct"] is None
    assert "the card is nearly full" in report.verdict.summary


@pytest.mark.gpu
def test_a_graph_that_is_captured_in_a_traced_step_replays(tracer, x):
    graph = torch.cuda.CUDAGraph()
    assert tracer.begin("train", x)
    with torch.cuda.graph(graph):
        doubled = x * 2
    x.fill_(3)
    graph.replay()
    tracer.end()
    assert doubled.eq(6).all()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_gives_the_same_weights(mode):
    def weights(train):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = Net(torch.compile(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()), mode=mode))
        train(model, epochs=2)
        return list(model.parameters())

    torch.testing.assert_close(weights(fit), weights(fit_unwatched))
