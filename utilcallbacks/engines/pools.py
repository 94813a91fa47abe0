"""Finds other frameworks in this process that may hold a pool of GPU memory."""

import sys


def other_pools(engine: str) -> tuple[str, ...]:
    """Name the frameworks, apart from `engine`, whose GPU runtime has started.

    It reads private state, because any public way to ask would start the runtime.
    """
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    devices = getattr(context, "_logical_devices", None) or ()
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ())
    started = {
        "tensorflow": any(device.device_type == "GPU" for device in devices),
        "jax": any(name != "cpu" for name in backends),
    }
    return tuple(name for name, is_started in started.items() if is_started and name != engine)
