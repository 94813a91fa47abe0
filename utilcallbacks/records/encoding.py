"""Makes text fit for UTF-8. Python gives a path's undecodable bytes as lone surrogates."""

import re
from typing import Any, TypeVar, cast

import msgspec

_Value = TypeVar("_Value")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def encodable(value: _Value) -> _Value:
    """An entry or a message, with U+FFFD for each lone surrogate in any of its texts."""
    try:
        msgspec.msgpack.encode(value)  # far quicker than the walk below
    except UnicodeEncodeError:
        return cast(_Value, _replaced(value))
    return value


def _replaced(value: Any) -> Any:
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, msgspec.Struct):
        return type(value)(**_replaced(msgspec.structs.asdict(value)))
    if isinstance(value, dict):
        return {_replaced(key): _replaced(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_replaced, value))
    return value
