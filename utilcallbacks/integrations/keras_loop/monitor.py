"""The monitor for a hand-written loop over Keras models."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal, TypeVar

from typing_extensions import override

from ...monitor.base import NewRun
from ...monitor.options import suggests_options
from ...outputs.console import Console
from ..passes.batches import Batches
from ..passes.block import BlockMonitor
from .graphs import GraphBatches, can_enter_graph

if TYPE_CHECKING:
    from keras import Model, Optimizer

    from .loop import KerasHandLoop

_Batch = TypeVar("_Batch")


class LoopMonitor(BlockMonitor):
    """Logs whether your own loop over a Keras model runs on the GPU, and what slows it down.

    Put the loop in a `with` block, and wrap the data that it iterates over. Each block is one run,
    and prints its verdict as it ends. The step can use a `GradientTape`, eagerly or in a
    `tf.function`, `train_on_batch`, or a jitted `stateless_call`.

    The log, the metrics, the errors and the options that are not listed here are the same as for
    `GPUMonitor`.

    Example:
        ```python
        from utilcallbacks.keras import LoopMonitor

        with LoopMonitor(model, optimizer) as monitor:
            for _ in range(epochs):
                for x, y in monitor.epoch(train_data):
                    train_step(x, y)
                for x, y in monitor.validation(validation_data):
                    test_step(x, y)
        assert monitor.report.verdict.ran_on == "gpu"
        ```

    Args:
        model: A Keras model, or a list of them.
        optimizer: A Keras optimizer, or a list of them, whose state is then checked too. You need
            not pass one that the model was compiled with.
        log: A function such as `wandb.log`, which is called with the metrics, as a dict of floats,
            after each epoch and with each progress line.
    """

    _imports = ("integrations.keras_loop.loop",)

    @suggests_options
    def __init__(
        self,
        model: "Model | Sequence[Model]",
        optimizer: "Optimizer | Sequence[Optimizer] | None" = None,
        *,
        log: Callable[[dict[str, float]], object] | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        ignore: str | Iterable[str] = (),
        fail_on: str | Iterable[str] = (),
        metrics: Literal["core", "all", "none"] = "core",
        trace_ops: bool = True,
        sample_interval: float = 0.2,
        report_interval: float = 300,
        stall_timeout: float | None = None,
        verbose: bool = True,
        name: str | None = None,
    ) -> None:
        from .models import Models

        self._set_up(
            log=log,
            output_dir=output_dir,
            ignore=ignore,
            fail_on=fail_on,
            metrics=metrics,
            trace_ops=trace_ops,
            sample_interval=sample_interval,
            report_interval=report_interval,
            stall_timeout=stall_timeout,
            verbose=verbose,
            name=name,
        )
        self._models = Models(model, optimizer)
        self._has_logged_graph = False

    @override
    def epoch(self, loader: Iterable[_Batch]) -> Batches[_Batch]:
        return self._wrap(loader, validation=False)

    @override
    def validation(self, loader: Iterable[_Batch]) -> Batches[_Batch]:
        return self._wrap(loader, validation=True)

    def _wrap(self, loader: Iterable[_Batch], validation: bool) -> Batches[_Batch]:
        return (GraphBatches if can_enter_graph(loader) else Batches)(self, loader, validation)

    def _note_data_in_graph(self) -> None:
        if not self._has_logged_graph:
            self._has_logged_graph = True
            Console().log(
                "wrapped data is iterated inside a tf.function, where its steps are not seen. Wrap "
                "the loop that calls that function, as in monitor.epoch(range(steps))"
            )

    @override
    def _follow(self, new_run: NewRun) -> "KerasHandLoop":
        from .loop import KerasHandLoop

        return KerasHandLoop(self._models, new_run)

    @override
    def _release(self) -> None:
        self._models.release()
