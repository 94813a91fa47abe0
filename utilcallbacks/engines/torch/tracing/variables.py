"""Finds the variables that a line of source code names, and their values."""

import functools
import re
from collections.abc import Iterator, Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ....runtime.attributes import own_attributes
from .frames import local_values
from .objects import is_a

_DOTTED_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*")


class Variable(NamedTuple):
    """A name on a line, followed through as many of its attributes as are plain data."""

    name: str
    value: Any
    lasting: bool  # it outlives the call
    rest: tuple[str, ...] = ()  # the attributes that follow it, such as a method or a property


def on_line(frame: FrameType, text: str) -> Iterator[Variable]:
    """Yield the variables in `text`, the line that `frame` is running."""
    locals_ = local_values(frame, (name for name, *_ in _names(text)))
    shared = frame.f_code.co_freevars
    for variable in resolve(text, locals_, frame.f_globals):
        if frame.f_code.co_name == "<module>":  # a script's globals are its working variables
            yield variable._replace(lasting=False)
        else:
            root = variable.name.partition(".")[0]
            yield variable._replace(lasting=variable.lasting or root in shared)


def resolve(
    text: str, locals_: Mapping[str, Any], globals_: Mapping[str, Any]
) -> Iterator[Variable]:
    """Yield the variables in `text`, looked up in these locals and globals.

    Attributes are read from `__dict__`, so none of the user's code runs.
    """
    for root, *attributes in _names(text):
        if root not in locals_ and root not in globals_:
            continue
        name = root
        value = locals_[root] if root in locals_ else globals_[root]
        while attributes and attributes[0] in own_attributes(value):
            inner = own_attributes(value)[attributes[0]]
            if type(inner) is FunctionType and not is_a(value, ModuleType):  # acts as a method
                break
            name = f"{name}.{attributes.pop(0)}"
            value = inner
        lasting = root not in locals_ or name.startswith("self.")
        yield Variable(name, value, lasting, tuple(attributes))


@functools.lru_cache(maxsize=1024)
def _names(text: str) -> list[list[str]]:
    return [dotted.split(".") for dotted in _DOTTED_NAME.findall(text)]
