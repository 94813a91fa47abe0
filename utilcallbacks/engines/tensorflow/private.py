"""Every use of TensorFlow's private API. Each gives None or nothing if a version lacks it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ...runtime.patches import Patches
from ..optional import optional_module

_context = optional_module("tensorflow.python.eager.context")
_kernels = optional_module("tensorflow.python.framework.kernels")
_op_definitions = optional_module("tensorflow.python.framework.op_def_registry")
_op_callbacks = optional_module("tensorflow.python.framework.op_callbacks")
_summaries = optional_module("tensorflow.python.ops.summary_ops_v2")
_tensors = getattr(optional_module("tensorflow.python.framework.ops"), "_EagerTensorBase", None)
_to_numpy = getattr(_tensors, "_numpy", None)
_functions = optional_module("tensorflow.python.eager.polymorphic_function.polymorphic_function")
_readers: list[Callable[[Any], None]] = []
_eager_api = optional_module("tensorflow.python.pywrap_tfe")
_session_api = optional_module("tensorflow.python.client.pywrap_tf_session")
script_ops = optional_module("tensorflow.python.ops.script_ops")
constant_op = optional_module("tensorflow.python.framework.constant_op")

# The functions of `script_ops` behind each public name.
PYTHON_OPS = {"_internal_py_func": "py_function", "py_func_common": "numpy_function"}


def can_collect_graphs() -> bool:
    names = ("enable_graph_collection", "disable_graph_collection", "export_run_metadata")
    return all(hasattr(_context, name) for name in names)


def collect_graphs() -> None:
    """Start keeping the placed graphs of each function that is called for the first time."""
    _context.enable_graph_collection()


def collected_graphs() -> list[Any]:
    """Stop collecting, and return what was kept."""
    try:
        return list(_context.export_run_metadata().function_graphs)
    finally:
        _context.disable_graph_collection()


def user_collects_graphs() -> bool:
    """Whether `tf.summary.trace_on` is recording, and so owns the process's one collection."""
    return bool(getattr(getattr(_summaries, "_current_trace_context", None), "graph", False))


def device_limits() -> dict[str, int]:
    """Return the most bytes that each device's allocator may take, by its full name.

    It is empty until the runtime has started, and does not start it.
    """
    handle = getattr(getattr(_context, "_context", None), "_context_handle", None)
    can_list = hasattr(_eager_api, "TFE_ContextListDevices")
    if handle is None or not can_list or not hasattr(_session_api, "TF_DeviceListMemoryBytes"):
        return {}
    devices = _eager_api.TFE_ContextListDevices(handle)
    try:
        indices = range(_eager_api.TF_DeviceListCount(devices))
        names = [_eager_api.TF_DeviceListName(devices, index) for index in indices]
        limits = [_session_api.TF_DeviceListMemoryBytes(devices, index) for index in indices]
        return dict(zip(names, limits, strict=True))
    finally:
        _eager_api.TF_DeleteDeviceList(devices)


def watch_resets(around: Callable[..., Any], patches: Patches) -> None:
    """Wrap the function behind `reset_memory_stats`, until `patches` is undone."""
    if hasattr(_eager_api, "TFE_ResetMemoryStats"):
        patches.wrap(_eager_api, "TFE_ResetMemoryStats", around)


def device_scope() -> str:
    """Return the device that this thread's innermost `tf.device` asks for."""
    return str(getattr(_context.context(), "device_name", "")) if _context else ""


def watch_ops(callback: Callable[..., None], patches: Patches) -> bool:
    """Call `callback` after each op of this thread, until `patches` is undone.

    Return False if this version has no op callbacks.
    """
    if not hasattr(_op_callbacks, "add_op_callback"):
        return False
    _op_callbacks.add_op_callback(callback)
    callbacks = _context.context().op_callbacks  # this thread's own list

    def stop() -> None:
        if callback in _context.context().op_callbacks:
            _op_callbacks.remove_op_callback(callback)
        elif callback in callbacks:
            callbacks.remove(callback)

    patches.on_undo(stop)
    return True


