"""An interrupt that arrives where Python discards exceptions still reaches the user."""

import gc
import re
import threading
import weakref

import pytest

from tests.integration.kit import ROOT
from tests.interrupts import HANDLERS, Arrives, collect_as_it_arrives, handled_by, send
from utilcallbacks.collectors.garbage import CollectionTimer
from utilcallbacks.collectors.gpu_waits import GpuWaitTimer
from utilcallbacks.collectors.phases import PhaseTimer
from utilcallbacks.engines.base import DeviceStream
from utilcallbacks.integrations.lightning import spawn as lightning_spawn
from utilcallbacks.runtime.finalizers import when_dropped
from utilcallbacks.runtime.garbage import FullCollections
from utilcallbacks.runtime.guard import Guard, Part
from utilcallbacks.runtime.sites import Sources
from utilcallbacks.runtime.weak import WeakKeys

each_handler = pytest.mark.parametrize(("handler", "error"), HANDLERS)


class Thing:
    pass


def go_on():
    """The user's next code."""


@pytest.fixture
def gpu_waits():
    return GpuWaitTimer()


@pytest.fixture
def timer(gpu_waits):
    """A phase timer that hears of full collections, through a guard as in a run."""
    timer = PhaseTimer(gpu_waits)
    listener = Guard().protect(Part.STEP_TIMING, CollectionTimer(timer, gpu_waits, Sources()))
    hook = FullCollections(listener.on_start, listener.on_stop)
    hook.attach()
    yield timer
    hook.close()


def collections(timer):
    return [(p.site.text, p.waits) for p in timer.take() if p.kind == "garbage-collection"]


@each_handler
def test_during_a_collection_and_the_next_ones_are_still_timed(timer, handler, error):
    for _ in range(3):
        with handled_by(handler), pytest.raises(error):
            collect_as_it_arrives()
    timer.take()
    gc.collect()
    assert collections(timer) == [("gc.collect()", 1)]


@each_handler
@pytest.mark.parametrize("at", [1, 2], ids=["its start", "its end"])
@pytest.mark.usefixtures("timer")
def test_within_our_own_work_on_a_collection(gpu_waits, handler, error, at):
    class Signalling(DeviceStream):
        events = 0

        def record_event(self):
            self.events += 1
            if self.events == at:
                send()
            return self.events

    gc.collect()
    gpu_waits.use_stream(Signalling())
    with handled_by(handler), pytest.raises(error):
        gc.collect()


def test_young_collections_and_those_of_other_threads_are_not_counted(timer):
    gc.collect(1)
    thread = threading.Thread(target=gc.collect)
    thread.start()
    thread.join()
    assert collections(timer) == []


@each_handler
def test_within_a_finalizer(handler, error):
    thing = Thing()
    _finalizer = when_dropped(thing, send)
    with handled_by(handler), pytest.raises(error):
        del thing
        go_on()


@each_handler
def test_just_before_the_report_file_of_a_spawned_fit_is_freed(handler, error):
    freed_from_the_end = [lightning_spawn.ReportFile(), Arrives()]
    with handled_by(handler), pytest.raises(error):
        del freed_from_the_end
        go_on()


def test_a_report_file_is_deleted_when_it_is_freed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    report_file = lightning_spawn.ReportFile()
    report_file.write("a report")
    assert list(tmp_path.iterdir())
    del report_file
    assert not list(tmp_path.iterdir())


@each_handler
def test_just_before_a_cached_key_is_freed(handler, error):
    cache = WeakKeys()
    freed_from_the_end = [Thing(), Arrives()]
    value = weakref.ref(cache.setdefault(freed_from_the_end[0], Thing()))
    assert cache.get(freed_from_the_end[0], None) is value() is not None
    with handled_by(handler), pytest.raises(error):
        del freed_from_the_end
        go_on()
    assert value() is None


def test_the_package_has_no_finalizer_of_another_kind():
    """Each of these runs Python code where exceptions are discarded."""
    unsafe = r"def __del__|weakref\.(finalize|Weak)|from weakref|gc\.callbacks\.append|FUNCTYPE"
    files = (ROOT / "utilcallbacks").rglob("*.py")
    found = {file.name for file in files if re.search(unsafe, file.read_text())}
    assert found <= {"early.py"}  # the op tracer's, which holds a model only until its fit starts
