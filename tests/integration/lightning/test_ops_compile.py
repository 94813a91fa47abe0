"""Tracing and torch.compile: nothing is compiled again, and nothing stops being compiled."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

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
    ops_on_gpu,
)
from tests.marks import not_on_simcuda
from tools.device import DEVICE
from utilcallbacks.torch import GPUMonitor

pytestmark = pytest.mark.harmless


class Backend:
    """Counts the graphs that it compiles, and their runs."""

    def __init__(self):
        self.counter, self.runs = CompileCounter(), 0

    def __call__(self, graph, inputs):
        compiled = self.counter(graph, inputs)

        def run(*arguments):
            self.runs += 1
            return compiled(*arguments)

        return run

    @property
    def counts(self):
        return self.counter.frame_count, self.runs


@pytest.fixture(autouse=True)
def nothing_is_compiled_yet():
    torch.compiler.reset()


def branch(self, h):
    return torch.cond(h.sum() > 0, torch.sin, torch.cos, (self.linear(h),))


def with_a_graph_break(self, h):
    h = self.linear(h)
    torch._dynamo.graph_break()
    return h.relu()


@pytest.mark.parametrize(("function", "fullgraph"), [(branch, True), (with_a_graph_break, False)])
def test_compiled_code_stays_compiled_and_is_not_compiled_again(function, fullgraph):
    def counts(train):
        torch.compiler.reset()
        backend, layer = Backend(), Head(function, linear=nn.Linear(WIDTH, WIDTH))
        model = Net(torch.compile(layer, backend=backend, fullgraph=fullgraph))
        if report := train(model, steps=4, validation=2, epochs=4):
            assert [found for found in op_findings(report) if found.severity == "warning"] == []
            assert (ops_on_gpu(report), "Not seen" in report.verdict.summary) == (100, False)
        return backend.counts

    assert counts(fit) == counts(fit_unwatched)


def test_a_hand_written_loop_compiles_once_for_each_mode():
    backend, model = Backend(), nn.Linear(WIDTH, 1).to(DEVICE)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    optimizer, data = torch.optim.SGD(model.parameters()), [torch.ones(BATCH, WIDTH)] * 5
    traced = 0
    with GPUMonitor(compiled, optimizer) as monitor:
        for _ in range(10):
            for batch in monitor.epoch(data):
                compiled(batch.to(DEVICE)).sum().backward()
                optimizer.step()
                traced += is_traced()
            with torch.no_grad():
                for batch in monitor.validation(data[:1]):
                    compiled(batch.to(DEVICE))
    assert (backend.counts, traced) == ((2, 60), 10)


def test_tracing_goes_on_after_the_model_has_compiled_for_validation():
    class LateFault(Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 2:
                self.register_forward_hook(lambda _, inputs, out: out.cpu().tanh().to(out.device))

    model = LateFault(torch.compile(nn.Linear(WIDTH, WIDTH), backend=Backend()))
    report = fit(model, steps=6, validation=1, epochs=4)
    assert (only(report).op, "Not seen" in report.verdict.summary) == ("tanh", False)


def test_cpu_work_in_a_compiled_layer_is_found():
    layer = Head(lambda _, h: h.cpu().tanh().to(h.device))
    found = only(fit(Net(torch.compile(layer, backend="aot_eager"))))
    assert (found.code, found.file.endswith("ops_kit.py")) == ("cpu-op", True)


def test_a_traced_step_that_compiles_is_the_last_one():
    """As with a release of torch in which each look fails a guard."""
    backend, looks = Backend(), []
    compiled = torch.compile(lambda h, name: h.sin() * len(name), backend=backend, fullgraph=True)

    def compiles_for_each_look(self, h):
        if is_traced():
            looks.append(h.shape)
        return compiled(h, "x" * (1 + len(looks)))

    report = fit(Net(Head(compiles_for_each_look)), steps=5, validation=2, epochs=4)
    assert (len(looks), backend.counts[1]) == (1, 28)
    assert "Not seen: ops after a traced step compiled" in report.verdict.summary


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@not_on_simcuda("computes nothing in a Triton kernel")
def test_inductor_gives_the_same_weights(mode):
    def weights(train):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = Net(torch.compile(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()), mode=mode))
        train(model, epochs=2)
        return list(model.parameters())

    assert all(map(torch.equal, weights(fit), weights(fit_unwatched)))
