"""Graph captures that stay open while other code runs, and the thread's capture mode."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

GLOBAL, THREAD_LOCAL, RELAXED = range(3)


def driver():
    return ctypes.CDLL("libcuda.so.1")


def exchange_mode(mode):
    """Set this thread's capture mode, and return the one that it had."""
    value = ctypes.c_int(mode)
    assert driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(value)) == 0
    return value.value


def current_mode():
    mode = exchange_mode(GLOBAL)
    exchange_mode(mode)
    return mode


def blocking_stream():
    """One that takes turns with the default stream, as CuPy's do. torch's own do not."""
    handle = ctypes.c_void_p()
    torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
    return torch.cuda.ExternalStream(handle.value)


@contextmanager
def capture(stream=None, mode="global", on_other_thread=False):
    """The capture is open within the block. It raises at the end if something has broken it.

    The block's own current stream stays what it was.
    """
    stream, graph = stream or torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def begin():
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode=mode)
            torch.cuda._sleep(1)

    def end():
        with torch.cuda.stream(stream):
            graph.capture_end()

    with ThreadPoolExecutor(1) as pool:
        run = (lambda call: pool.submit(call).result()) if on_other_thread else lambda call: call()
        run(begin)
        try:
            yield
        finally:
            run(end)
