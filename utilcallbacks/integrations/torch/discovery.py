"""Finds a loop in which no loader is wrapped, from the loaders and optimizers that it uses."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch

from ...runtime.attributes import stored
from ..passes.batches import WatchedIterator
from . import private, taps

if TYPE_CHECKING:
    from ..passes.loop import Pass
    from .loop import HandLoop

_Optimizer = weakref.ref[Any]

# An optimizer that steps this often with no fetch has no loader. Warm-ups often take three steps.
_UPDATES_WITHOUT_FETCH = 4
# The same while the loop holds a batch, which it may train on several times.
_UPDATES_ON_ONE_BATCH = 100
# The step after this fetch is probed for a call of a model. The first may only read ahead.
_PROBED_FETCH = 2


@dataclass(frozen=True)
class Evidence:
    """What shows that a model is at work: optimizers that have stepped, or else a call."""

    optimizers: tuple[Any, ...] = ()
    called: int | None = None  # the module's `id`, unless it is compiled
    trains: bool = True  # in the pass that shows it


class Host(Protocol):
    """The monitor whose loop is looked for. Its methods may raise `FindingError`."""

    def _found_loop(self) -> "HandLoop | None":
        """The loop of the run that is under way."""

    def _begin_found(self, evidence: Evidence) -> "HandLoop | None": ...

    def _end_found(self) -> None: ...

    def _take_optimizer(self, optimizer: Any) -> bool:
        """Adds a new optimizer to the run, or ends the run. Returns whether it goes on."""

    def _stands_aside(self) -> bool:
        """Whether another monitor follows the code that runs now."""


@dataclass(eq=False)
class _SeenPass:
    """One iteration over a DataLoader, which a loop may come to follow."""

    loader: Any
    made_at: int  # as in `Pass`
    fetches: int = 0
    updates_before: int = 0  # `Discovery._updates` at its latest fetch
    probe: taps.CallProbe | None = None
    loop: "HandLoop | None" = None
    followed: "Pass | None" = None


class _Datasets:
    """Remembers whether each dataset of a run is for validation, as long as it lives."""

    def __init__(self) -> None:
        self._known: list[tuple[weakref.ref[Any], bool]] = []

    def note(self, loader: Any, validation: bool) -> None:
        alive = [known for known in self._known if known[0]() is not None]
        self._known = [(weakref.ref(_dataset(loader)), validation), *alive]

    def validates(self, loader: Any) -> bool | None:
        """None for one that the run has not used."""
        dataset = _dataset(loader)
        return next((validation for ref, validation in self._known if ref() is dataset), None)


class Discovery:
    """Has a `HandLoop` follow the passes that feed a model, on the thread that makes this.

    A pass is followed from the fetch after the first evidence, so one that only gathers statistics
    never is. Later passes over the same dataset are followed from their start. Where no pass
    feeds an optimizer, its updates mark the steps.
    """

    def __init__(self, host: Host) -> None:
        self.thread = threading.get_ident()
        self._host = host
        self._unfollowed: list[_SeenPass] = []
        self._datasets = _Datasets()
        self._in_loader = False  # a dataset may have loaders of its own
        self._updates = 0
        self._in_this_step: Counter[_Optimizer] = Counter()  # the updates of each
        self._pace_setter: _Optimizer | None = None  # whose updates end the steps

    def start(self) -> None:
        taps.listen(self)

    def stop(self) -> None:
        taps.stop_listening(self)
        for seen in tuple(self._unfollowed):
            self._forget(seen)

    def iterate(self, loader: Any, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Returns what `start` does, the loader's iterator, behind a stand-in."""
        if self._in_loader or self._host._stands_aside():
            return start()
        loop = self._host._found_loop()
        seen = _SeenPass(loader, loop.passes_begun if loop else 0)
        validation = self._datasets.validates(loader)
        self._in_loader = True
        try:
            if loop and (validation is not None or not torch.is_grad_enabled()):
                seen.followed, batches = loop.new_pass(loader, bool(validation), lambda _: start())
                seen.loop = loop
            else:
                batches = start()
        finally:
            self._in_loader = False
        return WatchedIterator(self, seen, batches)

    def next(self, seen: _SeenPass, batches: Iterator[Any]) -> Any:
        """Fetches a batch. May raise `FindingError`."""
        if self._in_loader or taps.current_listener() is not self:
            return next(batches)
        if not (seen.loop and seen.loop.is_open):
            self._look_for_evidence(seen, batches)
        seen.fetches += 1
        seen.updates_before = self._updates
        self._in_loader = True
        try:
            if seen.loop and seen.followed:
                self._in_this_step.clear()
                return seen.loop.next(seen.followed, batches)
            batch = next(batches)
        except StopIteration:
            self._forget(seen)
            raise
        finally:
            self._in_loader = False
        if seen.fetches == _PROBED_FETCH:
            seen.probe = taps.CallProbe()
        return batch

    def leave(self, seen: _SeenPass) -> None:
        """The script has dropped the iterator."""
        self._forget(seen)
        if seen.loop and seen.followed:
            seen.loop.leave(seen.followed)

    def updated(self, optimizer: Any) -> None:
        """An optimizer has stepped. May raise `FindingError`."""
        loop = self._host._found_loop()
        is_new = not (loop and loop.models.has(optimizer))
        if self._in_loader or (is_new and self._host._stands_aside()):
            return
        if loop and is_new and not self._host._take_optimizer(optimizer):
            loop = None
            self._in_this_step.clear()
        stepper = weakref.ref(optimizer)
        self._updates += 1
        self._in_this_step[stepper] += 1
        if loop:
            loop.note_update()
            if loop.in_validation:  # a dataset that it took for validation's is trained on
                self._datasets = _Datasets()
        if self._ends_a_step(stepper, loop) and (loop := loop or self._begin(self._stepping())):
            self._pace_setter = stepper
            self._in_this_step.clear()
            loop.next_update()

    def _ends_a_step(self, stepper: _Optimizer, loop: "HandLoop | None") -> bool:
        updates = self._in_this_step[stepper]
        if loop and loop.steps_by_updates:
            return stepper == self._pace_setter or updates >= _UPDATES_WITHOUT_FETCH
        holds_batch = self._unfollowed or (loop and loop.in_step)
        return updates >= (_UPDATES_ON_ONE_BATCH if holds_batch else _UPDATES_WITHOUT_FETCH)

    def _look_for_evidence(self, seen: _SeenPass, batches: Iterator[Any]) -> None:
        """Has the pass followed, if a model has been at work since its latest fetch."""
        seen.loop = seen.followed = None
        evidence = self._evidence(seen) if seen.fetches else None
        if seen not in self._unfollowed:
            self._unfollowed.append(seen)
        if evidence is None or self._host._stands_aside():
            return
        loop = self._host._found_loop()
        if loop and loop.lacks_input and evidence.trains and evidence.optimizers:
            self._host._end_found()  # it was a warm-up for this loop
            loop = None
        if loop := loop or self._begin(evidence):
            validation = not evidence.trains and bool(loop.models.optimizers)
            for one in [seen] if validation else tuple(self._unfollowed):  # as those in a `zip`
                self._forget(one)
                one.followed, _ = loop.new_pass(one.loader, validation, lambda _: batches)
                one.followed.made_at = min(one.made_at, one.followed.made_at)
                one.loop = loop
                self._datasets.note(one.loader, validation)

    def _evidence(self, seen: _SeenPass) -> Evidence | None:
        probe, seen.probe = seen.probe, None
        if probe:
            probe.close()
        if self._updates > seen.updates_before:
            return self._stepping()
        if probe and (probe.called or private.has_compiled()):
            if probe.graph_nodes != private.graph_nodes():
                return Evidence(called=probe.called)
            return Evidence(self._stepping().optimizers, probe.called, trains=False)
        return None

    def _stepping(self) -> Evidence:
        recent = (ref() for ref in self._in_this_step)
        return Evidence(tuple(optimizer for optimizer in recent if optimizer is not None))

    def _begin(self, evidence: Evidence) -> "HandLoop | None":
        self._datasets = _Datasets()
        self._in_this_step.clear()
        return self._host._begin_found(evidence)

    def _forget(self, seen: _SeenPass) -> None:
        if seen.probe:
            seen.probe.close()
        self._unfollowed = [other for other in self._unfollowed if other is not seen]


def _dataset(loader: Any) -> Any:
    """The loader stands for a dataset that cannot be held weakly, such as a list."""
    dataset = stored(loader, "dataset", loader)
    return dataset if type(dataset).__weakrefoffset__ else loader
