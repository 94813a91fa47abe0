"""Adds what torch can tell to the passes of a hand-written loop."""

import itertools
from functools import partial

from typing_extensions import override

from ...distributed.torch import find_job
from ...engines.torch.engine import TorchEngine
from ...monitor.base import NewRun
from ...records.events import Task
from ...runtime.guard import Part
from ...runtime.sites import Sources
from ..passes.loop import Pass, PassLoop
from .checkpoints import Checkpoints
from .framework import FRAMEWORK
from .loader_uploads import time_loader_uploads
from .models import Live, Models
from .pass_kind import PassKind
from .private import graph_nodes
from .transfers import Transfers


class HandLoop(PassLoop):
    """Follows a torch loop: it also times uploads and checkpoints, and recognizes validation.

    Attributes:
        lacks_input: whether the run began with steps that no loader fed, so its input is not timed.
        has_ever_updated: whether `note_update` has been called.
    """

    def __init__(self, models: Models, new_run: NewRun, task: Task = "fit") -> None:
        self.models = models
        self.lacks_input = False
        self.has_ever_updated = False
        self._updated_in = 0  # the number of the pass with the latest update: a pass has its loader
        self._has_updated_in_step = False
        self._by_updates: Pass | None = None  # a pass with no loader, whose steps are updates
        sources = Sources(*models.modules)
        self._began_on_gpu = models.are_on_gpu
        self._has_left_gpu = False
        modules = Live(lambda: [] if self._has_left_gpu else [models.as_one()])
        optimizers = Live(lambda: [] if self._has_left_gpu else models.optimizers)
        engine = TorchEngine(modules, optimizers, sources)
        run = new_run(
            framework=FRAMEWORK.name,
            engine=engine,
            sources=sources,
            task=task,
            find_job=partial(find_job, engine.modules, engine.current_device),
        )
        super().__init__(run)
        self._kind = PassKind(Live(lambda: models.modules), has_optimizer=bool(models.optimizers))
        self._transfers = Transfers(run, models.compiled)
        self._graph_nodes: int | None = None  # when the open step began

    @override
    def start(self) -> None:
        self._attempt(Checkpoints(self._run, self._is_watched).attach)
        self._attempt(time_loader_uploads, self._run)
        super().start()

    @override
    def close(self, failed: bool) -> None:
        self._run.clean_up(Part.LOOP_TIMING, self._transfers.release)
        # A model that was moved to be saved is not read again.
        if self._began_on_gpu and not failed:
            self._has_left_gpu = bool(self._attempt(lambda: self.models.are_off_gpu))
        super().close(failed)

    # For a loop that was found, in which no loader is wrapped.

    @property
    def is_open(self) -> bool:
        """Whether the run is under way, or has a `FindingError` still to raise."""
        return self._run.is_running() or self._failure is not None

    @property
    def in_step(self) -> bool:
        return self._in_step is not None

    @property
    def in_validation(self) -> bool:
        return self._in_step is not None and self._in_step.mode == "validation"

    @property
    def steps_by_updates(self) -> bool:
        return self._by_updates is not None and self._leading.get("train") is self._by_updates

    @property
    def has_updated_in_pass(self) -> bool:
        """Whether an optimizer has stepped in the open pass over a loader."""
        current = self._in_step
        return bool(current and current.number == self._updated_in) and not self.steps_by_updates

    def note_update(self) -> None:
        self.has_ever_updated = self._has_updated_in_step = True
        self._updated_in = self._in_step.number if self._in_step else 0

    def next_update(self) -> None:
        """Ends a step at an update, and begins the next. May raise `FindingError`."""
        if not self._by_updates or not self.steps_by_updates:
            self._by_updates = Pass((), False, made_at=self.passes_begun, mode="train")
            if not self._run.steps_done("train"):
                self.lacks_input = True
                self._run.input_is_not_timed()
        self.next(self._by_updates, itertools.repeat(None))

    def drop_step(self) -> None:
        """Leaves the open step uncounted, as it has turned out to be another model's."""
        if self._is_watched():
            self._run.step_abandon()
            self._end_step()

    # What torch can tell of passes and steps.

    @override
    def _may_stand_still(self) -> bool:
        may_be_done = self._has_updated_in_step or self.steps_by_updates  # nothing marks the end
        return super()._may_stand_still() or may_be_done or self._kind.has_turned_to_eval

    @override
    def _is_traceable(self, current: Pass) -> bool:
        # An update ends within a range of torch's profiler, which must not outlast one profile
        # and end in the next. So no two steps in a row are traced.
        follows_a_trace = current is self._by_updates and current.batches % 2 == 0
        return super()._is_traceable(current) and not follows_a_trace

    @override
    def _end_validation(self) -> None:
        if "validation" in self._leading:
            self._kind.validation_end()
        super()._end_validation()

    @override
    def _validates(self, current: Pass) -> bool:
        return bool(self._attempt(self._kind.validates, current.loader))

    @override
    def _guessed_wrong(self) -> bool:
        return bool(self._attempt(self._kind.guessed_wrong, not self._step_is_empty()))

    @override
    def _only_evaluated(self) -> bool:
        if self.steps_by_updates:
            return False
        return bool(self._attempt(self._kind.validates_after_all, not self._step_is_empty()))

    @override
    def _before_step(self, current: Pass, batch: object) -> None:
        if not self._light.is_on:
            self._attempt(self._transfers.watch, batch, current.batches == 1)
        self._graph_nodes = graph_nodes()
        self._has_updated_in_step = False

    @override
    def _after_step(self, current: Pass) -> None:
        self._run.clean_up(Part.LOOP_TIMING, self._transfers.release)
        if current.batches == 1 and current.mode == "train":
            self._attempt(self._kind.note_training, current.loader)

    @override
    def _step_is_empty(self) -> bool:
        return self._graph_nodes is not None and self._graph_nodes == graph_nodes()
