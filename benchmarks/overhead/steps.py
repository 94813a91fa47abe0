"""What a callback adds to a step, on any framework."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

from .pairs import Row, format_step
from .turns import Schedule, Timing, Turns, run_pair

WARM_UP_STEPS = 10
SETTLED_S = 40  # into a steady fit, by when the monitor has settled

StepDone = Callable[..., bool]  # `Turns.step_done`
# Trains with these callbacks until `StepDone` says to stop. It is the first to start a device.
Fit = Callable[[list[Any], StepDone], None]
NewCallback = Callable[[], Any]


def stop_after(steps: int) -> StepDone:
    """A `StepDone` for a fit that takes no turns."""
    counter = itertools.count(1)
    return lambda *_: next(counter) >= steps


def fit_in_turns(fit: Fit, callback: NewCallback, attached: Sequence[bool], turns: Turns) -> None:
    """After a warm-up, run a fit for each of `attached`: with a new `callback()`, or without."""
    fit([callback()], stop_after(WARM_UP_STEPS))  # imports happen once a process
    for is_attached in attached:
        with turns:
            fit([callback()] if is_attached else [], turns.step_done)


def compare_steps(
    title: str,
    fit: Fit,
    callback: NewCallback,
    schedule: Schedule,
    rounds: int,
    attach: bool = True,
) -> Iterator[Row]:
    """Measure the step with `callback` and without. Unless `attach`, both sides are without.

    One process may be several percent quicker than its twin for life. So a round has two pairs of
    fits, in which the two processes swap roles, and is their geometric mean.
    """
    roles = [(False, attach), (attach, False)]
    sides = [partial(fit_in_turns, fit, callback, attached) for attached in roles]
    bases = []
    others = []
    for _ in range(rounds):
        first, second = run_pair(sides, schedule)
        bases.append((first[0], second[1]))
        others.append((second[0], first[1]))
    yield title, format_step(_step_times(bases), _step_times(others))
    if schedule.seconds > SETTLED_S:
        yield settled_row(bases, others)


def settled_row(bases: Sequence[Sequence[Timing]], others: Sequence[Sequence[Timing]]) -> Row:
    """The steps from `SETTLED_S` in. Each side has the fits of each round."""
    base_s = []
    other_s = []
    for base, other in zip(bases, others, strict=True):
        first_turns = [timing.first_turn_after(SETTLED_S) for timing in other]
        base_s.append(geometric_mean(map(Timing.step_s, base, first_turns)))
        other_s.append(geometric_mean(map(Timing.step_s, other, first_turns)))
    return f"The same, from {SETTLED_S} s in", format_step(base_s, other_s, digits=2)


def _step_times(rounds: Sequence[Sequence[Timing]]) -> list[float]:
    return [geometric_mean(timing.step_s() for timing in fits) for fits in rounds]
