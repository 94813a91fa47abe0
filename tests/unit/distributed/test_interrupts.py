"""An interrupt while a rank waits for the others. The suite checks that no thread is left."""

import pytest

from tests.interrupts import HANDLERS, handled_by, send
from utilcallbacks.distributed.job import Job
from utilcallbacks.distributed.store_client import StoreClient
from utilcallbacks.engines.base import Engine
from utilcallbacks.monitor.options import parse
from utilcallbacks.monitor.run_monitor import RunMonitor
from utilcallbacks.runtime.guard import Guard
from utilcallbacks.runtime.sites import Sources

each_handler = pytest.mark.parametrize(("handler", "error"), HANDLERS)


class AloneInTheStore(Job):
    """Rank 0 of two, whose peer never comes. It is its own store, which keeps nothing."""

    rank, world_size = 0, 2

    def connect(self):
        return self

    def under(self, name):
        return self

    def add(self, key, amount):
        return amount

    def swap(self, key, old, new):
        return new

    def peek(self, key):
        return None

    def peek_all(self, keys):
        return []

    def put(self, key, value):
        pass

    append = put

    def delete(self, key):
        pass


class OfOneRank(Engine):
    name = "torch"

    def placement(self):
        return None


def new_fit(on_finish, guard):
    return RunMonitor(
        framework="loop",
        engine=OfOneRank(),
        sources=Sources(),
        options=parse({}),
        guard=guard,
        on_finish=on_finish,
        find_job=AloneInTheStore,
    )


@each_handler
def test_as_the_fit_begins(monkeypatch, handler, error):
    monkeypatch.setattr(StoreClient, "wait", send)
    with handled_by(handler), pytest.raises(error):
        new_fit(pytest.fail, Guard())


@each_handler
def test_as_the_fit_ends(monkeypatch, handler, error):
    reports, guard = [], Guard()
    fit = new_fit(reports.append, guard)
    fit.start()
    monkeypatch.setattr(StoreClient, "wait", send)
    with handled_by(handler), pytest.raises(error):
        fit.finish()
    assert [report.outcome for report in reports] == ["finished"]
    assert not guard.off
