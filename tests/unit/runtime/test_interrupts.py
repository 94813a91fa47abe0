"""What a signal handler raises within the monitor's code is the user's."""

import signal
import sys
from functools import partial

import pytest

from tests.interrupts import SIGNAL, send
from utilcallbacks.cli import attach
from utilcallbacks.engines import libraries
from utilcallbacks.hardware.host import usable_cores
from utilcallbacks.monitor import launcher
from utilcallbacks.monitor.options import parse
from utilcallbacks.runtime.guard import Guard
from utilcallbacks.runtime.interrupts import from_signal_handler


@pytest.fixture(autouse=True)
def handler_is_restored():
    before = signal.getsignal(SIGNAL)
    yield
    signal.signal(SIGNAL, before)


def give_up():
    raise TimeoutError


def plain(number, frame):
    give_up()


def deletes_its_arguments(*arguments):
    del arguments
    raise TimeoutError


def uninstalls_itself(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise TimeoutError


class Deadline:
    def __call__(self, number, frame):
        del number, frame
        raise TimeoutError

    def once(self, *arguments):
        signal.signal(SIGNAL, signal.SIG_IGN)
        raise TimeoutError


HANDLERS = {
    "function": plain,
    "lambda": lambda *_: give_up(),
    "deletes its arguments": deletes_its_arguments,
    "uninstalls itself": uninstalls_itself,
    "partial": partial(deletes_its_arguments, "late"),
    "object": Deadline(),
    "method": Deadline().__call__,
    "method that uninstalls itself": Deadline().once,
}


@pytest.mark.parametrize("how", ["run", "always"])
@pytest.mark.parametrize("handler", HANDLERS.values(), ids=HANDLERS)
def test_a_handlers_error_passes_the_guard_and_the_part_stays_on(handler, how):
    guard = Guard()
    signal.signal(SIGNAL, handler)
    with pytest.raises(TimeoutError):
        getattr(guard, how)("timing", signal.raise_signal, SIGNAL)
    assert not guard.off


@pytest.mark.parametrize(
    ("interrupted", "call"),
    [
        ("pathlib.Path.read_text", usable_cores),
        ("pathlib.Path.write_text", lambda: launcher.check_in(parse({}))),
        ("ctypes.CDLL", lambda: libraries.missing(["libabsent.so"])),
        ("importlib.import_module", lambda: attach._new_monitor("keras")),
    ],
)
def test_a_handlers_error_passes_other_places_that_catch(monkeypatch, tmp_path, interrupted, call):
    signal.signal(SIGNAL, plain)
    monkeypatch.setenv(launcher.MAILBOX, str(tmp_path))
    with pytest.raises(TimeoutError), monkeypatch.context() as patch:
        patch.setattr(interrupted, send)
        call()


def test_the_same_error_from_our_own_code_is_contained():
    guard = Guard()
    signal.signal(SIGNAL, plain)
    guard.run("timing", give_up)
    assert guard.off == {"timing"}


def test_a_failure_while_a_handlers_error_is_handled_is_contained():
    guard = Guard()
    signal.signal(SIGNAL, plain)
    try:
        signal.raise_signal(SIGNAL)
    except TimeoutError:
        guard.run("timing", give_up)
    assert guard.off == {"timing"}


def test_a_function_that_is_given_its_callers_frame_is_no_handler():
    with pytest.raises(TimeoutError) as raised:
        plain(10**9, sys._getframe())
    assert not from_signal_handler(raised.value)


def test_ctrl_c_counts_though_its_handler_leaves_no_frame():
    signal.signal(SIGNAL, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as raised:
        signal.raise_signal(SIGNAL)
    assert from_signal_handler(raised.value)
