"""Every use of JAX's private API. Each function gives None or nothing if a version lacks it."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax.monitoring

from ...runtime.patches import Patches
from ..optional import optional_module
from ..stacks import Frame


def listen(listener: Callable[..., None], patches: Patches) -> None:
    """Call `listener` for each timed event, until `patches` is undone."""
    add = getattr(jax.monitoring, "register_event_time_span_listener", None)
    remove = getattr(jax.monitoring, "unregister_event_time_span_listener", None)
    if remove is None:
        monitoring = optional_module("jax._src.monitoring")
        remove = getattr(monitoring, "_unregister_event_time_span_listener_by_callback", None)
    if add is None or remove is None:
        return
    add(listener)

    def stop() -> None:
        with contextlib.suppress(AssertionError, ValueError):  # it has been removed already
            remove(listener)

    patches.on_undo(stop)


def callback_primitives() -> list[Any]:
    """Return the primitives that call back into Python, wherever this version keeps them."""
    by_module = {
        "jax._src.callback": ("pure_callback_p", "io_callback_p"),
        "jax._src.debugging": ("debug_callback_p", "debug_print_p"),
    }
    found = (
        getattr(optional_module(module), name, None)
        for module, names in by_module.items()
        for name in names
    )
    return [primitive for primitive in found if primitive is not None]


def wrap_callbacks(around: Callable[..., Any], patches: Patches) -> None:
    """Run `around(id, call, ...)` for each call that a program makes into Python.

    The `id` is that of `callback_of` its equation.
    """

    def timed(original: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
        return around(id(params.get("callback")), original, *args, **params)

    callbacks = optional_module("jax._src.callback")
    debug = getattr(optional_module("jax._src.debugging"), "debug_callback_p", None)
    for owner, name in (
        (callbacks, "pure_callback_impl"),
        (callbacks, "io_callback_impl"),
        (debug, "impl"),
    ):
        if hasattr(owner, name):
            patches.wrap(owner, name, timed)


def watch_lowering(listener: Callable[[Any], None], patches: Patches) -> None:
    """Give `listener` the jaxpr of each program that is about to be compiled."""

    def lower(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for jaxpr in (value for value in args if hasattr(value, "eqns")):
            listener(jaxpr)
        return original(*args, **kwargs)

    mlir = optional_module("jax._src.interpreters.mlir")
    if hasattr(mlir, "lower_jaxpr_to_module"):
        patches.wrap(mlir, "lower_jaxpr_to_module", lower)


def callback_of(equation: Any) -> object | None:
    """Return what a callback's equation calls. That of `debug.print` has none until it compiles."""
    callback: object | None = equation.params.get("callback")
    return callback


def frames(equation: Any) -> list[Frame]:
    """Return the stack that created an equation, innermost first."""
    traceback = getattr(getattr(equation, "source_info", None), "traceback", None)
    return [(f.file_name, f.line_num, f.function_name) for f in getattr(traceback, "frames", ())]


def scopes(equation: Any) -> str:
    """Return an equation's named scopes, such as "jvp(model)/dense"."""
    return str(getattr(getattr(equation, "source_info", None), "name_stack", ""))


def computes_on_host(equation: Any) -> bool:
    """Whether an equation is under `compute_on("device_host")`."""
    requested = getattr(getattr(equation, "ctx", None), "compute_type", None)
    return "device_host" in (requested, equation.params.get("compute_type"))