def watch_reads(reader: Callable[[Any], None], patches: Patches) -> None:
    """Call `reader` with each tensor that any thread turns into NumPy, until `patches` is undone.

    All readers share one replacement of the method, as two monitors may stop in either order.
    """
    if _tensors is None or _to_numpy is None:
        return

    def to_numpy(tensor: Any) -> Any:
        for each in tuple(_readers):
            each(tensor)
        return _to_numpy(tensor)

    def stop() -> None:
        if reader in _readers:
            _readers.remove(reader)
        if not _readers:
            _tensors._numpy = _to_numpy

    patches.on_undo(stop)
    _readers.append(reader)
    _tensors._numpy = to_numpy


def kernels(op_type: str) -> list[Any] | None:
    """Return the kernels that this build has for an op, on every kind of device."""
    if not hasattr(_kernels, "get_registered_kernels_for_op"):
        return None
    return list(_kernels.get_registered_kernels_for_op(op_type).kernel)


def output_names(op_type: str) -> list[str]:
    """Return the names by which an op's kernels refer to its outputs."""
    definition = _op_definitions.get(op_type) if _op_definitions else None
    return [output.name for output in definition.output_arg] if definition else []


def watch_arguments(function: Any, listener: Callable[[Any], None], patches: Patches) -> None:
    """Give `listener` the arguments of each call of a `tf.function`, until `patches` is undone."""

    def around(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        listener((args, kwargs))
        return call(*args, **kwargs)

    if hasattr(function, "_call"):
        patches.wrap(function, "_call", around)


def watch_calls(around: Callable[..., Any], patches: Patches) -> None:
    """Run `around(function, call, arguments)` for each call of any `tf.function`."""
    functions = getattr(_functions, "Function", None)
    if functions is None or "_call" not in vars(functions):
        return
    original = functions._call

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(self, partial(original, self, *args, **kwargs), (args, kwargs))

    patches.assign(functions, "_call", call)


def wrap_callbacks(around: Callable[..., Any], patches: Patches) -> None:
    """Run `around(token, call, *args)` for each call that a graph makes into Python."""
    registry = getattr(script_ops, "FuncRegistry", None)
    if registry is None or "__call__" not in vars(registry):
        return
    original = registry.__call__

    def call(self: Any, token: Any, *args: Any) -> Any:
        return around(token, original, self, token, *args)

    patches.assign(registry, "__call__", call)


def callback_token(op: Any) -> str:
    """Return the name by which a graph calls the Python function of this op."""
    return str(op.get_attr("token").decode())


def traces(function: Any) -> list[Any]:
    """Return a `tf.function`'s concrete functions, oldest first.

    The public ways to get them may trace the function again.
    """
    cache = getattr(function, "_function_cache", None)
    return list(cache.values()) if cache is not None and hasattr(cache, "values") else []


def uses_xla(function: Any) -> bool:
    return bool(getattr(function, "_jit_compile", False))


def inner_graph(graph: Any, name: str) -> Any:
    """Return the traced graph of a function that `graph` calls."""
    while graph is not None:
        if function := getattr(graph, "_functions", {}).get(name):
            return getattr(function, "graph", None)
        graph = getattr(graph, "outer_graph", None)
    return None


def variant(optional: Any) -> Any:
    """Return the one tensor behind a `tf.experimental.Optional`."""
    return getattr(optional, "_variant_tensor", None)


def undistributed(dataset: Any) -> Any:
    """Return the dataset that a strategy was given, if it keeps it, or else `dataset`."""
    return getattr(dataset, "_original_dataset", dataset)


def iterated(iterator: Any) -> Any:
    """Return the dataset behind `iter(dataset)` or `dataset.as_numpy_iterator()`, or None."""
    return getattr(getattr(iterator, "_iterator", iterator), "_dataset", None)


def stage_inputs(dataset: Any) -> list[Any]:
    """Return the stages that one stage of a pipeline reads from."""
    return list(dataset._inputs()) if hasattr(dataset, "_inputs") else []


def stage_graphs(dataset: Any) -> Iterator[Any]:
    """Yield the traced functions of one stage of a pipeline."""
    for wrapper in dataset._functions() if hasattr(dataset, "_functions") else ():
        if (function := getattr(wrapper, "function", None)) is not None:
            yield function.graph


def stage_argument(dataset: Any, name: str) -> Any:
    """Return a stage's "buffer_size", "batch_size" or "num_parallel_calls" argument."""
    return getattr(dataset, f"_{name}", None)


def stage_function(dataset: Any) -> Any:
    """Return the Python function that a stage maps."""
    return getattr(getattr(dataset, "_map_func", None), "_func", None)
