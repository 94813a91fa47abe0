"""Tracing changes nothing, and leaves nothing behind."""

import gc
import signal
import sys
import threading
import weakref
from typing import ClassVar

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from tests.integration.lightning.ops_kit import (
    BATCH,
    WIDTH,
    Head,
    Net,
    fit,
    fit_unwatched,
    is_traced,
    only,
    op_findings,
)
from tests.marks import not_on_simcuda
from tools.device import DEVICE, gpu
from utilcallbacks.engines.torch.tracing import TorchTracer, session
from utilcallbacks.engines.torch.tracing.calls import Calls
from utilcallbacks.runtime.sites import Sources

pytestmark = pytest.mark.harmless


def faulty(self, h):
    return F.dropout(h.cpu().tanh(), 0.5).to(h.device) + torch.randn(BATCH, WIDTH).to(h.device)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def test_weights_and_random_state_are_the_same():
    def outcome(train):
        torch.manual_seed(0)
        model = Net(Head(faulty))
        report = train(model, validation=3, epochs=2)
        assert report is None or op_findings(report)
        return [*model.parameters(), torch.get_rng_state()]

    assert all(map(torch.equal, outcome(fit), outcome(fit_unwatched)))


class Boxes(torch.Tensor):
    def __new__(cls, data):
        return super().__new__(cls, data)


class Logging(torch.Tensor):
    """Keeps the name of each function that is called on it."""

    calls: ClassVar[list] = []

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.calls.append(function.__name__)
        return super().__torch_function__(function, types, args, kwargs)


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))


def constructs_a_subclass(x):
    return Boxes(torch.ones(3, 4)).tolist(), Boxes([1.0, 2.0]).tolist()


def counts_versions(x):
    tensors = [x.clone(), x.clone()]
    torch._foreach_add_(tensors, 1)
    return [tensor._version for tensor in tensors]


def takes_singular_values(x):
    return torch.linalg.svdvals(torch.randn(16, 16)).tolist()


def traces_with_jit(x):
    table = torch.ones(WIDTH)
    traced = torch.jit.trace(lambda v: v / v.size(-1) ** 0.5 + table.to(v.device), x)
    return [node.kind() for node in traced.graph.nodes()]


def swaps_tensors(x):
    first, second = x * 2, x * 3
    first.add_(second)
    torch.utils.swap_tensors(first, second)
    return first.tolist()


def swaps_tensors_in_backward(x):
    first, second = x * 2, x * 3
    result = x.clone().requires_grad_().sin()
    first.add_(second)
    result.register_hook(lambda _: torch.utils.swap_tensors(first, second))
    result.sum().backward()
    return first.tolist()


def calls_a_subclass(x):
    Logging.calls = []
    host = torch.ones(WIDTH).as_subclass(Logging)
    x + host.to(x.device)
    return Logging.calls


def runs_under_a_function_mode(x):
    host = torch.ones(WIDTH)
    with Functions() as mode:
        host.to(x.device)
    return mode.calls


def uses_sparse_and_nested_tensors(x):
    weight = torch.ones(4, 4, requires_grad=True)
    (torch.eye(4).to_sparse_csr() @ weight).sum().backward()
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)])
    return weight.grad.tolist(), nested.relu().to_padded_tensor(0).tolist()


def uses_function_transforms(x):
    table = torch.ones(WIDTH)
    each = torch.func.vmap(torch.func.grad(lambda row: (row.to(torch.float32) * table).sum()))
    return each(x.cpu()).tolist()


def runs_a_graph_from_another_thread(x):
    weight, made = x.clone().requires_grad_(), []
    thread = threading.Thread(target=lambda: made.append((weight * 2).sum()))
    thread.start()
    thread.join()
    made[0].backward()
    return weight.grad.tolist()


