"""Identifies what an upload sends: a fingerprint of the data, and the variable that holds it.

The profiler reports an upload only after the step, when the data is gone. So an `UploadNote` is
taken whenever Python is about to call a function that may upload.
"""

import ctypes
import math
import re
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from . import private
from .events import Content, TensorInfo
from .kinds import STAGED_BYTES
from .objects import is_a, is_array, is_data, is_plain_on_host
from .variables import Variable

MOVES = frozenset({"to", "cuda", "xpu", "type", "type_as"})  # of the tensor that they are called on
TAKES_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "copy_"})

_CHUNKS = 64
_CHUNK_BYTES = 64  # sampled across the data, so the cost does not grow with it
_NUMBER = r"[-+]?[\d.]+(?:e[-+]?\d+)?"
_LITERAL = re.compile(rf"[\[(,=]\s*[\[(][\s\[(]*{_NUMBER}\s*(?:[\])]\s*)*,[\s\[(]*{_NUMBER}")
_SHAPES = (("shape",), ("size",), ("ndim",), ("dim",), ("numel",))  # the line reads no data
_PURE_PACKAGES = ("numpy", "torch", "keras", "math", "builtins")
_IMPURE = re.compile(r"rand|empty|load|fromfile")


class HostData(NamedTuple):
    """Host data that a variable on the line holds."""

    name: str
    lasting: bool
    elements: int
    fingerprint: int | None


class UploadNote(NamedTuple):
    """What a call that may upload was given, as far as Python shows it."""

    fingerprint: int | None = None  # of the tensor that is moved
    staged: bool = False  # that tensor is large, and not pinned
    data: tuple[HostData, ...] = ()
    inputs: int | None = None  # a fingerprint of all the line's inputs; None if any is unknown


def note(moved: Any, variables: Iterable[Variable], text: str) -> UploadNote:
    """Describe a call on the line `text`. `moved` is the CPU tensor that it is a method of."""
    data: list[HostData] = []
    fingerprints: list[int | None] = []
    with private.unobserved():
        for variable in variables:
            if variable.rest[:1] in _SHAPES and is_data(variable.value):
                fingerprints.append(_fingerprint_shape(variable.value))
                continue
            fingerprints.append(_fingerprint_variable(variable))
            if (elements := _elements(variable.value)) is not None:
                data.append(HostData(variable.name, variable.lasting, elements, fingerprints[-1]))
        is_pure = text.count("(") == text.count(")") and not _IMPURE.search(text)
        inputs = hash(tuple(fingerprints)) if is_pure and None not in fingerprints else None
        if moved is None:
            return UploadNote(data=tuple(data), inputs=inputs)
        staged = moved.nbytes > STAGED_BYTES and not moved.is_pinned()
        return UploadNote(_fingerprint_tensor(moved), staged, tuple(data), inputs)


def content_of(source: TensorInfo, noted: UploadNote, text: str) -> Content:
    """Describe `source`, which the line `text` uploaded, from the note taken there."""
    # By size, as Keras copies an array first.
    if named := next((data for data in noted.data if data.elements == source.elements), None):
        return Content(noted.fingerprint or named.fingerprint, named.name, named.lasting)
    if noted.fingerprint is not None:
        return Content(noted.fingerprint)
    if _LITERAL.search(text):
        return Content(0, lasting=True)
    # Data that has no name is the same if the line makes it with NumPy from the same values.
    from_numpy = not source.made_in_step or "np." in text
    return Content(hash((noted.inputs, source.shape)) if noted.inputs and from_numpy else None)


def _elements(value: Any) -> int | None:
    """Return the size of host data, or None for anything else."""
    if is_array(value):
        return int(_plain_array(value).size)
    if type(value) in (list, tuple):
        return math.prod(_shape(value))
    return int(value.numel()) if is_plain_on_host(value) else None


def _shape(value: Any) -> tuple[int, ...]:
    if type(value) in (list, tuple) and value:
        return (len(value), *_shape(value[0]))
    return () if is_a(value, int, float) else (-1,)


def _fingerprint_variable(variable: Variable) -> int | None:
    """Return a number that is equal for equal values.

    Return None for what may give anything, such as a function of the user's.
    """
    value = variable.value
    if is_array(value):
        array = _plain_array(value)
        if not _owns_its_memory(array):
            return None
        step = max(array.size // _CHUNKS, _CHUNKS)
        chunks = (array.flat[at : at + _CHUNKS].tobytes() for at in range(0, array.size, step))
        return hash((array.shape, *chunks))
    if is_plain_on_host(value):
        return _fingerprint_tensor(value)
    if type(value) in (list, tuple):
        return _fingerprint_numbers(value)
    if type(value) in (int, float, bool, str, torch.device, torch.dtype):
        return hash(value)
    if is_a(value, torch.Tensor) or variable.rest[:1] in (("device",), ("dtype",)):
        return 0  # what is on a device reaches the host only through a download, which is seen
    return 0 if _package_of(value) in _PURE_PACKAGES else None


def _fingerprint_shape(value: Any) -> int:
    if is_array(value):
        return hash(_plain_array(value).shape)
    return hash(tuple(value.shape)) if is_plain_on_host(value) else 0


def _owns_its_memory(array: Any) -> bool:
    """Whether an array is safe to read.

    A mapped file or shared memory may be closed beneath an array, and a read would then crash.
    """
    while is_array(array.base):
        array = array.base
    return bool(array.flags.owndata) or is_a(array.base, torch.Tensor)


def _fingerprint_numbers(value: Any, room: int = _CHUNKS * _CHUNKS) -> int | None:
    """Fingerprint nested lists of numbers, from a sample of about `room` of them."""
    if type(value) in (list, tuple):
        items = value[:: max(len(value) // room, 1)]
        fingerprints = [_fingerprint_numbers(item, max(room // len(items), 1)) for item in items]
        return None if None in fingerprints else hash(tuple(fingerprints))
    return hash(value) if is_a(value, int, float) else None


def _package_of(value: Any) -> str | None:
    """Return the package of a module, a function or a class.

    An instance has none, as it has state.
    """
    numpy = sys.modules.get("numpy")
    if numpy and is_a(value, numpy.ufunc, type(numpy.concatenate)):
        return "numpy"
    if is_a(value, ModuleType):
        return str(value.__name__.partition(".")[0])
    if is_a(value, type, type(len), type(_package_of)):
        return str(value.__module__).partition(".")[0]
    return None


def _plain_array(value: Any) -> Any:
    return sys.modules["numpy"].asarray(value)  # a view, without a subclass's methods


def _fingerprint_tensor(tensor: Any) -> int | None:
    """Fingerprint a CPU tensor from a sample of its bytes.

    The memory is read directly: an op would be one more for the user's profiler and modes.
    """
    storage = private.address_of(tensor)
    if storage is None or not tensor.numel():
        return None
    width = tensor.element_size()
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = storage + tensor.storage_offset() * width
    size = (last + 1) * width
    if start + size > storage + tensor.untyped_storage().nbytes():  # it was shrunk, as by FSDP
        return None
    offsets = range(0, size, max(_CHUNK_BYTES, size // _CHUNKS))
    chunks = (ctypes.string_at(start + at, min(_CHUNK_BYTES, size - at)) for at in offsets)
    return hash((tuple(tensor.shape), *chunks))
