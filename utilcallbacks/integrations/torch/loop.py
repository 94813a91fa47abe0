"""Adds what torch can tell to the passes of a hand-written loop."""

from functools import partial

from typing_extensions import override

from ...distributed.torch import find_job
from ...engines.torch.engine import TorchEngine
from ...monitor.base import NewRun
from ...runtime.guard import Part
from ...runtime.sites import Sources
from ..passes.loop import Pass, PassLoop
from .checkpoints import Checkpoints
from .framework import FRAMEWORK
from .models import Models
from .pass_kind import PassKind
from .private import graph_nodes
from .transfers import Transfers


class HandLoop(PassLoop):
    """Follows a torch loop: it also times uploads and checkpoints, and recognizes validation."""

    def __init__(self, models: Models, new_run: NewRun) -> None:
        sources = Sources(*models.modules)
        engine = TorchEngine([models.as_one()], models.optimizers, sources)
        run = new_run(
            framework=FRAMEWORK.name,
            engine=engine,
            sources=sources,
            find_job=partial(find_job, engine.modules, engine.current_device),
        )
        super().__init__(run)
        self._kind = PassKind(models.modules, has_optimizer=bool(models.optimizers))
        self._transfers = Transfers(run, models.compiled)
        self._graph_nodes: int | None = None  # when the open step began

    @override
    def start(self) -> None:
        self._attempt(Checkpoints(self._run, self._is_watched).attach)
        super().start()

    @override
    def close(self, failed: bool) -> None:
        self._run.clean_up(Part.LOOP_TIMING, self._transfers.release)
        super().close(failed)

    @override
    def _may_stand_still(self) -> bool:
        return super()._may_stand_still() or self._kind.has_turned_to_eval

    @override
    def _validates(self, current: Pass) -> bool:
        return bool(self._attempt(self._kind.validates, current.loader))

    @override
    def _guessed_wrong(self) -> bool:
        return bool(self._attempt(self._kind.guessed_wrong))

    @override
    def _before_step(self, current: Pass, batch: object) -> None:
        self._attempt(self._transfers.watch, batch, not current.batches)
        self._graph_nodes = graph_nodes()

    @override
    def _after_step(self, current: Pass) -> None:
        self._run.clean_up(Part.LOOP_TIMING, self._transfers.release)
        if current.batches == 1 and current.mode == "train":
            self._attempt(self._kind.note_training, current.loader)

    @override
    def _step_is_empty(self) -> bool:
        return self._graph_nodes is not None and self._graph_nodes == graph_nodes()
