"""Keeps Kineto, the library beneath torch's profiler, from leaving any trace on the process."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch

_LOG_LEVEL = "KINETO_LOG_LEVEL"
_SILENT = "6"
_ERRORS_ONLY = 2
_CONFIG_LOADER = "_ZN9libkineto12ConfigLoader"


def serves_a_daemon() -> bool:
    """Whether dynolog may start a profile of this process at any moment."""
    return "KINETO_USE_DAEMON" in os.environ


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Keep Kineto from announcing each start and stop on stderr.

    It reads this setting at its first start.
    """
    if _LOG_LEVEL in os.environ:
        yield
        return
    os.environ[_LOG_LEVEL] = _SILENT
    try:
        yield
    finally:
        del os.environ[_LOG_LEVEL]


@contextlib.contextmanager
def without_cpp_warnings() -> Iterator[None]:
    """Turn off the warnings of torch's C++ logger.

    Under the profiler, torch logs one when memory from before its start is freed.
    """
    if not hasattr(_library(), "FLAGS_caffe2_log_level"):
        yield
        return
    level = ctypes.c_int.in_dll(_library(), "FLAGS_caffe2_log_level")
    before = level.value
    level.value = max(before, _ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = before


def stop_polling_thread() -> None:
    """End the thread with which Kineto polls for a daemon's orders. No profile needs it.

    A child forked while it exists hangs at its exit, where Kineto waits for it.
    """
    instance = getattr(_library(), f"{_CONFIG_LOADER}8instanceEv", None)
    stop = getattr(_library(), f"{_CONFIG_LOADER}10stopThreadEv", None)
    if instance is not None and stop is not None:
        instance.restype = ctypes.c_void_p
        stop(ctypes.c_void_p(instance()))


@functools.cache
def _library() -> Any:
    """Load torch's extension module, through which the loader finds the libraries it links."""
    return ctypes.CDLL(torch._C.__file__)
