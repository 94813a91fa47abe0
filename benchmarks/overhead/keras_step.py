"""A Keras step of a small model, on one backend."""

import functools
import importlib
import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from .pairs import Row
from .steps import StepDone, compare_steps
from .turns import Schedule

BACKENDS = {"tensorflow": "TensorFlow", "torch": "torch", "jax": "JAX"}
EPOCH_STEPS = 12_000
BATCH = 64
MATMUL_S = 0.001  # on TensorFlow's simulated GPU


def rows(
    backend: str, device: str, seconds: float, rounds: int, attach: bool = True
) -> Iterator[Row]:
    """What the monitor adds to a step. Unless `attach`, all that the sides differ by is noise."""
    title = f"Keras step on {BACKENDS[backend]}"
    if not find_spec(backend):
        yield title, "not measured: it is not installed"
        return
    os.environ |= {"KERAS_BACKEND": backend, "KERAS_TORCH_DEVICE": device}
    from utilcallbacks.keras import GPUMonitor

    if not attach:
        title += ", with no monitor on either side"
    on_backend = functools.partial(fit, backend, device)
    yield from compare_steps(title, on_backend, GPUMonitor, Schedule(seconds), rounds, attach)


def fit(backend: str, device: str, callbacks: list[Any], step_done: StepDone) -> None:
    """Train until `step_done` says to stop. KERAS_BACKEND has to name `backend`."""
    import keras

    model = _model(backend, device)
    step = model.train_function

    def counted_step(*args: Any) -> Any:
        result = step(*args)
        logs = result[0] if backend == "jax" else result
        if step_done(lambda: keras.ops.convert_to_numpy(logs["loss"])):
            model.stop_training = True
        return result

    model.train_function = counted_step
    model.fit(*_data(EPOCH_STEPS), BATCH, epochs=10**6, verbose=0, callbacks=callbacks)
    model.train_function = step


@functools.cache
def _model(backend: str, device: str) -> Any:
    """This process's model, which has trained for a few steps. JAX has no simulated GPU."""
    import keras

    simulated = device == "sim" and backend != "jax"
    if backend == "torch":
        importlib.import_module("tools.device")
    elif simulated:
        from tools.simgpu import tf_device

        tf_device.install()
        tf_device.set_matmul_seconds(MATMUL_S)
    widths = (4,) if simulated else (200, 200, 4)
    model = keras.Sequential([keras.Input((16,)), *map(keras.layers.Dense, widths)])
    model.compile("sgd", "mse", jit_compile=False if simulated else "auto")
    model.fit(*_data(10), BATCH, verbose=0)
    return model


def _data(steps: int) -> list[np.ndarray]:
    return [np.zeros((steps * BATCH, width), "float32") for width in (16, 4)]
