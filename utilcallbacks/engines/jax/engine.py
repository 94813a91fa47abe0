"""JAX's view of a Keras model."""

from collections.abc import Callable
from typing import Any

import jax
from msgspec.structs import replace

from ...records.base import Mode
from ...records.environment import Build
from ...records.placement import Allocator, Device, Placement
from ...records.setup import Compile, Pipeline, Settings
from ...runtime.sites import Sources
from .. import keras_model
from ..base import DeviceStream, Engine, Tracer
from ..pools import other_pools
from . import build
from .compiles import Compiles
from .devices import allocator, describe, find, locate
from .tracer import StepTracer

_ON_CPU = keras_model.Location(())


class JaxEngine(Engine):
    name = "jax"

    def __init__(self, model: Any, sources: Sources) -> None:
        self._model = model
        self._sources = sources
        self._result: Any = None
        self._placement: Placement | None = None
        self._anchor: str | None = None  # the layer whose arrays draw the step to the CPU
        self._devices: list[Any] = []
        self._compiles = Compiles()

    def note_result(self, result: object) -> None:
        """Take the logs and state that a step returned. Keras holds the same until the next."""
        self._result = result

    saw = note_result

    def build(self) -> Build:
        found = build.read()
        if self._anchor is None:
            return found
        return replace(found, pinned_by=f"committing the state of {self._anchor} to the CPU")

    def placement(self) -> Placement | None:
        live = self._live_arrays()
        tied_to_gpu = []

        def where(variable: Any) -> keras_model.Location | None:
            array = keras_model.stored_value(variable)
            array = live.get(id(variable)) if array is None else array
            location = None if array is None else locate(array)
            if location and location.devices and getattr(array, "committed", False):
                tied_to_gpu.append(variable)
            return location

        found = keras_model.placement(self._model, where)
        strays = [stray for stray in found.strays if not stray.offloaded] if found else []
        if strays and not tied_to_gpu:
            # A step runs where its committed arguments are, and takes the others there.
            self._anchor = strays[0].layer
            found = keras_model.placement(self._model, lambda v: where(v) and _ON_CPU)
        # During the first step neither the variables nor a result has the arrays.
        self._placement = found or self._placement
        return self._placement

    def _live_arrays(self) -> dict[int, Any]:
        """Each variable's array in the latest state. Keras empties the variables for an epoch."""
        if self._result is None:
            return {}
        model = self._model
        state = self._result[1]
        groups = [model.trainable_variables, model.non_trainable_variables]
        if len(state) == 4:  # a test step's has no optimizer state
            groups.append(getattr(model.optimizer, "variables", ()))
        return {
            id(variable): array
            for variables, arrays in zip(groups, state, strict=False)
            for variable, array in zip(variables, arrays, strict=False)
        }

    def devices(self, labels: tuple[str, ...]) -> tuple[Device, ...]:
        self._devices = find(labels)
        return tuple(map(describe, self._devices))

    def allocator(self) -> Allocator | None:
        return allocator(self._devices)

    def queue(self) -> DeviceStream:
        return _Queue(lambda: self._result)

    def tracer(self) -> Tracer:
        return StepTracer(self._model, self._sources, self.placement)

    def settings(self) -> Settings:
        return Settings(keras_model.slow_settings(self._model), other_pools(self.name))

    def pipeline(self, mode: Mode, source: object) -> Pipeline:
        return keras_model.pipeline(mode, source, self._sources) or Pipeline(mode, "other")

    def compiled(self, mode: Mode, batch: object) -> Compile | None:
        return self._compiles.since_last(mode, batch)

    def is_out_of_memory(self, error: BaseException) -> bool:
        # JAX raises XLA's status as a runtime error or, from a cached call, as a ValueError.
        text = str(error)
        exhausted = isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in text
        return exhausted and any(sign in text.lower() for sign in ("memory", "allocat"))

    def close(self) -> None:
        self._result = None
        self._compiles.close()


class _Queue(DeviceStream):
    """A step is one program, so the device has run dry once the latest step's loss is there."""

    def __init__(self, latest: Callable[[], Any]) -> None:
        self._latest = latest

    def is_empty(self) -> bool | None:
        result = self._latest()
        # Only the logs: the state is donated to the next step, at any moment.
        for value in jax.tree_util.tree_leaves(result[0]) if result else ():
            if isinstance(value, jax.Array) and not value.is_deleted():
                return bool(value.is_ready())
        return None

    def watcher(self) -> Callable[[], bool | None]:
        return self.is_empty
