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

from tests.scenarios.lightning.ops_kit import BATCH, WIDTH, Head, Net, fit, only, op_findings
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
    return torch.ones(BATCH, WIDTH, device=torch.accelerator.current_accelerator())


def test_weights_and_random_state_are_the_same():
    def outcome(monitor):
        torch.manual_seed(0)
        model = Net(Head(faulty))
        report = fit(model, validation=3, epochs=2, monitor=monitor)
        assert not monitor or op_findings(report)
        return [*model.parameters(), torch.get_rng_state()]

    assert all(map(torch.equal, outcome(True), outcome(False)))


def test_compiled_code_stays_compiled_and_is_not_compiled_again():
    def compiles(monitor):
        torch.compiler.reset()
        counter, runs = CompileCounter(), []

        def backend(graph, inputs):
            run = counter(graph, inputs)
            return lambda *args: runs.append(1) or run(*args)

        def branch(self, h):
            return torch.cond(h.sum() > 0, torch.sin, torch.cos, (self.linear(h),))

        layer = Head(branch, linear=nn.Linear(WIDTH, WIDTH))
        model = Net(torch.compile(layer, backend=backend, fullgraph=True))
        report = fit(model, validation=3, epochs=2, monitor=monitor, num_sanity_val_steps=0)
        assert not monitor or [f for f in op_findings(report) if f.severity == "warning"] == []
        return counter.frame_count, len(runs)

    assert compiles(True) == compiles(False)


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
    fit(Net(), callbacks=[plain], monitor=False)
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
