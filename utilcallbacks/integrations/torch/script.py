"""The monitor that `utilcallbacks run` gives a script with a loop of its own."""

import atexit
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch

from ...monitor.base import MonitorBase, NewRun
from ...records.findings import FindingError
from ...runtime.guard import Part
from ...runtime.patches import Patches
from ..calls import frames_until
from ..passes.block import any_block_is_open
from .discovery import Discovery, Evidence
from .models import Models
from .search import ModelSearch, weights_in, weights_of

if TYPE_CHECKING:
    from .loop import HandLoop

# The modules of the trainers that get a monitor of their own kind.
_TRAINERS = (
    "lightning.pytorch.",
    "pytorch_lightning.",
    "keras.",
    "transformers.trainer",
)


class ScriptMonitor(MonitorBase["HandLoop"]):
    """Makes a run of each model that the main thread trains, or feeds from a DataLoader.

    A run lasts until another model takes over, or the script ends. It keeps no model alive.

    Args:
        on_failing: is called for a finding that `fail_on` names, if it is too late to raise it.
    """

    def __init__(self, on_failing: Callable[[], None]) -> None:
        self._set_up()
        self._on_failing = on_failing
        self._search = ModelSearch()
        self._open: HandLoop | None = None  # unlike `_loop`, it may hold a `FindingError` to raise
        self._earlier: list[weakref.ref[Any]] = []  # the optimizers of the runs so far
        self._has_run = False  # with any monitor

    def attach(self) -> None:
        discovery = Discovery(self)
        discovery.thread = threading.main_thread().ident or discovery.thread
        discovery.start()
        patches = Patches()
        atexit.register(self._at_exit)
        patches.on_undo(partial(atexit.unregister, self._at_exit))
        if torch.distributed.is_available():
            destroy = self._ending_first(torch.distributed.destroy_process_group)
            patches.assign(torch.distributed, "destroy_process_group", destroy)

    def end(self, error: BaseException | None = None) -> None:
        """Ends the run, if there is one. It raises nothing but an interrupt."""
        loop, self._open = self._open, None
        try:
            if loop:
                loop.close(failed=error is not None)
            if self._run:
                self._run.finish(error)
        except FindingError as failure:
            self._on_failing()
            if self._run:
                self._run.finish(failure)

    def make_way(self) -> None:
        """Call it as any monitor begins a run."""
        self._has_run = True
        if self._open and threading.current_thread() is threading.main_thread():
            self.end()

    # What `Discovery` asks of its host.

    def _found_loop(self) -> "HandLoop | None":
        if self._open and not (self._open.is_open and self._open.models.are_alive):
            self._open.drop_step()
            self.end()
        return self._open

    def _begin_found(self, evidence: Evidence) -> "HandLoop | None":
        if self._search.is_allowed:
            self._open = self._begin_run(partial(self._follow, evidence))
        if self._open:
            self._open.start()
        return self._open

    def _end_found(self) -> None:
        self.end()

    def _take_optimizer(self, optimizer: Any) -> bool:
        loop, run = self._open, self._run
        if not (loop and run and self._search.is_allowed):
            return True
        if run.task == "fit" and run.attempt(Part.PLACEMENT, self._joins, loop, optimizer):
            run.attempt(Part.PLACEMENT, self._add, loop.models, optimizer)
            return True
        loop.drop_step()
        self.end()
        return False

    def _stands_aside(self) -> bool:
        modules = (str(frame.f_globals.get("__name__")) for frame in frames_until(None))
        return (
            any_block_is_open()
            or torch.utils.data.get_worker_info() is not None
            or any(module.startswith(_TRAINERS) for module in modules)
        )

    # Runs.

    def _follow(self, evidence: Evidence, new_run: NewRun) -> "HandLoop | None":
        from .loop import HandLoop

        if evidence.optimizers:
            modules = self._search.trained_by(evidence.optimizers)
        elif not (modules := self._search.holding(evidence.called)):
            return None
        self._earlier = [ref for ref in self._earlier if ref() is not None]
        self._earlier += map(weakref.ref, evidence.optimizers)
        models = Models.found(modules, evidence.optimizers)
        is_fit = evidence.trains or evidence.optimizers
        return HandLoop(models, new_run, "fit" if is_fit else "predict")

    def _joins(self, loop: "HandLoop", optimizer: Any) -> bool:
        """Whether it works with the run's optimizers or on their model, and not after them."""
        if loop.has_updated_in_pass or not loop.has_ever_updated:
            return True
        weights = {id(weight) for model in loop.models.modules for weight in weights_in(model)}
        takes_turns = any(ref() is optimizer for ref in self._earlier)
        return takes_turns or not weights.isdisjoint(map(id, weights_of(optimizer)))

    def _add(self, models: Models, optimizer: Any) -> None:
        models.add(self._search.trained_by([optimizer]), [optimizer])

    def _at_exit(self) -> None:
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if not self._has_run and isinstance(error, torch.cuda.OutOfMemoryError):
            self._begin_run(partial(self._follow, Evidence()))  # it never got to a second step
        self.end(error)

    def _ending_first(self, destroy: Callable[..., None]) -> Callable[..., None]:
        """The ranks gather their findings through the store, which goes with the default group."""

        @wraps(destroy)
        def destroy_process_group(group: Any = None) -> None:
            if group is None:
                self.end(sys.exc_info()[1])
            destroy(group)

        return destroy_process_group
