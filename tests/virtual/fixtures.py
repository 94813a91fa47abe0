"""The fixtures that put a test in virtual time."""

import ctypes
import sys
import threading
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

import pytest

from tests.virtual.clock import VirtualClock
from tools.simgpu import nvml

_C_FUNCTION_OF_SECONDS = ctypes.CFUNCTYPE(None, ctypes.c_double)


@pytest.fixture
def virtual_clock():
    """Python's side alone: the monitor, `time.sleep` and `time.time`."""
    clock = VirtualClock()
    with pytest.MonkeyPatch.context() as monkeypatch:
        clock.install(monkeypatch)
        yield clock
        clock.close()


@pytest.fixture
def virtual_time(virtual_clock):
    """A real framework in virtual time, with its simulated GPU and NVML on the same clock.

    The framework's own work then takes no time. Only `time.sleep` and waits for the GPU do.
    """
    now = ctypes.pointer(virtual_clock.cell)
    sleep = _C_FUNCTION_OF_SECONDS(virtual_clock.sleep)
    with ExitStack() as undo:
        undo.callback(nvml.use_clock)
        if torch_device := _installed("torch_device"):
            torch_device.use_clock(now, *undo.enter_context(_served_waits(virtual_clock)))
            undo.callback(torch_device.use_clock)
        if tf_device := _installed("tf_device"):
            tf_device.use_clock(now, sleep)
            undo.callback(tf_device.use_clock)
        nvml.use_clock(now, virtual_clock.epoch, sleep)
        virtual_clock.every(nvml.PERIOD_S, nvml.publish)
        yield virtual_clock
        virtual_clock.close()


def _installed(name):
    device = sys.modules.get(f"tools.simgpu.{name}")
    return device if device and device.is_installed() else None


@contextmanager
def _served_waits(clock):
    """The two C functions with which the torch device waits for a time.

    Both are builtins, and another thread moves the clock. The op tracer would notice Python code
    that ran within an op, and would no longer know which operator on the line had waited.
    """
    requests = SimpleQueue()
    replies = SimpleQueue()

    def serve():
        for until in iter(requests.get, None):
            try:
                clock.wait_until(until)
            finally:
                replies.put(None)

    server = threading.Thread(target=serve, name="virtual-clock", daemon=True)
    server.start()
    request = _C_FUNCTION_OF_SECONDS(requests.put)
    wait = ctypes.CFUNCTYPE(None)(replies.get)
    yield request, wait  # these names keep them alive
    requests.put(None)
    server.join()
