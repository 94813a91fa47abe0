"""Parses the command line, and turns every expected failure into one line and an exit code."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Sequence

from .._version import __version__
from ..records.errors import RecordError
from . import compare, doctor, report, run
from .terminal import EXIT_ERROR, CommandError

# What a shell reports for a process that SIGINT or SIGPIPE ended.
_EXIT_INTERRUPTED = 130
_EXIT_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    _escape_unencodable_output()
    try:
        code = _dispatch(argv)
        if sys.stdout is not None:
            sys.stdout.flush()
    except BrokenPipeError:
        _discard_stdout()
        return _EXIT_PIPE_CLOSED
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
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
        return EXIT_ERROR if stop.code else 0
    return int(arguments.handler(arguments) or 0)


def _fail(message: str, code: int = EXIT_ERROR) -> int:
    """Print an error as one line, and return `code`."""
    with contextlib.suppress(OSError):
        print(f"utilcallbacks: error: {' '.join(message.splitlines())}", file=sys.stderr)
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        _discard_stdout()
    return code


def _escape_unencodable_output() -> None:
    """Make output escape what the terminal's encoding lacks, which a path or a line may hold."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _discard_stdout() -> None:
    """Point stdout at the null device, or Python's last flush at exit would print an error."""
    with contextlib.suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
