"""Read a running frame's variables without keeping them alive."""

import inspect
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_DOTTED_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*")


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def local(frame: FrameType, name: str) -> Any:
    """The value of a local variable, or None."""
    variables = frame.f_locals
    value = variables.get(name)
    code = frame.f_code
    # Before Python 3.13 this is a snapshot that the frame keeps, and with it tensors that the
    # step would free. Three references mean that nobody else holds it from `locals()`.
    snapshot = type(variables) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if snapshot and sys.getrefcount(variables) <= 3:
        for variable in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(variable, None)
    return value


def named_on_line(frame: FrameType, text: str) -> Iterator[tuple[str, Any, bool]]:
    """Each variable in a line's text, its value, and whether it outlives the call.

    Attributes are read from `__dict__`, so none of the user's code runs.
    """
    code = frame.f_code
    for dotted in _DOTTED_NAME.findall(text):
        name, *attributes = dotted.split(".")
        own = name in code.co_varnames or name in code.co_cellvars
        value = local(frame, name) if own or name in code.co_freevars else frame.f_globals.get(name)
        lasting = not own and code.co_name != "<module>"
        yield name, value, lasting
        for attribute in attributes:
            value = attributes_of(value).get(attribute)
            lasting = lasting or name == "self"
            name += f".{attribute}"
            yield name, value, lasting


def attributes_of(value: object) -> dict[str, Any]:
    """An instance's own attributes; empty if it has none."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}
