"""Follows a Keras `fit`, `evaluate` or `predict` by wrapping its step functions and its iterators.

A hook at the end of a batch would turn async dispatch off for every callback, so there is none.
"""

import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from numbers import Integral
from typing import Any

from msgspec.structs import replace

from ...distributed.job import Job
from ...engines.base import Engine
from ...engines.for_keras import create_engine, create_loop_engine
from ...engines.keras_backend import backend_of
from ...engines.keras_model.steps import function_name
from ...monitor.base import NewRun
from ...monitor.run_monitor import PhaseContext, RunMonitor
from ...records.base import Mode
from ...records.events import Task
from ...records.setup import CACHE_FILL, PASS_START
from ...runtime.attributes import has
from ...runtime.guard import Part
from ...runtime.sites import Sources
from ...runtime.threads import is_on_stack
from .cache_fill import CacheFill
from .frames import RunCall, error_ends, find_call, runs_within, validation_iterator
from .framework import FRAMEWORK, HAND_LOOP
from .loggers import CallbackLoggers
from .siblings import time_callbacks

# Keras calls the first, and `next` in a step function of the user's calls the second.
_FETCHES = ("get_next_as_optional", "_next_internal")
_END_HOOKS = {"evaluate": "on_test_end", "predict": "on_predict_end"}


def _gives_batches(iterator: Any) -> bool:
    """Whether an epoch's batches come from a call that can be wrapped. In Keras 3.0 they do not."""
    get = getattr(iterator, "_get_iterator", None)
    return get is not None and not inspect.signature(get).parameters


def find_job(model: Any, engine: Any) -> Job | None:
    """Only torch runs a Keras fit in several processes that can talk through a store."""
    if backend_of(model) != "torch":
        return None
    from ...distributed.torch import find_job as find_torch_job

    return find_torch_job(engine.modules, engine.current_device)


def time_saving(run: RunMonitor, model: Any) -> None:
    """Times the model's own calls that write a checkpoint, until the run ends."""
    patches = run.patches()
    for name in ("save", "save_weights"):
        patches.wrap(model, name, run.phase("checkpoint", name=f"model.{name}").around)


