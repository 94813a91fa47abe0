"""How a steady run's steps divide their time, to stand for the steps that were only counted."""

from collections import Counter, deque
from collections.abc import Collection

from msgspec.structs import replace

from ..analysis.steady_time import MIN_ONE_OFF_SHARE
from ..analysis.totals import Totals
from ..records.timing import PhaseTime, StackTime, Window
from .phases import PhaseKey
from .stacks import MAX_PLACES

# A phase has shifted if the latest bursts gave it this much more or less than the profile does.
_MAX_SHIFT_SHARE = 0.05
_MAX_SHIFT_S = 0.02  # on top of that share, for a hiccup
_COMPARED_BURSTS = 8
# A line has grown if a burst found it in this many steps, and for this many times its share.
_MIN_VISITS = 3
_MAX_LINE_GROWTH = 10


class StepProfile:
    """The phases and stack samples of the windows in which each step was measured in detail.

    It has only the phases in `keys`, which light mode does not time.
    """

    def __init__(self, keys: Collection[PhaseKey]) -> None:
        self._keys = keys
        self._totals = Totals()
        self._burst = Totals()
        self._phases: list[PhaseTime] = []  # these two are what recurs of `_totals`
        self._stacks: list[StackTime] = []
        self._shifts: deque[tuple[float, dict[object, float]]] = deque(maxlen=_COMPARED_BURSTS)

    def add(self, window: Window) -> None:
        """Adds a window of the burst that is under way."""
        keys = self._keys
        phases = tuple(p for p in window.phases if (p.kind, p.mode, p.name) in keys)
        own = Window(
            end_s=0,
            seconds=sum(phase.seconds for phase in phases),
            steps=window.steps,
            phases=phases,
            stacks=tuple(s for s in window.stacks if (s.phase, s.mode, s.owner) in keys),
            unsampled_s=window.unsampled_s,
        )
        self._burst.add(own)

    def end_burst(self) -> bool:
        """Takes the burst in. Returns whether the profile still describes the run."""
        burst, self._burst = self._burst, Totals()
        has_new_line = _has_new_line(burst, self._totals)
        if self._totals.seconds:
            scale = burst.seconds / self._totals.seconds
            shift = Counter({key: phase.seconds for key, phase in burst.phases.items()})
            shift.subtract({key: scale * p.seconds for key, p in self._totals.phases.items()})
            self._shifts.append((burst.seconds, dict(shift)))
        self._totals.add(burst.as_window())
        self._phases = [_without_longest(phase) for phase in self._totals.phases.values()]
        self._stacks = _recurring_stacks(self._totals)
        is_empty = self._totals.steps <= 0 or self._totals.seconds <= 0
        return not (is_empty or has_new_line or self._has_shifted())

    def seconds_for(self, batches: int) -> float:
        return batches * self._totals.seconds / self._totals.steps

    def stand_in(self, batches: int, seconds: float) -> Window:
        """The phases and samples of steps that took `seconds`, if they were like the profile's."""
        totals = self._totals
        phases = self._phases
        stacks = self._stacks
        by_time = seconds / sum(phase.seconds for phase in phases)
        by_steps = batches / totals.steps
        sampled_s = sum([stack.seconds for stack in stacks]) + totals.unsampled_s
        by_samples = seconds / sampled_s if sampled_s else 0
        return Window(
            end_s=0,
            seconds=seconds,
            phases=tuple(_scaled_phase(phase, by_time, by_steps) for phase in phases),
            stacks=tuple([_scaled_stack(stack, by_samples) for stack in stacks]),
            unsampled_s=round(totals.unsampled_s * by_samples, 4),
        )

    def _has_shifted(self) -> bool:
        seconds = 0.0
        shift: Counter[object] = Counter()
        for burst_s, own in reversed(self._shifts):
            seconds += burst_s
            shift.update(own)
            if max(map(abs, shift.values()), default=0) > _MAX_SHIFT_SHARE * seconds + _MAX_SHIFT_S:
                return True
        return False


def _has_new_line(burst: Totals, known: Totals) -> bool:
    """Whether the GPU idled at a line of the user's at which it hardly did before."""
    if not known.stacks:
        return False
    known_s: Counter[object] = Counter()
    for stack in known.stacks.values():
        known_s.update({stack.sites[:1]: stack.idle_s})
    scale = _MAX_LINE_GROWTH * burst.seconds / known.seconds
    return any(
        stack.visits >= _MIN_VISITS and stack.idle_s > scale * known_s[stack.sites[:1]]
        for stack in burst.stacks.values()
        if stack.sites and stack.activity == "code"
    )


def _without_longest(phase: PhaseTime) -> PhaseTime:
    """The phase with a usual wait in place of its longest, which may never come again."""
    if not phase.waits:
        return phase
    others_s = (phase.wait_s - phase.longest_wait_s) / max(phase.waits - 1, 1)
    excess_s = max(phase.longest_wait_s - others_s, 0)
    return replace(phase, seconds=max(phase.seconds - excess_s, 0), wait_s=phase.wait_s - excess_s)


def _recurring_stacks(totals: Totals) -> list[StackTime]:
    """The samples, less one-off pauses. Beyond the largest places, only the activity is kept."""
    one_off_s = MIN_ONE_OFF_SHARE * totals.seconds
    stacks = [s for s in totals.stacks.values() if s.visits > 1 or s.seconds < one_off_s]
    stacks.sort(key=lambda stack: -stack.seconds)
    rest = (replace(s, sites=(), library=None, inside=None) for s in stacks[MAX_PLACES:])
    merged = Totals()
    merged.add(Window(end_s=0, seconds=0, stacks=(*stacks[:MAX_PLACES], *rest)))
    return list(merged.stacks.values())


def _scaled_phase(phase: PhaseTime, by_time: float, by_steps: float) -> PhaseTime:
    return replace(
        phase,
        seconds=round(phase.seconds * by_time, 6),
        waits=round(phase.waits * by_steps),
        wait_s=round(phase.wait_s * by_time, 6),
        longest_wait_s=0,
    )


def _scaled_stack(stack: StackTime, factor: float) -> StackTime:
    """It has no visits: that a line recurs has to be seen."""
    seconds = round(stack.seconds * factor, 5)
    return replace(stack, seconds=seconds, idle_s=round(stack.idle_s * factor, 5), visits=0)
