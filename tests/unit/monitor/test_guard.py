"""A part that raises is turned off once, and takes nothing else with it."""

import pytest

from utilcallbacks.runtime.guard import Guard, Part


class Collector:
    def __init__(self):
        self.calls = []

    def read(self, value=1):
        self.calls.append("read")
        return 1 / value

    def flush(self):
        self.calls.append("flush")

    def close(self):
        self.flush()


@pytest.fixture
def failures():
    return []


@pytest.fixture
def guard(failures):
    guard = Guard()
    guard.on_failure = failures.append
    return guard


def test_a_protected_collector_stops_at_its_first_failure(guard, failures):
    collector = guard.protect(Part.MEMORY_READINGS, Collector())
    assert [collector.read(value=2), collector.read(0), collector.read(2)] == [0.5, None, None]
    collector.flush()
    assert collector.calls == ["read", "read"]
    assert [(failure.part, failure.error) for failure in failures] == [
        ("memory readings", "ZeroDivisionError: division by zero")
    ]
    assert type(failures[0].part) is str


def test_it_is_still_closed_and_may_call_itself_then(guard):
    collector = guard.protect(Part.OP_TRACING, Collector())
    collector.read(0)
    collector.close()
    assert collector.calls == ["read", "flush"]


def test_nobody_writes_to_its_attributes(guard):
    with pytest.raises(AttributeError):
        guard.protect(Part.OP_TRACING, Collector()).calls = []


def test_other_parts_go_on(guard):
    guard.wrap(Part.PLACEMENT, Collector().read)(0)
    assert guard.wrap(Part.SETTINGS, Collector().read)(4) == 0.25


def test_a_copy_keeps_its_failures_to_itself(guard, failures):
    guard.fail(Part.LOG, OSError())
    own = []
    copy = guard.copy(own.append)
    assert copy.run(Part.LOG, Collector().read) is None
    copy.run(Part.RECORD, Collector().read, 0)
    assert [failure.part for failure in own] == ["the record"]
    assert guard.off == {Part.LOG} and len(failures) == 1
