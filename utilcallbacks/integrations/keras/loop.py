"""Follows a Keras fit by wrapping its step functions and its iterators.

A hook at the end of a batch would turn async dispatch off for every callback, so there is none.
"""

import inspect
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ...collectors.phase_context import PhaseContext
from ...monitor.run_monitor import RunMonitor
from ...records.base import Mode
from ...runtime.attributes import has
from ...runtime.patches import Patches
from ...runtime.threads import is_in
from .frames import FitCall, error_ends, find_fit, runs_within, validation_iterator
from .siblings import watch_siblings

# Keras calls the first, and `next` in a step function of the user's calls the second.
_FETCHES = ("get_next_as_optional", "_next_internal")
_INPUT = "input timing"  # the guard's name for this part


def _gives_batches(iterator: Any) -> bool:
    """Whether an epoch's batches come from a call that can be wrapped. In Keras 3.0 they do not."""
    get = getattr(iterator, "_get_iterator", None)
    return get is not None and not inspect.signature(get).parameters


class KerasLoop:
    """Keras has no hook for an exception, so a wrapper ends the fit when one passes uncaught."""

    def __init__(self, fit: RunMonitor, model: Any) -> None:
        self.marks_steps = self.closes_epochs = False  # otherwise the monitor's hooks have to
        self._fit = fit
        self._model = model
        self._call = FitCall(None, None)
        self._engine = fit.engine.name
        self._saw = getattr(fit.engine, "saw", None)
        self._validating = Patches()
        self._iterating = Patches()
        self._iterator: object = None  # TensorFlow's, while its fetches are timed
        self._validation_iterator: object = None
        self._batch: object = None
        self._count = 1
        self._outer_runs = len(runs_within(None))  # those around the hooks, `fit` included
        self._in_step = self._validates = False
        self._our_keys: set[str] = set()

    def attach(self, monitor: object) -> None:
        fit = self._fit
        model = self._model
        self._call = call = find_fit(monitor, model)
        fit.patches.include(self._validating)
        fit.patches.include(self._iterating)
        if call.callback_list is not None:
            watch_siblings(fit, call.callback_list.callbacks, self._ending, self._our_keys)
            fit.patches.wrap(call.callback_list, "on_epoch_end", self._on_epoch_end)
            for hook in ("on_epoch_begin", "on_epoch_end"):
                fit.patches.wrap(call.callback_list, hook, self._ending)
            self.closes_epochs = True
        for name in ("save", "save_weights"):
            fit.patches.wrap(model, name, fit.timed("checkpoint", name=f"model.{name}").around)
        if call.frame is not None:
            fit.watcher.on_check = self._finish_if_gone
            self.marks_steps = True
            fit.patches.wrap(model, "evaluate", self._evaluate)
            fit.patches.wrap(model, "reset_metrics", self._ending)
            if self._engine != "torch" and hasattr(call.epoch_iterator, "catch_stop_iteration"):
                fit.patches.wrap(call.epoch_iterator, "catch_stop_iteration", self._around_steps)
        self._count = int((has(model, "steps_per_execution") and model.steps_per_execution) or 1)
        in_graph = self._engine == "tensorflow" and self._count > 1
        fit.windows.input_seen = _gives_batches(call.epoch_iterator) and not in_graph
        self._watch_input("train", call.train_data, call.epoch_iterator)

    def is_in_other_run(self) -> bool:
        """Whether the caller works for a run that began within the fit, such as a callback's.

        A loop of the user's that calls the hooks may be left for good, so only its hooks count.
        """
        thread = self._fit.timer.thread
        frame = self._call.frame
        if frame is None:
            runs = runs_within(None)[::-1][self._outer_runs :]
            return bool(runs) and len(self._fit.timer.stack) > 1
        if threading.get_ident() == thread and runs_within(frame) == ["evaluate"] * self._validates:
            return False
        return is_in(thread, frame)

    def epoch_begin(self) -> None:
        """A callback may have compiled the model again since the last epoch."""
        function = getattr(self._model, "train_function", None)
        if self.marks_steps and function is not None and not self._fit.patches.is_under(function):
            self._fit.patches.wrap(self._model, "train_function", partial(self._step, "train"))

    def validation_begin(self) -> None:
        """Wrapped for this pass only: a callback's own `evaluate` is that callback's time."""
        self._time_fetches(None)
        if self.marks_steps and getattr(self._model, "test_function", None) is not None:
            self._validating.wrap(self._model, "test_function", partial(self._step, "validation"))
        iterator = validation_iterator(self._model)
        if iterator is not self._validation_iterator:
            self._validation_iterator = iterator
            self._watch_input("validation", self._call.validation_data, iterator)

    def validation_end(self) -> None:
        self._validating.undo()
        self._time_fetches(None)

    def close_epoch(self, logs: Any) -> None:
        """CSVLogger and History need each key in each epoch, so a missing reading is NaN."""
        self._fit.guard.always(_INPUT, self._time_fetches, None)
        metrics = self._fit.epoch_end()
        if logs is not None:
            self._our_keys.update(metrics)
            logs.update({key: math.nan if v is None else v for key, v in metrics.items()})

    def _on_epoch_end(self, original: Any, epoch: int, logs: Any = None) -> Any:
        if self.is_in_other_run():
            return original(epoch, logs)
        self.close_epoch(logs)
        result = original(epoch, logs)
        self._fit.say_epoch()
        return result

    def _ending(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            self._end_on(error)
            raise

    def _end_on(self, error: BaseException) -> None:
        if error_ends(self._call.frame):
            self._fit.end_on(error)

    def _finish_if_gone(self) -> None:
        if not is_in(self._fit.timer.thread, self._call.frame):
            self._fit.finish(Exception())

    def _watch_input(self, mode: Mode, source: object, iterator: Any) -> None:
        fit = self._fit
        adapter = getattr(iterator, "data_adapter", None)
        if source is not None:
            sizes = {
                "batch_size": getattr(adapter, "batch_size", None),
                "batches": getattr(iterator, "num_batches", None),
            }
            fit.describe_input(mode, lambda: source, **sizes)
        if _gives_batches(iterator):
            starting = fit.timed("epoch-start") if mode == "train" else fit.fetching
            fit.patches.wrap(iterator, "_get_iterator", partial(_Source, self._batches, starting))
            # These start and stop a PyDataset's workers, and call its own hooks.
            for hook in ("on_epoch_begin", "on_epoch_end"):
                if hasattr(adapter, hook):
                    fit.patches.wrap(adapter, hook, starting.around)

    def _step(self, mode: Mode, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        fit = self._fit
        if self._in_step or self.is_in_other_run():
            return function(*args, **kwargs)
        data: Any = args[-1] if args else None
        try:
            self._in_step = True
            if self._engine == "tensorflow" and data is not self._iterator:
                fit.guard.run(_INPUT, self._time_fetches, data)
                fit.windows.input_seen &= _INPUT not in fit.guard.off
            self._batch = data if self._engine == "torch" else None
            fit.step_begin(mode, self._batch)
            result = function(*args, **kwargs)
            if self._saw and not fit.finished:
                self._saw(result)
            batch, self._batch = self._batch, None
            if (
                batch is None and self._iterator is not None and mode == "train"
            ):  # older Keras: in the graph
                fit.windows.input_seen = False
            fit.step_end(batch, len(data) if isinstance(data, list) else self._count)
        except BaseException as error:
            self._end_on(error)
            fit.step_abandon()
            raise
        finally:
            self._in_step = False
        return result

    def _time_fetches(self, iterator: object) -> None:
        """A stand-in for TensorFlow's iterator would take another path through Keras."""
        self._iterating.undo()
        self._iterator = None
        if self._fit.windows.input_seen and hasattr(type(iterator), _FETCHES[0]):
            self._iterator = iterator
            for name in filter(partial(hasattr, iterator), _FETCHES):
                self._iterating.wrap(iterator, name, self._fetch)

    def _fetch(self, get: Callable[[], Any]) -> Any:
        try:
            with self._fit.fetching:
                self._batch = batch = get()
        except BaseException as error:
            self._end_on(error)
            raise
        return batch

    def _batches(self, starting: PhaseContext, get: Callable[[], Any]) -> Iterator[Any]:
        with starting:
            batches: Iterator[Any] = self._ending(lambda: iter(get()))
        if self._engine == "tensorflow":  # the step function fetches
            return batches
        return _Batches(partial(self._fetch, batches.__next__))

    def _evaluate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`fit` passes this keyword for its validation, and a callback that evaluates does not."""
        if not kwargs.get("_use_cached_eval_dataset") or self.is_in_other_run():
            return original(*args, **kwargs)
        self._validates = True
        try:
            return self._ending(original, *args, **kwargs)
        finally:
            self._validates = False
            # An error that the user caught has skipped `on_test_end`.
            if self._fit.timer.mode == "validation" and not self._fit.finished:
                self.validation_end()
                self._fit.validation_end()

    @contextmanager
    def _around_steps(self, original: Callable[[], Any]) -> Iterator[None]:
        """On TensorFlow and JAX an epoch's steps run in this context, so Ctrl-C passes it."""
        try:
            with original():
                yield
        except BaseException as error:
            self._fit.finish(error)
            raise


class _Source:
    """What Keras calls `iter` on at the start of an epoch."""

    def __init__(self, start: Callable[..., Iterator[Any]], *args: Any) -> None:
        self._start = start
        self._args = args

    def __iter__(self) -> Iterator[Any]:
        return self._start(*self._args)


class _Batches:
    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        return self._fetch()
