"""Adapts Keras 2's input, which `fit`'s arguments set up and a data handler holds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...records.setup import Pipeline
from ...runtime.weak import WeakKeys
from . import private


class Keras2Source(NamedTuple):
    """A source of batches, with the arguments of `fit` that say how to read it."""

    source: Any
    workers: int
    processes: bool

    @classmethod
    def of(cls, source: Any, arguments: Mapping[str, Any]) -> "Keras2Source | None":
        """Pair `source` with the arguments of `fit`. Return None if there is no source."""
        workers = arguments.get("workers")
        processes = arguments.get("use_multiprocessing")
        return None if source is None else cls(source, workers or 0, bool(processes))

    def adjust(self, pipeline: Pipeline) -> Pipeline:
        """Correct a `Pipeline` that was described as if Keras 3 were to read the source."""
        if pipeline.kind == "generator":  # it is read ahead on a thread, and cannot be shared out
            return replace(pipeline, workers=None)
        if pipeline.kind != "pydataset":
            return pipeline
        return replace(pipeline, kind="sequence", workers=self.workers, processes=self.processes)


class EpochIterator:
    """Gives a data handler's sizes under the names that Keras 3's iterator has."""

    def __init__(self, handler: Any) -> None:
        self.num_batches = getattr(handler, "inferred_steps", None)
        self.batch_size = private.handler_batch_size(handler)

    @property
    def data_adapter(self) -> "EpochIterator":
        return self


_ITERATORS: WeakKeys[EpochIterator] = WeakKeys()


def epoch_iterator(handler: Any) -> EpochIterator | None:
    """Return the `EpochIterator` of a handler, which is the same object in each call."""
    return None if handler is None else _ITERATORS.setdefault(handler, EpochIterator(handler))
