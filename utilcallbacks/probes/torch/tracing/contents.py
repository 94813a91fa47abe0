"""What an upload sends: a fingerprint of the data, and the variable that holds it."""

import ctypes
import re
from types import FrameType
from typing import Any

import torch

from . import private
from .events import Content
from .frames import named_on_line
from .holders import is_array

_CHUNKS, _CHUNK_BYTES = 64, 64  # sampled across the data, so the cost does not grow with it
_NUMBER = r"[-+]?[\d.]+(?:e[-+]?\d+)?"
_LITERAL = re.compile(rf"[\[(,=]\s*[\[(][\s\[(]*{_NUMBER}\s*(?:[\])]\s*)*,[\s\[(]*{_NUMBER}")


def content_of(source: Any, frame: FrameType | None, text: str) -> Content:
    """Describe `source`, which `frame` uploads at the line `text`.

    A list goes up out of a mode's sight: `source` is then the result, which is not read.
    """
    mark = _fingerprint(source) if source.is_cpu else None
    for name, value, lasting in named_on_line(frame, text) if frame else ():
        if isinstance(value, list | tuple) and _shape(value) == tuple(source.shape):
            return Content(mark or hash(str(value[:_CHUNKS])), name, lasting)
        if _holds(value, source):
            return Content(mark, name, lasting)
    if mark is None and _LITERAL.search(text):
        return Content(0, lasting=True)
    return Content(mark)


def _holds(value: Any, source: Any) -> bool:
    if is_array(value):  # by size, as Keras copies an array first
        return bool(value.size == source.numel())
    if not isinstance(value, torch.Tensor) or not value.is_cpu or not source.is_cpu:
        return False
    return bool(value.numel() == source.numel())


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple) and value:
        return (len(value), *_shape(value[0]))
    return () if isinstance(value, int | float) else (-1,)


def _fingerprint(tensor: Any) -> int | None:
    # Read as bytes: an op on the tensor would show in the user's profile.
    storage = private.storage_of(tensor)
    if storage is None:
        return None
    start, size = storage.data_ptr(), storage.nbytes()
    offsets = range(0, size, max(_CHUNK_BYTES, size // _CHUNKS))
    chunks = (ctypes.string_at(start + at, min(_CHUNK_BYTES, size - at)) for at in offsets)
    return hash((tensor.storage_offset(), *chunks))
