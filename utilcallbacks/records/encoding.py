"""Makes text safe to write: to a UTF-8 record, or into a one-line error message."""

import re
from typing import Any, TypeVar, cast

import msgspec

_Value = TypeVar("_Value")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_MAX_EXCERPT_CHARACTERS = 160


def encodable(value: _Value) -> _Value:
    """Return an entry or a message with U+FFFD for each lone surrogate in any of its strings.

    Python gives a path's undecodable bytes as lone surrogates, which UTF-8 cannot hold.
    """
    try:
        msgspec.msgpack.encode(value)  # far quicker than walking the value
    except UnicodeEncodeError:
        return cast(_Value, _replace_surrogates(value))
    return value


def excerpt(value: object) -> str:
    """Return the start of a value's text, with what cannot be printed escaped.

    An error message quotes a damaged file through this, so that it stays one short line.
    """
    text = str(value)
    if len(text) > _MAX_EXCERPT_CHARACTERS:
        text = f"{text[:_MAX_EXCERPT_CHARACTERS]}..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _replace_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, msgspec.Struct):
        return type(value)(**_replace_surrogates(msgspec.structs.asdict(value)))
    if isinstance(value, dict):
        return {_replace_surrogates(key): _replace_surrogates(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_replace_surrogates, value))
    return value
