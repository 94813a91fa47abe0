"""The engine for a Keras model on TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from typing_extensions import override

from ...records.base import Mode
from ...records.environment import Build
from ...records.events import Task
from ...records.placement import Allocator, Device, Placement
from ...records.setup import Compile, Pipeline
from ...runtime.patches import Patches
from ...runtime.sites import Sources
from .. import keras_model
from ..base import ResetListener, Tracer
from ..keras_model.keras_2 import Keras2Source
from . import build, private
from .compiles import Compiles
from .devices import Gpus, locate, peak_counters
from .pipeline import describe
from .tracer import StepTracer


class TensorFlowEngine(keras_model.KerasEngine):
    """Answers for a Keras 2 or Keras 3 model whose backend is TensorFlow."""

    name = "tensorflow"
    step_fetches_batch = True
    cap_setting = "the memory_limit of tf.config.LogicalDeviceConfiguration"

    def __init__(
        self,
        model: Any,
        task: Task,
        sources: Sources,
        describe_input: keras_model.DescribeInput,
        optimizers: Sequence[Any] = (),
    ) -> None:
        super().__init__(model, task, sources, describe_input, optimizers)
        # The first step makes the rest of the weights. Until then, a lone pretrained layer on the
        # CPU would pass for the whole model.
        self._unbuilt = not model.built
        self._gpus: Gpus | None = None
        self._compiles = Compiles(model, task)
        self._patches = Patches()

    @override
    def build(self) -> Build:
        return build.read()

    @override
    def placement(self) -> Placement | None:
        unbuilt, self._unbuilt = self._unbuilt, False
        return None if unbuilt else keras_model.placement(self._model, locate, self._optimizers)

    @override
    def devices(self, labels: tuple[str, ...]) -> tuple[Device, ...]:
        self._gpus = Gpus(labels)  # they hold weights, so the runtime has started
        return self._gpus.describe()

    @override
    def allocator(self) -> Allocator | None:
        return self._gpus.allocator() if self._gpus else None

    @override
    def peak_counters(self) -> Mapping[str, int]:
        return peak_counters() if self._unbuilt else {}

    @override
    def watch_resets(self, listener: ResetListener) -> None:
        private.watch_resets(listener.around, self._patches)

    @override
    def tracer(self) -> Tracer:
        return StepTracer(self._model, self._task, self._sources, self.placement)

    @override
    def pipeline(self, mode: Mode, source: object) -> Pipeline:
        if isinstance(source, Keras2Source):
            return source.adjust(self.pipeline(mode, source.source))
        if isinstance(source, tf.data.Dataset | tf.distribute.DistributedDataset):
            return describe(mode, source, self._sources)
        return super().pipeline(mode, source)

    @override
    def compiled(self, mode: Mode, batch: object) -> Compile | None:
        return self._compiles.since_last(mode, batch)

    @override
    def is_out_of_memory(self, error: BaseException) -> bool:
        text = str(error)
        if isinstance(error, tf.errors.ResourceExhaustedError):
            # The same class reports a full disk, too many open files, and the host's memory.
            memory = any(sign in text.lower() for sign in ("oom", "out of memory", "allocat"))
            return memory and not any(f"by allocator {host}" in text for host in ("cpu", "mklcpu"))
        # An upload that finds no room fails with this instead.
        return isinstance(error, tf.errors.InternalError) and "Dst tensor is not init" in text

    @override
    def close(self) -> None:
        self._patches.undo()
