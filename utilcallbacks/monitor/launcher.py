"""What `utilcallbacks run` and the monitors under it tell each other, through the environment."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

from ..runtime.interrupts import suppress
from .options import Options

MAILBOX = "UTILCALLBACKS_RUN"  # a folder that the command watches
MONITORED = "monitored"  # a file in it: a monitor reports, so the command need not
FAILING = "failing"  # another: `fail_on` names a finding that came too late to be raised
PLACEMENT = "placement"  # another: where the weights of a script with no run were
_OUTPUT_DIR = "UTILCALLBACKS_RUN_OUTPUT_DIR"
_IGNORE = "UTILCALLBACKS_RUN_IGNORE"
_FAIL_ON = "UTILCALLBACKS_RUN_FAIL_ON"
_METRICS = "UTILCALLBACKS_RUN_METRICS"

before_each_run: list[Callable[[], None]] = []  # `check_in` calls these


def variables(mailbox: Path, options: Options) -> dict[str, str]:
    """The environment variables that pass the command's options on."""
    return {
        MAILBOX: str(mailbox),
        _OUTPUT_DIR: str(options.output_dir or ""),
        _IGNORE: " ".join(options.ignore),
        _FAIL_ON: " ".join(options.fail_on),
        _METRICS: options.metrics,
    }


def requested_metrics() -> str:
    """The `metrics` option of a monitor that the command has added to a script."""
    return os.environ.get(_METRICS) or "none"


def leave_note(name: str, text: str = "") -> None:
    """Writes a file for the command, if there is one."""
    if mailbox := os.environ.get(MAILBOX):
        with suppress(OSError):  # a rank on another host has no such folder
            Path(mailbox, name).write_text(text, errors="replace")


def check_in(options: Options) -> Options:
    """Tells the command, if there is one, that a run has a monitor.

    Returns `options`, with the command's codes added, and its `--output-dir` if they have none.
    """
    for callback in before_each_run:
        callback()
    folder = os.environ.get(_OUTPUT_DIR)
    if not os.environ.get(MAILBOX):
        return options
    leave_note(MONITORED)
    return dataclasses.replace(
        options,
        output_dir=options.output_dir or (Path(folder) if folder else None),
        ignore=(*options.ignore, *os.environ.get(_IGNORE, "").split()),
        fail_on=(*options.fail_on, *os.environ.get(_FAIL_ON, "").split()),
    )
