"""The engine for a Keras model on JAX."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from typing_extensions import override

from ...records.base import Mode
from ...records.environment import Build
from ...records.events import Task
from ...records.placement import Allocator, Device, Placement
from ...records.setup import Compile
from ...runtime.sites import Sources
from .. import keras_model
from ..base import DeviceStream, Tracer
from . import build
from .compiles import Compiles
from .devices import allocator, describe, find, locate
from .stream import ArrayStream
from .tracer import StepTracer

_ON_CPU = keras_model.Location(())


class JaxEngine(keras_model.KerasEngine):
    """Answers for a Keras model whose backend is JAX."""

    name = "jax"
    # That keeps nothing alive for longer: Keras holds the same objects until the next step.
    step_returns_state = True
    cap_setting = "XLA_PYTHON_CLIENT_MEM_FRACTION"

    def __init__(
        self,
        model: Any,
        task: Task,
        sources: Sources,
        describe_input: keras_model.DescribeInput,
        optimizers: Sequence[Any] = (),
    ) -> None:
        super().__init__(model, task, sources, describe_input, optimizers)
        self._placement: Placement | None = None
        self._cpu_layer: str | None = None  # the layer whose arrays pull the step to the CPU
        self._devices: list[Any] = []
        self._compiles = Compiles()

    @override
    def build(self) -> Build:
        found = build.read()
        if self._cpu_layer is None:
            return found
        return replace(found, pinned_by=f"committing the state of {self._cpu_layer} to the CPU")

    @override
    def placement(self) -> Placement | None:
        live = self._live_arrays()
        committed_to_gpu = []

        def locate_variable(variable: Any) -> keras_model.Location | None:
            array = keras_model.stored_value(variable)
            array = live.get(id(variable)) if array is None else array
            location = None if array is None else locate(array)
            if location and location.devices and getattr(array, "committed", False):
                committed_to_gpu.append(variable)
            return location

        found = keras_model.placement(self._model, locate_variable, self._optimizers)
        strays = [stray for stray in found.strays if not stray.offloaded] if found else []
        if strays and not committed_to_gpu:
            # A step runs where its committed arguments are, and takes the others there.
            self._cpu_layer = strays[0].layer
            found = keras_model.placement(
                self._model, lambda v: locate_variable(v) and _ON_CPU, self._optimizers
            )
        # During the first step neither the variables nor a result has the arrays.
        self._placement = found or self._placement
        return self._placement

    def _live_arrays(self) -> dict[int, Any]:
        """Map each variable's `id` to its array in the latest step's state.

        Keras empties the variables themselves for the length of an epoch.
        """
        if self.result is None:
            return {}
        model = self._model
        state = self.result[1]
        if not (isinstance(state, tuple) and all(isinstance(part, list) for part in state)):
            return {}  # an older Keras's `predict` returns only the non-trainable variables
        groups = [model.trainable_variables, model.non_trainable_variables]
        if len(state) == 4:  # a test step's has no optimizer state
            groups.append(getattr(model.optimizer, "variables", ()))
        return {
            id(variable): array
            for variables, arrays in zip(groups, state, strict=False)
            for variable, array in zip(variables, arrays, strict=False)
        }

    @override
    def devices(self, labels: tuple[str, ...]) -> tuple[Device, ...]:
        self._devices = find(labels)
        return tuple(map(describe, self._devices))

    @override
    def allocator(self) -> Allocator | None:
        return allocator(self._devices)

    @override
    def stream(self) -> DeviceStream:
        return ArrayStream()

    @override
    def tracer(self) -> Tracer:
        return StepTracer(self._model, self._task, self._sources, self.placement)

    @override
    def compiled(self, mode: Mode, batch: object) -> Compile | None:
        return self._compiles.since_last(mode, batch)

    @override
    def is_out_of_memory(self, error: BaseException) -> bool:
        # JAX raises XLA's status as a runtime error or, from a cached call, as a ValueError.
        text = str(error)
        exhausted = isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in text
        return exhausted and any(sign in text.lower() for sign in ("memory", "allocat"))

    @override
    def close(self) -> None:
        self.result = None
        self._compiles.close()
