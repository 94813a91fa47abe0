"""The benchmark's parts with their sizes, and how one is run."""

import importlib
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from .pairs import Row


class Part(NamedTuple):
    """A function that yields rows, as "module:name", and its arguments."""

    function: str
    arguments: dict[str, Any]

    def bind(self, options: dict[str, Any]) -> Callable[[], Iterator[Row]]:
        """Import the function, and give it its arguments and those of `options` that it takes."""
        module, _, name = self.function.partition(":")
        function = getattr(importlib.import_module(f".{module}", __package__), name)
        parameters = inspect.signature(function).parameters
        taken = {key: value for key, value in options.items() if key in parameters}
        return partial(function, **self.arguments | taken)


def _part(function: str, **arguments: Any) -> Part:
    return Part(function, arguments)


# `seconds` is how long a pair of fits trains. A round of a step has two pairs, and any other one.
DEFAULT = {
    "counts": _part("counts:rows"),
    "busy": _part("long_fit:busy", seconds=60, rounds=3),
    # From 40 s in, that leaves two epochs.
    "idle": _part("long_fit:idle", seconds=64, rounds=3),
    "idle-others": _part("long_fit:idle_under_others", seconds=3, rounds=3),
    "lightning": _part("lightning_step:nearly_empty", seconds=1.5, rounds=5),
    "keras": _part("keras_step:rows", backend="tensorflow", seconds=4, rounds=5),
    "transformers": _part("transformers_step:rows", seconds=4, rounds=5),
    "two-ranks": _part("lightning_step:two_ranks", seconds=4, rounds=5),
    "footprint": _part("footprint:rows", rounds=3),
}
ON_REQUEST = {
    "keras-torch": _part("keras_step:rows", backend="torch", seconds=8, rounds=5),
    "keras-jax": _part("keras_step:rows", backend="jax", seconds=4, rounds=5),
    "noise": _part("keras_step:rows", backend="tensorflow", attach=False, seconds=4, rounds=5),
    "trace": _part("traced_step:rows", rounds=7),
    "estimate": _part("estimate:rows", rounds=15),
    "growth": _part("large_runs:memory_growth"),
    "tensors": _part("large_runs:many_tensors", rounds=5),
}
PARTS = DEFAULT | ON_REQUEST


def print_rows(part: Part, options: dict[str, Any]) -> None:
    """Run a part. It uses this process up."""
    table = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a framework prints is no row
    rows = part.bind(options)
    _silence_logs()  # after the import, in which Lightning sets its level
    for measurement, result in rows():
        print(f"| {measurement} | {result} |", file=table, flush=True)


def _silence_logs() -> None:
    """Drop warnings and log lines. The monitor still formats its lines, as that is a cost."""
    warnings.simplefilter("ignore")
    logger = logging.getLogger("utilcallbacks")
    logger.addHandler(logging.FileHandler(os.devnull))
    logger.propagate = False
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
