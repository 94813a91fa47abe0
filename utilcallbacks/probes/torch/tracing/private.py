"""Every use of torch's and Keras's private API that tracing needs."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch as dispatch

# The op, its arguments and keywords, its result, and when it began and ended.
Record = Callable[[Any, tuple[Any, ...], dict[str, Any], Any, float, float], None]

_NOT_COMPUTE = ("profiler", "prim", "c10d", "_c10d_functional", "c10d_functional", "_dtensor")
_COMPOSITE = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)
_CTC = ("log_probs", "targets", "input_lengths", "target_lengths")
_SYNCHRONIZERS = (
    "_accelerator_synchronizeDevice", "_cuda_synchronize", "_xpu_synchronize",
    "_mps_deviceSynchronize",
)  # fmt: skip


class Op(NamedTuple):
    """What an op's schema says."""

    name: str  # without its namespace or overload
    qualified: str = ""  # as the dispatcher knows it
    parameters: tuple[str, ...] = ()
    view: bool = False
    counts: bool = True  # False for collectives and the profiler's markers


class Watcher(dispatch.TorchDispatchMode):
    """Runs each op unchanged, then hands it to `record`."""

    # Without these two, one step under a mode turns torch.compile off and breaks `torch.cond`.
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, record: Record) -> None:
        super().__init__()
        self.record: Record | None = record
        self._replaced: list[tuple[Any, str, Any, Any]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self._run(func, func, args, kwargs or {})

    def start(self) -> None:
        """Go beneath the user's modes: each of those pops whichever mode is on top as it exits."""
        _restack([self, *_other_modes()])
        # Under any mode the CTC loss takes a path that raises for lengths on the CPU.
        self._replace(torch, "ctc_loss", Op("ctc_loss", parameters=_CTC), self._lifted)
        # Waits that reach no dispatch mode.
        self._replace(torch._tensor_str, "_str", Op("repr"), self._lifted)
        for name in _SYNCHRONIZERS:
            self._replace(torch._C, name, Op("synchronize"))
        for owner in (torch.cuda.Stream, torch.cuda.Event):
            self._replace(owner, "synchronize", Op("synchronize"))

    def stop(self) -> None:
        """From another thread the mode stays on its own thread's stack, and records nothing."""
        self.record = None
        while self._replaced:
            owner, name, original, ours = self._replaced.pop()
            if vars(owner).get(name) is ours:
                setattr(owner, name, original)
        remove_stopped()

    def _run(self, op: Any, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        began = time.perf_counter()
        result = call(*args, **kwargs)
        if (record := self.record) is not None:
            record(op, args, kwargs, result, began, time.perf_counter())
        return result

    def _replace(
        self, owner: Any, name: str, op: Op, context: Any = contextlib.nullcontext
    ) -> None:
        original = vars(owner).get(name)
        if original is None:
            return

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with context():
                return self._run(op, original, args, kwargs)

        ours = torch._disable_dynamo(watched)  # or a compiled caller would compile it too
        setattr(owner, name, ours)
        self._replaced.append((owner, name, original, ours))

    @contextlib.contextmanager
    def _lifted(self) -> Iterator[None]:
        modes = dispatch._get_current_dispatch_mode_stack()
        _restack([mode for mode in modes if mode is not self])
        try:
            yield
        finally:
            _restack(modes)


def remove_stopped() -> None:
    """Take stopped watchers off this thread's stack of modes."""
    if any(isinstance(mode, Watcher) for mode in dispatch._get_current_dispatch_mode_stack()):
        _restack(_other_modes())


def _other_modes() -> list[Any]:
    modes = dispatch._get_current_dispatch_mode_stack()
    return [mode for mode in modes if not isinstance(mode, Watcher) or mode.record is not None]


def _restack(modes: list[Any]) -> None:
    # Not `__enter__` and `__exit__`, whose process-wide flags assume strict nesting.
    for _ in dispatch._get_current_dispatch_mode_stack():
        dispatch._pop_mode()
    for mode in modes:
        dispatch._push_mode(mode)


def would_stop_compiling() -> bool:
    """Whether this torch lacks the hook that lets a mode and torch.compile work together."""
    if hasattr(dispatch.TorchDispatchMode, "ignore_compile_internals"):
        return False
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return any(counters.get(name) for name in ("frames", "stats"))


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. It does not start CUDA."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def describe(func: Any) -> Op:
    """Read an op's schema."""
    if isinstance(func, Op):
        return func
    schema = getattr(func, "_schema", None)
    if schema is None:  # a higher-order op, such as `cond`
        return Op(getattr(func, "__name__", "op"))
    namespace, _, name = schema.name.partition("::")
    return Op(
        name,
        func.name(),
        tuple(argument.name for argument in schema.arguments),
        func.is_view or torch.Tag.inplace_view in func.tags,
        namespace not in _NOT_COMPUTE,
    )


def lacks_kernel(op: Op, device_type: str) -> bool:
    """Whether it is certain that the device cannot run `op`."""
    if not op.qualified:
        return False
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    key = torch._C._dispatch_key_for_device(device_type)
    if op.qualified.startswith("aten::") and not has("aten::addmm", key):
        return False  # a backend that serves torch's ops through one catch-all kernel
    if not has(op.qualified, "CPU"):
        return False
    return not any(has(op.qualified, name) for name in (key, *_COMPOSITE))


def forward_node() -> int:
    """The number of the autograd node that this thread made last."""
    return int(torch.autograd._get_sequence_nr()) - 1


def backward_node() -> int | None:
    """The number of the autograd node that is running; None outside backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def storage_of(tensor: Any) -> Any:
    """None for a tensor with no plain memory of its own, such as a sparse one or a wrapper."""
    try:
        storage = tensor.untyped_storage()
        return storage if storage.data_ptr() else None
    except RuntimeError:  # and its subclass NotImplementedError
        return None


def watch_storage(storage: Any) -> Callable[[], bool]:
    """A test for whether the storage is gone, which does not keep its memory."""
    expired: Callable[[], bool] = StorageWeakRef(storage).expired
    return expired


def keras_pins_cpu() -> bool:
    """Whether the caller is under `keras.device("cpu")`."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    read = getattr(state, "get_global_attribute", None)
    return read is not None and str(read("torch_device", None)).startswith("cpu")
