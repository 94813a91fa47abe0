"""Every use of JAX's private API. Each gives None or nothing where a version lacks it."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import jax.monitoring

from ...runtime.forks import undo_in_child


def _module(name: str) -> Any:
    try:
        return importlib.import_module(f"jax._src.{name}")
    except ImportError:
        return None


def listen(listener: Callable[..., None]) -> Callable[[], None]:
    """Tell `listener` of each timed event, until the result is called."""
    add = getattr(jax.monitoring, "register_event_time_span_listener", None)
    remove = getattr(jax.monitoring, "unregister_event_time_span_listener", None) or getattr(
        _module("monitoring"), "_unregister_event_time_span_listener_by_callback", None
    )
    if add is None or remove is None:
        return lambda: None
    add(listener)

    def stop() -> None:
        forget()
        with contextlib.suppress(AssertionError, ValueError):  # it has been removed already
            remove(listener)

    forget = undo_in_child(stop)
    return stop


def callback_primitives() -> list[Any]:
    """The primitives that call Python, where this version keeps them."""
    homes = {
        "callback": ("pure_callback_p", "io_callback_p"),
        "debugging": ("debug_callback_p", "debug_print_p"),
    }
    found = (getattr(_module(home), name, None) for home, names in homes.items() for name in names)
    return [primitive for primitive in found if primitive is not None]


def frames(equation: Any) -> list[tuple[str, int, str]]:
    """File, line and function of the calls that made an equation, from the inside out."""
    traceback = getattr(getattr(equation, "source_info", None), "traceback", None)
    return [(f.file_name, f.line_num, f.function_name) for f in getattr(traceback, "frames", ())]


def scopes(equation: Any) -> str:
    """An equation's named scopes, such as "jvp(model)/dense"."""
    return str(getattr(getattr(equation, "source_info", None), "name_stack", ""))


def computes_on_host(equation: Any) -> bool:
    """Whether an equation is under `compute_on("device_host")`."""
    asked = getattr(getattr(equation, "ctx", None), "compute_type", None)
    return "device_host" in (asked, equation.params.get("compute_type"))
