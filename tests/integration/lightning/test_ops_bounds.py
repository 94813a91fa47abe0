"""A look has a budget of time, and says what it left unseen."""

import dataclasses

import pytest
import torch

from tests.integration.lightning.ops_kit import Head, Net, fit, is_traced, only
from utilcallbacks.engines.torch.tracing import holders, objects, session

pytestmark = pytest.mark.harmless


def test_a_step_too_long_for_a_look_is_seen_in_part_and_not_again_soon(monkeypatch):
    def never_ends(self, h):
        h = h.cpu().tanh().to(h.device)
        looks.append(is_traced())
        while is_traced():
            abs(1)
        return h

    looks = []
    monkeypatch.setattr(session, "MAX_HOOK_SECONDS", 0.3)
    report = fit(Net(Head(never_ends)), steps=5, epochs=4)
    assert (only(report).op, only(report).severity) == ("tanh", "warning")
    assert "Not seen: ops late in a step, as tracing has a limit of time" in report.verdict.summary
    assert sum(looks) == 2  # the first, and the one that shows the work to be a habit


def test_a_look_that_runs_out_in_backward_ends_after_it(tracer, x, monkeypatch):
    def spends(gradient):
        for _ in range(10_000):
            abs(1)

    monkeypatch.setattr(session, "MAX_HOOK_SECONDS", 0.005)
    result = torch.ones(4, requires_grad=True).sin()
    result.register_hook(spends)
    loss = result.sum()
    tracer.begin("train", x)
    loss.backward()
    assert not is_traced()
    assert tracer.end().unseen == session.TOO_LONG


def test_reading_the_ops_has_a_budget_too(tracer, x, monkeypatch):
    monkeypatch.setattr(session, "MAX_READ_SECONDS", 0)
    tracer.begin("train", x)
    x.sin()
    trace = tracer.end()
    assert (trace.on_gpu_pct, trace.unseen) == (None, session.TOO_LONG)


def test_so_has_the_search_of_the_model(monkeypatch):
    monkeypatch.setattr(holders, "MAX_SEARCH_SECONDS", 0)
    assert "Not seen: some of the CPU data that the model keeps" in fit(Net()).verdict.summary


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    table: list


@pytest.mark.parametrize("samples", [16, 1000])
def test_a_table_that_the_batch_refers_to_is_not_walked(monkeypatch, samples):
    table = [[[row] for _ in range(300)] for row in range(300)]
    batch = [Sample(torch.ones(4), table) for _ in range(samples)]
    visited, is_data = [], objects.is_data
    monkeypatch.setattr(objects, "is_data", lambda value: visited.append(1) or is_data(value))
    assert list(map(id, objects.batch_parts(batch))) == [id(sample.x) for sample in batch]
    assert len(visited) < 10_000


def test_looking_into_a_batch_runs_none_of_its_code():
    class Rows(list):
        def __iter__(self):
            raise AssertionError

    class Proxy:
        def __getattribute__(self, name):
            raise AssertionError

    tensor = torch.ones(2)
    assert list(map(id, objects.batch_parts(Rows([Proxy(), {"x": tensor}])))) == [id(tensor)]
