"""Keeps a progress bar from drawing over the log's lines."""

import contextlib
import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Any


def stderr() -> Any:
    """The stream as it is now. In a notebook, not Rich's proxy, which would wrap the lines anew."""
    real = getattr(sys.stderr, "rich_proxied_file", None)
    return real if type(real).__module__.startswith("ipykernel") else sys.stderr


@contextlib.contextmanager
def clear_of_tqdm() -> Iterator[None]:
    """Takes tqdm's bars off the screen meanwhile."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    if tqdm is None or not getattr(tqdm, "_instances", None):
        yield
        return
    with tqdm.external_write_mode(file=sys.stderr):
        sys.stdout.flush()  # or the clearing comes after the line
        yield


@contextlib.contextmanager
def clear_of_rich(handlers: Iterable[logging.Handler]) -> Iterator[None]:
    """Has those handlers that write to the terminal do so through a Rich bar meanwhile.

    While it shows a bar, Rich puts proxies in place of `sys.stdout` and `sys.stderr`. A handler
    that was made earlier has the real stream, and the bar's next refresh would erase its lines.
    """
    proxies = {
        id(real): proxy
        for proxy in (sys.stdout, sys.stderr)
        if (real := getattr(proxy, "rich_proxied_file", None)) and real.isatty()
    }
    with contextlib.ExitStack() as undo:
        for handler in handlers:
            stream = vars(handler).get("stream")
            if isinstance(handler, logging.StreamHandler) and id(stream) in proxies:
                undo.callback(handler.setStream, stream)
                handler.setStream(proxies[id(stream)])
        yield
