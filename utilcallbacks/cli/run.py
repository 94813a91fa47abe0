"""`utilcallbacks run`: monitor a command that knows nothing of us."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

from ..monitor import launcher
from ..monitor.options import Options, parse
from .child import PosixChild, WindowsChild
from .outside import OutsideWatch
from .terminal import CommandError

_STARTUP = str(Path(__file__).with_name("startup"))
_UNATTACHED = "unattached"  # a note from startup/sitecustomize.py


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        usage="%(prog)s [--output-dir DIR] -- COMMAND...",
        help="monitor a training script, or any program, with no change to it",
        description="Give each Lightning or Keras fit in COMMAND a GPUMonitor. For any other "
        "program, report the busy time, idle gaps and memory of the GPUs that it uses. Input, "
        "output, signals and the exit code pass through.",
    )
    parser.add_argument("--output-dir", metavar="DIR", help="write a record there, for `report`")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py"
    )
    parser.set_defaults(handler=_run)


def _run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise CommandError("run needs a command, as in: utilcallbacks run -- python train.py")
    # Under another `run`, this one reports, as a monitor would.
    options = launcher.check_in(_options(arguments.output_dir))
    with WindowsChild() if sys.platform == "win32" else PosixChild() as child:
        return child.leave(_watched(child, command, options))


def _watched(child: PosixChild | WindowsChild, command: list[str], options: Options) -> int:
    with tempfile.TemporaryDirectory(prefix="utilcallbacks-", ignore_cleanup_errors=True) as folder:
        mailbox = Path(folder)
        watch = OutsideWatch(options, lambda: os.path.exists(mailbox / launcher.MONITORED))
        watch.start()
        try:
            code = child.run(command, _environment(mailbox, options))
        except CommandError:
            watch.abandon()
            raise
        note = mailbox / _UNATTACHED
        watch.finish(code, note.read_text(errors="replace") if note.exists() else None)
    return code


def _options(output_dir: str | None) -> Options:
    """A folder that cannot be written is an error now, not a lost record later."""
    try:
        options = parse({"output_dir": output_dir})
    except ValueError as error:
        raise CommandError(str(error).replace("output_dir", "--output-dir", 1)) from None
    if options.output_dir:
        options.output_dir.mkdir(parents=True, exist_ok=True)
        if not os.access(options.output_dir, os.W_OK | os.X_OK):
            raise CommandError(f"{options.output_dir}: Permission denied")
    return options


def _environment(mailbox: Path, options: Options) -> dict[str, str]:
    given = os.environ.get("PYTHONPATH")
    others = [entry for entry in given.split(os.pathsep) if entry != _STARTUP] if given else []
    return _as_given() | {
        "PYTHONPATH": os.pathsep.join([_STARTUP, *others]),
        launcher.MAILBOX: str(mailbox),
        launcher.OUTPUT_DIR: str(options.output_dir or ""),
    }


def _as_given() -> dict[str, str]:
    """Our environment. In the C locale Python has set LC_CTYPE in it, for its own sake."""
    environment = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    if (given := psutil.Process().environ().get("LC_CTYPE")) is not None:
        environment["LC_CTYPE"] = given
    return environment
