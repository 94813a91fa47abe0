"""A Keras step of about 3 ms on one backend, with and without the monitor."""

import importlib
import os
import sys
import time
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean, median
from typing import Any

from .pairs import added, format_added, print_row, silence_logs
from .turns import Turns, in_own_process, mean_step, paired

STEPS = 8000
TURN = 10
ROUNDS = 5
BATCH = 64
STEP_S = 0.003
FIRST_STEPS = 2000  # in which the monitor looks closest
BACKEND = os.environ["KERAS_BACKEND"] = sys.argv[1]
MONITORED = sys.argv[2:] != ["noise"]  # otherwise all that the pairs differ by is noise
SIMULATED = os.environ.get("TEST_DEVICE") != "cuda" and BACKEND != "jax"


def build(size: float) -> Any:
    """Return a model that has trained a few steps.

    `size` scales the step's work. On simulated torch the host alone takes long enough.
    """
    if SIMULATED and BACKEND == "torch":
        importlib.import_module("tools.device")
    elif SIMULATED:
        from tools.simgpu import tf_device

        tf_device.set_matmul_seconds(size * STEP_S / 20)
    import keras

    widths = (4,) if SIMULATED else (int(200 * size**0.5),) * 2 + (4,)
    model = keras.Sequential([keras.Input((16,)), *map(keras.layers.Dense, widths)])
    model.compile("sgd", "mse", jit_compile=False if SIMULATED else "auto")
    fit(model, 10)
    return model


def fit(model: Any, steps: int, *callbacks: Any) -> float:
    """Train for this many steps, and return the seconds that it took."""
    import numpy as np

    data = [np.zeros((steps * BATCH, width), "float32") for width in (16, 4)]
    started = time.perf_counter()
    model.fit(*data, BATCH, verbose=0, callbacks=list(callbacks))
    return time.perf_counter() - started


def start_device() -> None:
    if SIMULATED and BACKEND == "tensorflow":
        importlib.import_module("tools.simgpu.tf_device").install()


def calibrate_size() -> float:
    """Find the `size` at which a step takes about `STEP_S`."""
    start_device()
    size = 1.0
    for _ in range(0 if SIMULATED and BACKEND == "torch" else 6):
        model = build(size)
        step_s = (min(fit(model, 300) for _ in range(2)) - fit(model, 50)) / 250
        size *= min(max(STEP_S / max(step_s, 1e-6), 0.5), 2)
    return size


def run_in_turns(size: float, monitored: tuple[bool, bool], turns: Turns) -> None:
    """Two fits of one model, each with a monitor or without."""
    import keras

    from utilcallbacks.keras import GPUMonitor

    start_device()
    model = build(size)
    fit(model, 10, GPUMonitor())  # imports happen once a process
    step = model.train_function
    count = 0

    def step_in_turns(*args: Any) -> Any:
        nonlocal count
        result = step(*args)
        count += 1
        if not count % TURN:  # the device must not work on in the other's turn
            keras.ops.convert_to_numpy((result[0] if BACKEND == "jax" else result)["loss"])
            turns.hand_over()
        return result

    model.train_function = step_in_turns
    for has_monitor in monitored:
        with turns:
            fit(model, STEPS, *[GPUMonitor()] * has_monitor)


def crossed(size: float, monitored: bool) -> list[tuple[list[float], ...]]:
    """For each round, the turns of four fits: the first pair's base and other, then the second's.

    One process may be several percent quicker than its twin for life, so the two swap roles.
    """
    swapped = {"": partial(run_in_turns, size, (monitored, False))}
    ones, twos = paired(partial(run_in_turns, size, (False, monitored)), swapped, ROUNDS, list)[""]
    half = len(ones[0]) // 2
    return [(a[:half], b[:half], b[half:], a[half:]) for a, b in zip(ones, twos, strict=True)]


def steps(rounds: list[tuple[list[float], ...]], turns: int | None = None) -> list[list[float]]:
    """The base's step time in each round, and the other's."""
    return [
        [geometric_mean(mean_step(TURN, fit[:turns]) for fit in fits[side::2]) for fits in rounds]
        for side in (0, 1)
    ]


def main() -> None:
    if not find_spec(BACKEND):
        return print_row(f"Keras on {BACKEND}", "not measured: it is not installed")
    silence_logs()
    if SIMULATED:
        os.environ["KERAS_TORCH_DEVICE"] = "sim"
    importlib.import_module("utilcallbacks.keras")
    size = in_own_process(calibrate_size)
    rounds = crossed(size, MONITORED)
    base, other = steps(rounds)
    step_s = median(base)
    title = f"Keras step of {1e3 * step_s:.1f} ms on {BACKEND}"
    if not MONITORED:
        return print_row(f"{title}, with no monitor on either side", format_added(base, other))
    print_row(
        title, f"{format_added(base, other)}, {1e6 * step_s * added(base, other)[0]:.0f} µs", "2%"
    )
    first = steps(rounds, FIRST_STEPS // TURN)
    return print_row(f"The first {FIRST_STEPS:,} of those steps", format_added(*first))


if __name__ == "__main__":
    main()
