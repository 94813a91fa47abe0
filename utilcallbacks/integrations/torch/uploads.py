"""Notices the user's own `batch.to(device)`, through attributes on the batch's tensors.

They last for one step, and only a batch whose copy could take milliseconds gets them.
torch.compile would see them and compile again, so where a compiled function might be given the
batch as it comes, there are none. A compiled model is given it after the move.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from ...engines.torch.tracing.objects import batch_parts
from ...runtime.patches import Patches
from . import private

_MIN_BYTES = 1 << 20
_MIN_TENSORS = 64
_STEPS_BETWEEN_CHECKS = 16
_MAX_WATCHED = 16  # of the large tensors, and of the rest: watching thousands would itself be slow
_MAX_DERIVED = 256  # casts and views that are watched in one step, since each is kept until its end
_MOVES = ("to", "cuda", "xpu")
# What people call on the way, as in `x.view(-1, 784).float().to(device)`.
_ON_THE_WAY = (
    "float",
    "half",
    "long",
    "contiguous",
    "pin_memory",
    "view",
    "reshape",
    "flatten",
    "permute",
    "transpose",
    "squeeze",
    "unsqueeze",
)
# After these, another tensor would have the attributes.
_COPIES = ("__reduce_ex__", "__deepcopy__", private.BEFORE_SWAP)
_NAMES = (*_MOVES, *_ON_THE_WAY, *_COPIES)


class Uploads:
    """Gives a batch's tensors methods of their own for one step, which pass each move to `around`.

    `around(move, *args, **kwargs)` has to call `move`.
    """

    def __init__(self, around: Callable[..., Any], model_is_compiled: bool) -> None:
        self.stride = 1  # of the batch's small tensors, one in this many is watched
        self._around = around
        self._model_is_compiled = model_is_compiled
        self._methods = {name: self._method(name) for name in _NAMES}
        self._attached: list[Any] = []  # not weakly: `swap_tensors` refuses such a tensor
        self._patches = Patches()
        self._skip = 0

    def watch(self, batch: object, first: bool) -> None:
        """Starts on a batch. `first` says that it is from another loader than the last one."""
        self._skip -= 1
        if self._skip > 0 and not first:
            return
        tensors = [part for part in batch_parts(batch) if _is_plain_on_host(part)]
        small = len(tensors) < _MIN_TENSORS and sum(t.nbytes for t in tensors) < _MIN_BYTES
        if small or (private.has_compiled() and not self._model_is_compiled):
            self._skip = _STEPS_BETWEEN_CHECKS
            return
        large = [tensor for tensor in tensors if tensor.nbytes >= _MIN_BYTES][:_MAX_WATCHED]
        self.stride = len(tensors) // _MAX_WATCHED | 1  # odd, so as not to fall in with pairs
        self._patches.on_undo(self._detach_all)
        for tensor in large + tensors[:: self.stride]:
            self._attach(tensor)

    def release(self) -> None:
        """Takes the attributes off again."""
        self._patches.undo()

    def _detach_all(self) -> None:
        for tensor in self._attached:
            _detach(tensor)
        self._attached = []

    def _attach(self, tensor: Any) -> None:
        attributes = vars(tensor)
        if attributes.keys().isdisjoint(_NAMES):
            self._attached.append(tensor)
            # Each holds its tensor, and that cycle ends with the step.
            attributes.update({name: MethodType(f, tensor) for name, f in self._methods.items()})

    def _method(self, name: str) -> Callable[..., Any]:
        def method(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # it has to be able to trace this much
                return getattr(torch.Tensor, name)(tensor, *args, **kwargs)
            return self._call(name, tensor, *args, **kwargs)

        own = getattr(torch.Tensor, name)
        return functools.update_wrapper(method, own, ("__name__", "__qualname__", "__doc__"), ())

    def _call(self, name: str, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(type(tensor), name)
        if name in _COPIES:
            _detach(tensor)
            return method(tensor, *args, **kwargs)
        if name in _MOVES and not _only_casts(name, args, kwargs):
            return self._around(method, tensor, *args, **kwargs)
        result = method(tensor, *args, **kwargs)
        if 0 < len(self._attached) < _MAX_DERIVED and _is_plain_on_host(result):
            self._attach(result)
        return result


def _only_casts(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    target = kwargs.get("device", args[0] if args else None)
    if name != "to":
        return False
    target = getattr(target, "device", target)
    return target is None or isinstance(target, torch.dtype) or str(target) == "cpu"


def _is_plain_on_host(value: Any) -> bool:
    """Whether it is a dense CPU tensor of no subclass, which might copy our attributes."""
    return type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided


def _detach(tensor: Any) -> None:
    attributes = vars(tensor)
    for name in _NAMES:
        attributes.pop(name, None)
