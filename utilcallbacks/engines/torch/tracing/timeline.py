"""Records where in its Python code one thread was at each moment of a step."""

import bisect
import dis
import itertools
import re
import statistics
from array import array
from functools import cached_property
from types import CodeType
from typing import NamedTuple

from ....runtime.offsets import Position, line_at, position
from .calls import Call
from .uploads import UploadNote

# The instructions that can run an op without a hook event: `a * b`, `if x`, `float(x)`.
_OPERATOR = re.compile(
    r"BINARY|INPLACE|UNARY|COMPARE|CONTAINS|STORE_S(UBSCR|LICE)|TO_BOOL|IF_(TRUE|FALSE)"
    r"|UNPACK|_ITER|FORMAT|^CALL"
)
_OPERATORS = frozenset(code for code, name in enumerate(dis.opname) if _OPERATOR.search(name))
_MAX_INSTRUCTIONS = 1024  # that one segment is searched for operators
_SAMPLES = 1000


class Segment(NamedTuple):
    """What a call ran between two hook events: one C function, or some instructions."""

    call: Call
    start: int  # offsets in its code
    end: int
    one_line: bool  # a new line would have been an event

    @property
    def line(self) -> int | None:
        """The line of an op that ran in it, or None if that could be any of several."""
        code = self.call.code
        if self.start == self.end or self.one_line:
            return line_at(code, self.start)
        lines = {line_at(code, offset) for offset in self._operators()}
        return None if len(lines) > 1 else next(iter(lines), line_at(code, self.start))

    @property
    def positions(self) -> set[Position]:
        """The calls and operators that may have run an op in it."""
        code = self.call.code
        offsets = [self.start] if self.start == self.end else self._operators()
        return {position(code, offset) for offset in offsets}

    def _operators(self) -> list[int]:
        """Return the offsets of its instructions that can run an op unseen by the hooks."""
        code: CodeType = self.call.code
        instructions = code.co_code
        # The end is unknown after a jump back, or when the hooks missed a return.
        has_end = self.start < self.end < len(instructions)
        end = self.end if has_end else len(instructions)
        offsets = range(max(self.start, 0), min(end, self.start + 2 * _MAX_INSTRUCTIONS), 2)
        found = [offset for offset in offsets if instructions[offset] in _OPERATORS]
        if self.one_line or not has_end:
            line = line_at(code, self.start)
            found = list(itertools.takewhile(lambda at: line_at(code, at) == line, found))
        # The calls at either end have events of their own. A return is no call, though from
        # Python 3.13 a lambda's return has the position of its body.
        ends = {position(code, self.start)}
        if has_end and dis.opname[instructions[self.end]] != "RETURN_VALUE":
            ends.add(position(code, self.end))
        is_call = [dis.opname[instructions[offset]].startswith("CALL") for offset in found]
        return [
            offset
            for offset, calls in zip(found, is_call, strict=True)
            if not (calls and position(code, offset) in ends)
        ]


class Timeline:
    """The hook events of one thread. Each ends a segment and begins the next."""

    def __init__(self) -> None:
        self.notes: dict[int, UploadNote] = {}  # by the index of the segment that they are about
        self._times = array("q")
        self._calls: list[Call | None] = []
        self._offsets = array("i")  # for each event: the last segment's end, the start, `one_line`

    def __len__(self) -> int:
        return len(self._times)

    def add(self, time: int, ended_at: int, call: Call | None, offset: int, one_line: bool) -> None:
        """Note that from `time` on, `call` runs from `offset`. None says no Python code runs.

        `ended_at` is the offset at which the previous segment ended.
        """
        self._offsets.extend((ended_at, offset, one_line))
        self._calls.append(call)
        self._times.append(time)  # last, as an interrupt may come between these

    @property
    def latest(self) -> int:
        """The time of the latest event, or 0 if there is none."""
        return self._times[-1] if self._times else 0

    def index_at(self, time: int) -> int:
        """Return the index of the segment that runs at `time`, or -1 before the first."""
        return bisect.bisect_right(self._times, time) - 1

    def segment(self, index: int) -> Segment | None:
        """Return the segment at `index`, or None if no Python code ran then."""
        call = self._calls[index] if index >= 0 else None
        if call is None:
            return None
        _, start, one_line = self._offsets[3 * index : 3 * index + 3]
        end = self._offsets[3 * index + 3] if index + 1 < len(self) else start
        return Segment(call, start, end, bool(one_line))

    def seconds_between(self, start: int, end: int) -> float:
        """Return the time that would have passed between two moments without the hooks."""
        events = self.index_at(end) - self.index_at(start)
        return max(end - start - events * self._event_ns, 0) / 1e9

    @cached_property
    def _event_ns(self) -> float:
        """The cost of one hook event: the median segment, as most are a few instructions."""
        indices = range(1, len(self), max(len(self) // _SAMPLES, 1))
        return statistics.median([self._times[i] - self._times[i - 1] for i in indices] or [0])
