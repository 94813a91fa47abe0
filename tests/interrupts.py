"""Sends signals to exact places, where a timer could only hope to hit them."""

import _thread
import gc
import inspect
import signal
import sys
from contextlib import contextmanager
from functools import partial

SIGNAL = signal.SIGUSR1


def time_out(number, frame):
    raise TimeoutError("the user's deadline")


# A handler, and what it raises.
HANDLERS = [(signal.default_int_handler, KeyboardInterrupt), (time_out, TimeoutError)]


@contextmanager
def handled_by(handler):
    """Within the block, `handler` gets the signal.

    JAX's and Hypothesis's callbacks for collections are set aside meanwhile. What a handler raises
    within those is lost, with or without a monitor.
    """
    foreign = [
        callback
        for callback in gc.callbacks
        if str(getattr(callback, "__module__", "")).startswith(("jax", "hypothesis"))
    ]
    for callback in foreign:
        gc.callbacks.remove(callback)
    before = signal.signal(SIGNAL, handler)
    try:
        yield
    finally:
        gc.callbacks[:0] = foreign
        signal.signal(SIGNAL, before)


def send(*_, **__):
    """The handler runs before this returns."""
    signal.raise_signal(SIGNAL)


class Arrives:
    """The signal arrives as this is freed. No Python code runs, so its handler has yet to."""

    __del__ = staticmethod(partial(_thread.interrupt_main, SIGNAL))


def collect_as_it_arrives():
    """Make a full collection, during which the signal arrives."""
    # First what else is due, as its finalizers would get the signal.
    gc.collect()
    garbage = [Arrives()]
    garbage.append(garbage)
    del garbage
    gc.collect()


class Sweep:
    """Raises KeyboardInterrupt within a function, each time at a place not yet tried.

    The places are those where Python runs signal handlers, in the given modules: as a function
    is entered, and as a builtin returns.
    """

    def __init__(self, function, modules):
        self.tried = set()
        self._code, self._modules = function.__code__, tuple(modules)
        self._outermost = None

    def interrupts(self, run):
        """Call `run`. Returns whether a new place was left, in which case it was interrupted."""
        tried, self._outermost = len(self.tried), None
        gc.disable()
        sys.setprofile(self._hear)
        try:
            run()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
            gc.enable()
        assert len(self.tried) == tried, "the interrupt was lost"
        return False

    def _hear(self, frame, event, argument):
        if self._outermost is None:
            if event == "call" and frame.f_code is self._code:
                self._outermost = frame
        elif event == "return" and frame is self._outermost:
            self._outermost = None
        elif event in ("call", "c_return") and self._is_swept(frame):
            place = (frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti)
            if place not in self.tried:
                self.tried.add(place)
                raise KeyboardInterrupt

    def _is_swept(self, frame):
        """Closing a generator counts as a call too, but runs no handler."""
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        return not is_generator and frame.f_globals.get("__name__", "").startswith(self._modules)
