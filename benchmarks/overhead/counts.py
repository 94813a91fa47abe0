"""Counts what the monitor does in a steady fit, which varies far less than times do."""

import importlib
import multiprocessing
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import psutil

import utilcallbacks

from .pairs import Row
from .steps import SETTLED_S, StepDone

STEP_S = 0.010
COMPUTE_S = 0.002  # of each step is Python, which the monitor's threads have to take the GIL from
COUNTED_S = 60  # in which the monitor goes once through all that it does now and then
EPOCH_STEPS = 12_000
AT_A_TIME = 3  # fits, each of which mostly sleeps
FRAMEWORKS = {
    "lightning": "Lightning",
    "transformers": "Hugging Face's Trainer",
    "loop": "a hand-written PyTorch loop",
    "tensorflow": "Keras on TensorFlow",
    "torch": "Keras on torch",
    "jax": "Keras on JAX",
}
_PACKAGE = str(Path(utilcallbacks.__file__).parent) + os.sep


class Counts(NamedTuple):
    """What was counted from `SETTLED_S` into a fit."""

    mean_calls: float
    usual_calls: int
    wake_ups_per_s: float


class StepCounts:
    """Paces a fit's steps, and counts the training thread's calls of the package's functions.

    Counting slows a step, so it goes on from the start: the monitor would notice a change.
    """

    def __init__(self, counted_s: float) -> None:
        self.result: Counts | None = None
        self._counted_s = counted_s
        self._started_at: float | None = None
        self._step_ended_at = 0.0
        self._calls = 0
        self._steps_by_calls: Counter[int] = Counter()
        self._first_wake_ups: tuple[float, int] | None = None

    def on_call(self, frame: FrameType, event: str, argument: object) -> None:
        """For `sys.settrace`. A generator that is resumed counts as a call too."""
        self._calls += frame.f_code.co_filename.startswith(_PACKAGE)

    def step_done(self, *_: object) -> bool:
        """Makes the step last `STEP_S`. Returns whether the fit is to stop."""
        computes_until = time.perf_counter() + COMPUTE_S
        while time.perf_counter() < computes_until:
            pass
        time.sleep(max(self._step_ended_at + STEP_S - time.perf_counter(), 0))
        now = self._step_ended_at = time.perf_counter()
        self._started_at = self._started_at or now
        calls, self._calls = self._calls, 0
        if self._first_wake_ups and not self.result:
            self._steps_by_calls[calls] += 1
            self._finish_if_due(now, *self._first_wake_ups)
        elif now - self._started_at >= SETTLED_S:
            self._first_wake_ups = (now, _wake_ups())
        return self.result is not None

    def _finish_if_due(self, now: float, since: float, wake_ups_before: int) -> None:
        if now - since >= self._counted_s:
            steps = self._steps_by_calls
            self.result = Counts(
                mean_calls=sum(calls * count for calls, count in steps.items()) / steps.total(),
                usual_calls=steps.most_common(1)[0][0],
                wake_ups_per_s=(_wake_ups() - wake_ups_before) / (now - since),
            )


def rows(device: str, seconds: float = SETTLED_S + COUNTED_S) -> Iterator[Row]:
    """Both counts, for each framework."""
    if seconds <= SETTLED_S:
        yield "Calls and wake-ups", f"not measured: they need a fit of over {SETTLED_S} s"
        return
    packages = {name: "torch" if name == "loop" else name for name in FRAMEWORKS}
    installed = [name for name, package in packages.items() if find_spec(package)]
    with multiprocessing.get_context("spawn").Pool(AT_A_TIME, maxtasksperchild=1) as pool:
        jobs = {name: pool.apply_async(count, (name, device, seconds)) for name in installed}
        for name, title in FRAMEWORKS.items():
            result = _text(jobs[name].get()) if name in jobs else "not measured: not installed"
            yield f"Counts from {SETTLED_S} s in, {title}", result


def count(framework: str, device: str, seconds: float) -> Counts:
    """Runs one fit. It uses this process up."""
    counts = StepCounts(seconds - SETTLED_S)
    sys.settrace(counts.on_call)
    _fit(framework, device, counts.step_done)
    sys.settrace(None)
    assert counts.result, "the fit ended too soon"
    return counts.result


def _text(counts: Counts) -> str:
    calls = f"{counts.mean_calls:.1f} calls a step ({counts.usual_calls} in most)"
    return f"{calls}, {counts.wake_ups_per_s:.1f} wake-ups a second"


def _wake_ups() -> int:
    """The voluntary context switches of the monitor's threads so far."""
    ours = (t for t in threading.enumerate() if t.name.startswith("utilcallbacks"))
    return sum(psutil.Process(thread.native_id).num_ctx_switches().voluntary for thread in ours)


def _fit(framework: str, device: str, step_done: StepDone) -> None:
    """One long epoch, with the GPU mostly idle."""
    if framework == "loop":
        _fit_by_hand(step_done)
    elif framework == "lightning":
        from utilcallbacks.lightning import GPUMonitor

        from .lightning_fits import fit_small

        fit_small(lambda: None, [GPUMonitor()], step_done, epoch_steps=EPOCH_STEPS)
    elif framework == "transformers":
        from . import transformers_step

        transformers_step.fit([transformers_step.GPUMonitor()], step_done)
    else:
        from . import keras_step

        os.environ |= {"KERAS_BACKEND": framework, "KERAS_TORCH_DEVICE": device}
        monitor = importlib.import_module("utilcallbacks.keras").GPUMonitor()
        keras_step.fit(framework, device, [monitor], step_done)


def _fit_by_hand(step_done: StepDone) -> None:
    import torch

    from tools.device import DEVICE
    from utilcallbacks.torch import GPUMonitor

    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 1)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(torch.ones(8 * EPOCH_STEPS, 16), batch_size=8)
    with GPUMonitor(model, optimizer) as monitor:
        while True:
            for batch in monitor.epoch(loader):
                optimizer.zero_grad()
                model(batch.to(DEVICE)).square().mean().backward()
                optimizer.step()
                if step_done():
                    return
