"""The base of the engines whose backend trains only through Keras."""

from collections.abc import Callable, Sequence
from typing import Any

from typing_extensions import override

from ...records.base import Mode
from ...records.events import Task
from ...records.setup import Pipeline, Settings
from ...runtime.sites import Sources
from ..base import Engine
from ..pools import other_pools
from .settings import slow_settings

# Describes any source of batches that Keras takes, and gives None for anything else. An engine is
# given one, because the source may belong to another framework than its own.
DescribeInput = Callable[[Mode, object], Pipeline | None]


class KerasEngine(Engine):
    """Answers what the TensorFlow and JAX engines both read from the Keras model."""

    def __init__(
        self,
        model: Any,
        task: Task,
        sources: Sources,
        describe_input: DescribeInput,
        optimizers: Sequence[Any] = (),
    ) -> None:
        self._model = model
        self._optimizers = optimizers  # that the model does not hold
        self._task = task
        self._sources = sources
        self._describe_input = describe_input

    @override
    def settings(self) -> Settings:
        return Settings(slow_settings(self._model), other_pools(self.name))

    @override
    def pipeline(self, mode: Mode, source: object) -> Pipeline:
        return self._describe_input(mode, source) or Pipeline(mode, "other")