@pytest.mark.parametrize(
    "step",
    [
        constructs_a_subclass,
        counts_versions,
        takes_singular_values,
        traces_with_jit,
        swaps_tensors,
        swaps_tensors_in_backward,
        calls_a_subclass,
        runs_under_a_function_mode,
        uses_sparse_and_nested_tensors,
        uses_function_transforms,
        runs_a_graph_from_another_thread,
    ],
)
def test_a_traced_step_gives_what_it_gives_alone(tracer, x, step):
    torch.manual_seed(0)
    alone = step(x)
    torch.manual_seed(0)
    assert tracer.begin("train", x)
    assert is_traced()
    traced = step(x)
    tracer.end()
    assert traced == alone


def test_ops_are_seen_on_both_sides_of_a_swap():
    def swaps(self, h):
        h = h.cpu().sin().to(h.device) * 2
        swaps_tensors(h.detach()[:1, :1])
        return h.cpu().cos().to(h.device)

    found = op_findings(fit(Net(Head(swaps))))
    assert {finding.op for finding in found if finding.code == "cpu-op"} == {"sin", "cos"}


def test_the_ctc_loss_takes_lengths_on_the_cpu(tracer, x):
    def loss():
        targets = torch.ones(BATCH, 2, dtype=torch.long, device=x.device)
        lengths = torch.full((BATCH,), 8), torch.full((BATCH,), 2)
        return F.ctc_loss(x.view(8, BATCH, 8).log_softmax(2), targets, *lengths)

    tracer.begin("train", x)
    traced = loss()
    assert tracer.end().work == ()
    assert torch.equal(traced, loss())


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


def test_an_error_of_ours_waits_for_the_end_of_the_step(tracer, x, monkeypatch):
    tracer.begin("train", x)
    monkeypatch.setattr(Calls, "enter", lambda *_: 1 / 0)
    assert F.relu(x + 1).sum().item() == 2 * x.numel()
    with pytest.raises(ZeroDivisionError):
        tracer.end()


def test_an_error_in_a_traced_step_reaches_the_user():
    def fails(self, h):
        return h @ h if is_traced() else h

    hooks = sys.gettrace(), sys.getprofile()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fit(Net(Head(fails)))
    assert (is_traced(), sys.gettrace(), sys.getprofile()) == (False, *hooks)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_what_a_signal_handler_raises_in_a_hook_reaches_the_user(tracer, x, monkeypatch, error):
    def handler(number, frame):
        raise error

    def interrupt(*_):
        signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        tracer.begin("train", x)
        with pytest.raises(error):
            monkeypatch.setattr(session.TraceSession, "on_builtin", interrupt)
            x.sin()
    finally:
        signal.signal(signal.SIGUSR1, before)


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


def test_a_loops_variables_are_not_kept_alive(tracer, x):
    tracer.begin("train", x)
    result = x + torch.ones(WIDTH).to(x.device)
    tracer.end()
    alive = weakref.ref(result)
    del result
    assert alive() is None


def test_no_hook_is_left_on_the_thread_that_runs_backward():
    def hooks(self, h):
        h.register_hook(lambda _: seen.append((sys.gettrace(), sys.getprofile())))
        return h

    seen = []
    fit(Net(Head(hooks)), steps=5)
    assert [any(pair) for pair in seen] == [False, False, True, False, False]


def test_two_fits_on_two_threads_are_both_traced():
    def train():
        reports.append(fit(Net(Head(lambda _, h: h.cpu().tanh().to(h.device))), steps=40))

    reports = []
    threads = [threading.Thread(target=train) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [only(report).op for report in reports] == ["tanh", "tanh"]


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
        assert not is_traced()
        return h

    gpu.set_memory_limit(1 << 30)
    _ballast = torch.empty(980 << 20, dtype=torch.uint8, device=DEVICE)
    report = fit(Net(Head(fails_if_traced)))
    assert report.epochs[-1].metrics["gpu/ops_on_gpu_pct"] is None
    assert "the card is nearly full" in report.verdict.summary


@pytest.mark.gpu
@not_on_simcuda("computes nothing in a replay")
def test_a_graph_that_is_captured_in_a_traced_step_replays(tracer, x):
    graph = torch.cuda.CUDAGraph()
    assert tracer.begin("train", x)
    with torch.cuda.graph(graph):
        doubled = x * 2
    x.fill_(3)
    graph.replay()
    tracer.end()
    assert doubled.eq(6).all()