class KerasLoop:
    """Tells a `RunMonitor` of a Keras fit's steps, and times its input and its callbacks.

    Keras has no hook for an exception, so each wrapper ends the fit when one passes uncaught.

    Attributes:
        sees_steps: whether it sees each step begin and end. If not, the callback's hooks say so.
        closes_epochs: the same for the end of an epoch.
    """

    def __init__(self, model: Any, task: Task, new_run: NewRun) -> None:
        sources = Sources(model)
        # Outside Keras's own calls, it is a loop of the user's that calls the hooks.
        is_by_hand = not runs_within(None)
        self._engine: Engine = (
            create_loop_engine(model, (), sources)
            if is_by_hand
            else create_engine(model, task, sources)
        )
        self.run = new_run(
            framework=(HAND_LOOP if is_by_hand else FRAMEWORK).name,
            engine=self._engine,
            sources=sources,
            task=task,
            find_job=partial(find_job, model, self._engine),
        )
        self.sees_steps = False
        self.closes_epochs = False
        self._light = self.run.light_steps()
        self._model = model
        self._task = task
        self._call = RunCall(None, None)
        self._thread = threading.get_ident()
        self._fetching: PhaseContext | CacheFill = self.run.fetching()
        self._cache_fills: dict[Mode, CacheFill] = {}  # that are yet to end
        self._validation_patches = self.run.patches()
        self._iterator_patches = self.run.patches()
        self._patches = self.run.patches()
        self._times_input = True
        # TensorFlow's `predict` takes batches from the iterator itself, and passes on a list.
        self._step_fetches_batch = self._engine.step_fetches_batch and task != "predict"
        self._iterator: object = None  # TensorFlow's, while its fetches are timed
        self._validation_iterator: object = None
        self._batch: object = None
        self._batches_in_step = 1
        self._outer_runs = len(runs_within(None))  # those around the hooks, `fit` included
        self._in_step = False
        self._validates = False
        self._our_keys: set[str] = set()

    def attach(self, monitor: object) -> None:
        """Patches the model, the data and the other callbacks. Call it from the first hook."""
        model = self._model
        wrap = self._patches.wrap
        guarded = self._call_and_finish_on_error
        self._call = call = find_call(self._task, monitor, model)
        if call.callback_list is not None:
            time_callbacks(self.run, call.callback_list.callbacks, guarded, self._our_keys)
            self._follow_callbacks(call.callback_list)
        time_saving(self.run, model)
        if call.frame is not None:
            self.run.finish_when(self._fit_has_returned)
            self.sees_steps = True
            self.run.allow_light_mode(self._fetch)
            if self._task == "fit":
                wrap(model, "evaluate", self._evaluate)
            wrap(model, "reset_metrics", guarded)
            catches = hasattr(call.epoch_iterator, "catch_stop_iteration")
            if catches and not self._engine.step_takes_batch:
                wrap(call.epoch_iterator, "catch_stop_iteration", self._around_steps)
        if has(model, "steps_per_execution"):
            self._batches_in_step = int(model.steps_per_execution or 1)
        fetches_in_graph = self._step_fetches_batch and self._batches_in_step > 1
        if fetches_in_graph or not _gives_batches(call.epoch_iterator):
            self._stop_timing_input()
        self._watch_input("train", call.data, call.epoch_iterator)
        self._fetch_for("train")

    def _follow_callbacks(self, callback_list: Any) -> None:
        """Takes over the hook that ends an epoch, so that the monitor's place does not matter."""
        wrap = self._patches.wrap
        if self._task == "fit":
            wrap(callback_list, "on_epoch_end", self._on_epoch_end)
            for hook in ("on_epoch_begin", "on_epoch_end"):
                wrap(callback_list, hook, self._call_and_finish_on_error)
            loggers = self.run.attempt(
                Part.LOGGERS, CallbackLoggers, callback_list.callbacks, self.run
            )
            if loggers:
                self.run.send_to(loggers)
        else:
            wrap(callback_list, _END_HOOKS[self._task], self._on_pass_end)
        self.closes_epochs = True

    def release(self) -> None:
        """Lets go of the fit's data, once it has ended.

        The monitor's objects are freed only by a full garbage collection. Until then, `fit`'s frame
        would keep the user's arrays, and each iterator its threads and buffers.
        """
        self._call = RunCall(None, None)
        self._iterator = None
        self._validation_iterator = None
        self._batch = None

    def is_under_way(self) -> bool:
        """Whether its call has yet to return. Of a loop of the user's, that is never known."""
        return self._call.frame is None or not self._fit_has_returned()

    def is_in_other_run(self) -> bool:
        """Whether the caller works for a run that began within the fit, such as a callback's.

        A loop of the user's that calls the hooks may be left for good, so only its hooks count.
        """
        frame = self._call.frame
        if frame is None:
            return len(runs_within(None)) > self._outer_runs and self.run.in_phase()
        own_runs = ["evaluate"] if self._validates else []
        if threading.get_ident() == self._thread and runs_within(frame) == own_runs:
            return False
        return is_on_stack(self._thread, frame)

    def epoch_begin(self) -> None:
        """Wraps the step function, anew if a callback has compiled the model again."""
        owner, name = self._model, function_name(self._task, "train")
        if self._call.step_runner is not None:
            owner, name = self._call.step_runner, "_function"
        function = getattr(owner, name, None)
        if self.sees_steps and function is not None and not self._patches.is_under(function):
            self._patches.wrap(owner, name, partial(self._step, "train"))

    def validation_begin(self) -> None:
        """Wraps the test function for this pass only: a callback's `evaluate` is its own time."""
        self._time_fetches(None)
        if self.sees_steps and getattr(self._model, "test_function", None) is not None:
            step = partial(self._step, "validation")
            self._validation_patches.wrap(self._model, "test_function", step)
        iterator = validation_iterator(self._model)
        if iterator is not self._validation_iterator:
            self._validation_iterator = iterator
            self._watch_input("validation", self._call.validation_data, iterator)
        self._fetch_for("validation")

    def validation_end(self) -> None:
        self._validation_patches.undo()
        self._cache_fills.pop("validation", None)
        self._fetch_for("train")
        self._time_fetches(None)

    def close_epoch(self, logs: Any) -> None:
        """Adds the metrics to `logs`. A missing one is NaN, as CSVLogger needs every key."""
        self.run.clean_up(Part.INPUT_TIMING, self._time_fetches, None)
        if (fill := self._cache_fills.get("train")) and not fill.knows_its_end:
            self._end_cache_fill("train")
        metrics = self.run.epoch_end()
        if logs is not None:
            if not self._our_keys:  # a key that came later would have a shorter list in History
                self._our_keys.update(metrics)
            ours = {key: value for key, value in metrics.items() if key in self._our_keys}
            logs.update({key: math.nan if v is None else v for key, v in ours.items()})

    def _on_epoch_end(self, original: Any, epoch: int, logs: Any = None) -> Any:
        """Runs around the whole list's hook, so that every callback sees the metrics."""
        if self.is_in_other_run():
            return original(epoch, logs)
        self.close_epoch(logs)
        result = original(epoch, logs)
        self.run.log_epoch()
        return result

    def _on_pass_end(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Ends `evaluate` or `predict` after the whole list's hook, so below the progress bar."""
        result = self._call_and_finish_on_error(original, *args, **kwargs)
        if not self.is_in_other_run():
            self.run.finish()
        return result

    def _call_and_finish_on_error(
        self, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            self._finish_if_uncaught(error)
            raise

    def _fit_has_returned(self) -> bool:
        return not is_on_stack(self._thread, self._call.frame)

    def _finish_if_uncaught(self, error: BaseException) -> None:
        if error_ends(self._call.frame):
            self.run.finish_on(error)

    def _stop_timing_input(self) -> None:
        self._times_input = False
        self.run.input_is_not_timed()

    def _watch_input(self, mode: Mode, source: object, iterator: Any) -> None:
        """Describes the data of a mode, and times the start of each pass over it."""
        adapter = getattr(iterator, "data_adapter", None)
        if source is not None:
            epochs, steps = self._plan(mode)
            self.run.describe_input(
                mode,
                lambda: source,
                batch_size=getattr(adapter, "batch_size", None),
                batches=getattr(iterator, "num_batches", None),
                planned_epochs=epochs,
                planned_steps=steps,
            )
            if has(source, "element_spec"):
                self.run.attempt(Part.PIPELINE, self._expect_cache_fill, mode, source)
        if _gives_batches(iterator):
            starting = self.run.phase("epoch-start")
            if mode == "validation":
                starting = self.run.phase("input", mode, name=PASS_START)
            self._patches.wrap(iterator, "_get_iterator", partial(_Source, self._batches, starting))
            # These start and stop a PyDataset's workers, and call its own hooks.
            for hook in ("on_epoch_begin", "on_epoch_end"):
                if hasattr(adapter, hook):
                    self._patches.wrap(adapter, hook, starting.around)

    def _plan(self, mode: Mode) -> tuple[int | None, int | None]:
        """How many epochs or validations the call asks for, and the steps that it sets for each."""
        names = self._call.frame.f_locals if self._call.frame else {}

        def count(name: str) -> int | None:
            value = names.get(name)
            return int(value) if isinstance(value, Integral) and int(value) > 0 else None

        if self._task != "fit":
            return 1, count("steps")
        epochs = max((count("epochs") or 0) - (count("initial_epoch") or 0), 0)
        if mode == "train":
            return epochs or None, count("steps_per_epoch")
        return epochs // (count("validation_freq") or 1) or None, count("validation_steps")

    def _expect_cache_fill(self, mode: Mode, source: object) -> None:
        """Sets the first pass apart, if it fills a cache that a later pass will read."""
        epochs, steps = self._plan(mode)
        pipeline = replace(self._engine.pipeline(mode, source), planned_steps=steps)
        if pipeline.cache == "filled" and (pipeline.passes(epochs) or 1) > 1:
            phase = self.run.phase("input", mode, name=CACHE_FILL)
            on_filled = partial(self._end_cache_fill, mode)
            self._cache_fills[mode] = CacheFill(phase, pipeline.pass_batches, on_filled)

    def _end_cache_fill(self, mode: Mode) -> None:
        self._cache_fills.pop(mode, None)
        self._fetch_for(mode)

    def _fetch_for(self, mode: Mode) -> None:
        self._fetching = self._cache_fills.get(mode) or self.run.fetching()

    def _step(self, mode: Mode, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs around the model's step function."""
        is_called_by_fit = sys._getframe(1) is self._call.frame
        if self._in_step or (not is_called_by_fit and self.is_in_other_run()):
            return function(*args, **kwargs)
        run = self.run
        light = self._light
        engine = self._engine
        data: Any = args[-1] if args else None
        try:
            self._in_step = True
            timed = data if self._times_input else None
            is_new_iterator = self._step_fetches_batch and timed is not self._iterator
            if is_new_iterator and not run.attempt(Part.INPUT_TIMING, self._time_fetches, data):
                self._stop_timing_input()
            takes_batch = engine.step_takes_batch or isinstance(data, list)
            self._batch = data if takes_batch else None
            if not light.is_on:
                run.step_begin(mode, self._batch)
            result = function(*args, **kwargs)
            if engine.step_returns_state and (light.is_on or run.is_running()):
                engine.result = result
            batch, self._batch = self._batch, None
            if batch is None and self._iterator is not None and mode == "train":
                self._stop_timing_input()  # an older Keras fetches within the graph
            end_step = light.count if light.is_on else run.step_end
            end_step(batch, len(data) if isinstance(data, list) else self._batches_in_step)
        except BaseException as error:
            self._finish_if_uncaught(error)
            run.step_abandon()
            raise
        finally:
            self._in_step = False
        return result

    def _time_fetches(self, iterator: object) -> bool:
        """Times this TensorFlow iterator's fetches, in place of the last one's.

        It is patched, since a stand-in for it would take another path through Keras. The result is
        always True, which tells success from the guard's None.
        """
        self._iterator_patches.undo()
        self._iterator = None
        if self._times_input and hasattr(type(iterator), _FETCHES[0]):
            self._iterator = iterator
            for name in _FETCHES:
                if hasattr(iterator, name):
                    self._iterator_patches.wrap(iterator, name, self._fetch)
        return True

    def _fetch(self, get: Callable[[], Any]) -> Any:
        try:
            if self._light.is_on and "train" not in self._cache_fills:
                self._batch = batch = get()
            else:
                with self._fetching:
                    self._batch = batch = get()
        except BaseException as error:
            self._finish_if_uncaught(error)
            raise
        return batch

    def _batches(self, starting: PhaseContext, get: Callable[[], Any]) -> Iterator[Any]:
        with starting:
            batches: Iterator[Any] = self._call_and_finish_on_error(lambda: iter(get()))
        if self._engine.step_fetches_batch:
            if self._task == "predict":
                self.run.attempt(Part.INPUT_TIMING, self._time_fetches, batches)
            return batches
        return map(self._fetch, repeat(batches.__next__))

    def _evaluate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs around `evaluate`. Only the fit's own validation passes the keyword below."""
        if not kwargs.get("_use_cached_eval_dataset") or self.is_in_other_run():
            return original(*args, **kwargs)
        self._validates = True
        try:
            return self._call_and_finish_on_error(original, *args, **kwargs)
        finally:
            self._validates = False
            # An error that the user caught has skipped `on_test_end`.
            if self.run.mode() == "validation" and self.run.is_running():
                self.validation_end()
                self.run.validation_end()

    @contextmanager
    def _around_steps(self, original: Callable[[], Any]) -> Iterator[None]:
        """Runs around an epoch's steps on TensorFlow and JAX, and so sees a Ctrl-C among them."""
        try:
            with original():
                yield
        except BaseException as error:
            self.run.finish(error)
            raise


class _Source:
    """What Keras calls `iter` on at the start of an epoch."""

    def __init__(self, start: Callable[..., Iterator[Any]], *args: Any) -> None:
        self._start = start
        self._args = args

    def __iter__(self) -> Iterator[Any]:
        return self._start(*self._args)
