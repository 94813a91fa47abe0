"""The options that every monitor takes, and their checks."""

import difflib
import functools
import inspect
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, ParamSpec

from ..records.masking import mask_text
from ..rules import codes
from ..runtime.folders import absolute

_Arguments = ParamSpec("_Arguments")

MetricSet = Literal["core", "all", "none"]


@dataclass(frozen=True)
class Options:
    """A monitor's options, checked. The public classes' docstrings describe them."""

    output_dir: Path | None = None
    ignore: tuple[str, ...] = ()
    fail_on: tuple[str, ...] = ()
    metrics: MetricSet = "core"
    trace_ops: bool = True
    sample_interval: float = 0.2
    report_interval: float = 300
    stall_timeout: float | None = None
    verbose: bool = True
    name: str | None = None


def parse(given: Mapping[str, object]) -> Options:
    """Checks each value, and raises for a wrong one with the valid choices."""
    checked: dict[str, Any] = {name: _CHECKS[name](name, value) for name, value in given.items()}
    return Options(**checked)


def suggests_options(init: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Decorates a constructor, so that the error for a misspelt keyword names the right one."""
    parameters = inspect.signature(init).parameters

    @functools.wraps(init)
    def checked_init(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        for name in kwargs:
            if name not in parameters:
                raise TypeError(f"GPUMonitor has no option {name!r}.{_choices(name, [*_CHECKS])}")
        init(*args, **kwargs)

    return checked_init


def _choices(wrong: object, valid: Sequence[str]) -> str:
    close = difflib.get_close_matches(str(wrong), valid, n=1)
    return (f" Did you mean {close[0]!r}?" if close else "") + f" Valid: {', '.join(valid)}."


def _folder(name: str, value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path or None, not {value!r}.")
    if "://" in os.fspath(value):
        raise ValueError(f"{name} must be a local folder, not {mask_text(os.fspath(value))!r}.")
    path = absolute(os.path.expanduser(value))
    if os.path.isfile(path):
        raise ValueError(f"{name} must be a folder, but {os.fspath(value)!r} is a file.")
    return path


def _codes(name: str, value: Any) -> tuple[str, ...]:
    valid = (*codes(), "warning") if name == "fail_on" else codes()
    if value is None:
        return ()
    if not isinstance(value, Iterable):
        raise TypeError(
            f"{name} must be a code or a list of codes, not {value!r}.{_choices('', valid)}"
        )
    given = (value,) if isinstance(value, str) else tuple(value)
    for code in given:
        if code not in valid:
            raise ValueError(f"{name} has the unknown code {code!r}.{_choices(code, valid)}")
    return given


def _metric_set(name: str, value: Any) -> Any:
    valid = ("core", "all", "none")
    if value not in valid:
        raise ValueError(f"{name} cannot be {value!r}.{_choices(value, valid)}")
    return value


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):  # 0 and 1 pass, as Keras users write them
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _seconds(name: str, value: Any) -> float | None:
    if value is None and name == "stall_timeout":
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    seconds = float(value)
    if not seconds > 0 or (seconds == math.inf and name == "sample_interval"):
        raise ValueError(f"{name} must be a number of seconds above 0, not {value!r}.")
    return seconds


def _label(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} must be a string or None, not {value!r}.")
    return value or None


_CHECKS = {
    "output_dir": _folder,
    "ignore": _codes,
    "fail_on": _codes,
    "metrics": _metric_set,
    "trace_ops": _flag,
    "sample_interval": _seconds,
    "report_interval": _seconds,
    "stall_timeout": _seconds,
    "verbose": _flag,
    "name": _label,
}
