"""Which of the sampled code in a step is host code, and which samples are one piece of it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from ..analysis.idle_time import IdleTimeModel, Sampled
from ..records.base import Site
from ..records.thresholds import LIMITS

Function = tuple[str, str]
_LAUNCHING = ("launch", "framework")


def pieces(budget: IdleTimeModel, explained: Collection[Sampled]) -> list[list[Sampled]]:
    """Samples of host code, grouped as a user would remove them: a helper with all it calls."""
    in_step = [s for s in budget.sampled if s.stack.phase == "step" and s.stack.sites]
    code = [s for s in in_step if s.stack.activity == "code"]
    launching = [s for s in in_step if s.stack.activity in _LAUNCHING]
    coding_at = _by_line(code)
    launching_at = _by_line(launching)
    coding_in = _by_function(code)
    launching_in = _by_function(launching)
    # With no traced step, a line of the user's that launches an op looks like any other.
    unknown = budget.run.start.engine == "torch" and not budget.run.traces
    least_s = LIMITS.least_wait_s * budget.steps if unknown else 0
    groups: dict[object, list[Sampled]] = defaultdict(list)
    for sample in code:
        sites = sample.stack.sites
        line = sample.stack.sites[0]
        # The Python around a model's ops is the cost of launching them.
        glue = coding_at[line] < max(launching_at[line], 0 if sample.stack.library else least_s)
        # A line that the user has silenced stays silent under another code.
        if glue or sample in explained or any(site.ignored for site in sites):
            continue
        helpers = map(function_of, reversed(sites[:-1]))
        alone = (f for f in helpers if launching_in[f] <= LIMITS.host_only * coding_in[f])
        groups[sample.stack.mode, next(alone, function_of(line))].append(sample)
    return [group for group in groups.values() if recurs(group)]


def recurs(samples: Iterable[Sampled]) -> bool:
    """What one step does, such as an import or a first plot, is warm-up however late it comes."""
    return any(sample.stack.visits > 1 for sample in samples)


def hottest(samples: Iterable[Sampled]) -> Sampled:
    """The main sample of the line that most of the idle time falls on."""
    by_line: dict[tuple[Site, ...], list[Sampled]] = defaultdict(list)
    for sample in samples:
        by_line[sample.stack.sites[:1]].append(sample)
    line = max(by_line.values(), key=lambda group: sum(_weight(sample) for sample in group))
    return max(line, key=_weight)


def comes_before(copies: Iterable[Sequence[Site]], code: Iterable[Sampled]) -> bool:
    """Whether a copy, given by its stack, is made on the way to that code, or within it."""
    reached: dict[Function, int] = defaultdict(int)
    for site in (site for sample in code for site in sample.stack.sites):
        reached[function_of(site)] = max(reached[function_of(site)], site.line)
    shared = (next((s for s in stack if function_of(s) in reached), None) for stack in copies)
    # A call's arguments may be on the lines after it.
    return any(site and site.line <= reached[function_of(site)] + 2 for site in shared)


def function_of(site: Site) -> Function:
    return site.file, site.function


def _weight(sample: Sampled) -> float:
    return sample.idle_s + sample.hidden_s / 10


def _by_line(samples: Iterable[Sampled]) -> dict[Site, float]:
    seconds: dict[Site, float] = defaultdict(float)
    for sample in samples:
        seconds[sample.stack.sites[0]] += sample.seconds
    return seconds


def _by_function(samples: Iterable[Sampled]) -> dict[Function, float]:
    """Each function's time, with that of the functions that it calls."""
    seconds: dict[Function, float] = defaultdict(float)
    for sample in samples:
        for function in set(map(function_of, sample.stack.sites)):
            seconds[function] += sample.seconds
    return seconds
