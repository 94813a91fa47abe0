"""Sends lines through `logging`, so that they show once and leave progress bars whole."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator

LOGGER = logging.getLogger("utilcallbacks")

# A fork waits for a line that another thread is writing, or the child would inherit the locks of
# tqdm and of stderr held for good.
_writing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_writing.acquire, after_in_parent=_writing.release, after_in_child=_writing.release
    )


class _FallbackHandler(logging.Handler):
    """Writes to stderr while the user has set up no handler of their own."""

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = LOGGER
        while logger:
            for handler in logger.handlers:
                if handler is not self and not isinstance(handler, logging.NullHandler):
                    return
            logger = logger.parent if logger.propagate else None
        # Looked up each time: Rich and notebooks put their own in its place.
        if sys.stderr is not None:
            sys.stderr.write(record.getMessage() + "\n")
            sys.stderr.flush()


LOGGER.addHandler(_FallbackHandler())
if LOGGER.level == logging.NOTSET:
    LOGGER.setLevel(logging.INFO)


class Console:
    """Writes lines to the `utilcallbacks` logger.

    Attributes:
        make_room: gives a context around each line, which may end a progress bar's open one.
    """

    def __init__(self) -> None:
        self.make_room: Callable[[], contextlib.AbstractContextManager[None]] = (
            contextlib.nullcontext
        )

    def log(self, text: str, level: int = logging.INFO) -> None:
        if LOGGER.isEnabledFor(level):
            with self.make_room(), _writing, _bars_cleared():
                LOGGER.log(level, "utilcallbacks: %s", text)


@contextlib.contextmanager
def _bars_cleared() -> Iterator[None]:
    """Takes tqdm's bars off the screen meanwhile."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    if tqdm is None or not getattr(tqdm, "_instances", None):
        yield
        return
    with tqdm.external_write_mode(file=sys.stderr):
        sys.stdout.flush()  # or the clearing comes after the line
        yield
