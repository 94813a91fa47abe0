"""What `utilcallbacks run` and the monitors under it tell each other, through the environment."""

import dataclasses
import os
from pathlib import Path

from ..runtime.interrupts import suppress
from .options import Options

MAILBOX = "UTILCALLBACKS_RUN"  # a folder that the command watches
OUTPUT_DIR = "UTILCALLBACKS_RUN_OUTPUT_DIR"
MONITORED = "monitored"  # a file in it: a monitor reports, so the command need not


def check_in(options: Options) -> Options:
    """Tells the command, if there is one, that a fit has a monitor.

    Returns `options`, with the command's `--output-dir` if they have none.
    """
    mailbox = os.environ.get(MAILBOX)
    folder = os.environ.get(OUTPUT_DIR)
    if not mailbox:
        return options
    with suppress(OSError):  # a rank on another host has no such folder
        Path(mailbox, MONITORED).touch()
    if folder and options.output_dir is None:
        return dataclasses.replace(options, output_dir=Path(folder))
    return options
