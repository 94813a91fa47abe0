"""A Keras step of about 3 ms on one backend, with and without the monitor."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from .pairs import interleave, quiet, row, undisturbed, worded

STEPS, SKIPPED, BLOCK, BATCH, STEP_S = 500, 60, 20, 64, 0.003


def choose_device(backend: str) -> Callable[[float], None] | None:
    """Gives a way to set the step's GPU time, where the device is simulated."""
    os.environ["KERAS_BACKEND"] = backend
    if os.environ.get("TEST_DEVICE") == "cuda" or backend == "jax":
        return None
    if backend == "torch":
        os.environ["KERAS_TORCH_DEVICE"] = "sim"
        from tests.scenarios.device import gpu

        return lambda seconds: gpu.set_kernel_seconds(0)  # the host alone takes that long
    from tests.simgpu import tf_device

    tf_device.install()
    return lambda seconds: tf_device.set_matmul_seconds(seconds / 3)


def main(backend: str) -> None:
    if not find_spec(backend):
        return row(f"Keras on {backend}", "not measured: it is not installed")
    set_gpu_time = choose_device(backend)
    import keras
    import numpy as np

    from utilcallbacks.keras import GPUMonitor

    class Stamps(keras.callbacks.Callback):
        def on_train_begin(self, logs: Any = None) -> None:
            self.times: list[float] = []

        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            if batch >= SKIPPED and not batch % BLOCK:  # by then the device's queue is full
                self.times.append(time.perf_counter())

    def build(width: int) -> Any:
        widths = (4,) if set_gpu_time else (width, width, 4)
        model = keras.Sequential([keras.Input((16,)), *map(keras.layers.Dense, widths)])
        model.compile("sgd", "mse", jit_compile=False if set_gpu_time else "auto")
        return model

    def step_seconds(model: Any, *callbacks: Any) -> float:
        stamps, data = Stamps(), (np.zeros((STEPS * BATCH, n), "float32") for n in (16, 4))
        model.fit(*data, BATCH, verbose=0, callbacks=[stamps, *callbacks])
        return undisturbed(stamps.times, BLOCK)

    quiet()
    width = 256
    model = build(width)
    if set_gpu_time:
        set_gpu_time(STEP_S)
    while not set_gpu_time and step_seconds(model) < 0.8 * STEP_S:
        model = build(width := int(width * 1.25))
    runs = {"none": lambda: step_seconds(model), "ours": lambda: step_seconds(model, GPUMonitor())}
    times = interleave(runs, 21)
    step = f"Keras step of {1e3 * statistics.median(times['none']):.1f} ms on {backend}"
    return row(step, worded(times["none"], times["ours"]), "2%")


if __name__ == "__main__":
    main(sys.argv[1])
