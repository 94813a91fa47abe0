"""Finds the Python code that issued each op of a step, by the time at which the op began."""

from collections.abc import Mapping
from typing import NamedTuple

from ....runtime.sites import Position
from . import contents, variables
from .callers import Callers
from .calls import Call, caller_at
from .contents import Note
from .events import Caller, Op
from .timeline import Stretch, Timeline

_MARGIN_NS = 2000  # into the op, against an error between the profiler's clock and ours


class Place(NamedTuple):
    """Where an op was issued. Autograd's own ops, on its own threads, have no stretch."""

    stretch: Stretch | None
    note: Note | None = None


class Places:
    """Reads the timelines of one step, and collects the calls that launch work or wait."""

    def __init__(self, timelines: Mapping[int, Timeline], thread: int, callers: Callers) -> None:
        self.training = timelines[thread]
        self._timelines = timelines
        self._callers = callers
        self._known: dict[tuple[Call, int | None], Caller] = {}
        # One stretch for each piece of code, however many calls ran it.
        self._launches: dict[object, Stretch] = {}
        self._syncs: dict[object, Stretch] = {}

    def of(self, op: Op) -> Place:
        timeline = self._timelines.get(op.thread or 0)
        if timeline is None:
            return Place(None)
        index = timeline.index_at(_moment(op))
        return Place(timeline.stretch(index), timeline.notes.get(index))

    def caller(self, place: Place) -> Caller:
        if place.stretch is None:
            return Caller("backward")
        call = place.stretch.call
        key = call, place.stretch.line if call.function.is_users else None
        if key not in self._known:
            self._known[key] = caller_at(self._callers, *key)
        return self._known[key]

    def note(self, place: Place, text: str) -> Note:
        """An operator, such as `x[rows]`, had no note taken. Globals and attributes remain."""
        call = place.stretch.call if place.stretch else None
        if place.note is not None or call is None or call.globals is None:
            return place.note or Note()
        if call.code.co_name == "<module>":  # a script's globals have changed since
            return Note()
        own = dict.fromkeys(
            (*call.code.co_varnames, *call.code.co_cellvars, *call.code.co_freevars)
        )
        named = variables.resolve(text, own | {"self": call.owner and call.owner()}, call.globals)
        return Note(data=contents.note(None, named, text).data)

    def count(self, op: Op, place: Place, launches: bool, waits: bool) -> None:
        """Remember what the code at `place` does. During backward, that is the call of it."""
        stretch = place.stretch or self.training.stretch(self.training.index_at(_moment(op)))
        if stretch is not None:
            key = id(stretch.call.code), stretch.start, stretch.end
            if launches:
                self._launches[key] = stretch
            if waits:
                self._syncs[key] = stretch

    def positions(self) -> tuple[set[Position], set[Position]]:
        """The calls that launched device work, and those that waited."""
        return (
            {position for stretch in self._launches.values() for position in stretch.positions},
            {position for stretch in self._syncs.values() for position in stretch.positions},
        )


def _moment(op: Op) -> int:
    return op.start + min(max(op.end - op.start, 0) // 2, _MARGIN_NS)
