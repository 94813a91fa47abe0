"""Parses the command line, and turns every expected failure into one line and an exit code."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Sequence

from .._version import __version__
from ..reports.loading import RecordError
from . import compare, doctor, report, run
from .terminal import CommandError

_ERROR = 2
# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit code."""
    _print_any_character()
    try:
        code = _dispatch(argv)
        if sys.stdout is not None:
            sys.stdout.flush()
    except BrokenPipeError:
        _drop_output()
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except CommandError as error:
        return _fail(str(error), error.exit_code)
    except RecordError as error:
        return _fail(str(error))
    except OSError as error:
        cause = error.strerror or str(error)
        return _fail(f"{error.filename}: {cause}" if error.filename else cause)
    return code


def _dispatch(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(
        prog="utilcallbacks",
        description="Is training on the GPU, and why is it slow?",
        epilog="See `utilcallbacks COMMAND --help` for a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"utilcallbacks {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (doctor, run, report, compare):
        command.add_parser(subparsers)
    try:
        arguments = parser.parse_args(argv)
    except SystemExit as stop:  # argparse has printed the help, the version or what is wrong
        return _ERROR if stop.code else 0
    return int(arguments.handler(arguments) or 0)


def _fail(message: str, code: int = _ERROR) -> int:
    with contextlib.suppress(OSError):
        print(f"utilcallbacks: error: {' '.join(message.splitlines())}", file=sys.stderr)
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        _drop_output()
    return code


def _print_any_character() -> None:
    """A path or a source line may hold what the terminal's encoding lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _drop_output() -> None:
    """Python flushes stdout once more at exit, and would print that failure."""
    with contextlib.suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
