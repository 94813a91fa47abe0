"""Questions about a group of stack samples."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..records.base import Site
from .idle_time import Sampled

Function = tuple[str, str]  # its file and its name


def function_of(site: Site) -> Function:
    """The function that a line is in."""
    return site.file, site.function


def idle_s(samples: Iterable[Sampled]) -> float:
    """For how long the GPU had nothing to do in these samples."""
    return sum(sample.idle_s for sample in samples)


def recurs(samples: Iterable[Sampled]) -> bool:
    """Whether any of them was found in more than one step.

    What one step does, such as an import or a first plot, is warm-up however late it comes.
    """
    return any(sample.stack.visits > 1 for sample in samples)


def hottest(samples: Iterable[Sampled]) -> Sampled:
    """The main sample of the line that most of the idle time falls on."""
    by_line: dict[tuple[Site, ...], list[Sampled]] = defaultdict(list)
    for sample in samples:
        by_line[sample.stack.sites[:1]].append(sample)
    line = max(by_line.values(), key=lambda group: sum(map(_weight, group)))
    return max(line, key=_weight)


def is_under(sample: Sampled, function: Site | None) -> bool:
    """Whether the function that this line is in was on the sample's stack."""
    return bool(function and function_of(function) in map(function_of, sample.stack.sites))


def is_on_the_way_to(stacks: Iterable[Sequence[Site]], code: Iterable[Sampled]) -> bool:
    """Whether any of these stacks is reached before the sampled code, or within it."""
    last_line: dict[Function, int] = defaultdict(int)
    for site in (site for sample in code for site in sample.stack.sites):
        last_line[function_of(site)] = max(last_line[function_of(site)], site.line)
    shared = (next((s for s in stack if function_of(s) in last_line), None) for stack in stacks)
    # A call's arguments may be on the lines after it.
    return any(site and site.line <= last_line[function_of(site)] + 2 for site in shared)


def _weight(sample: Sampled) -> float:
    return sample.idle_s + sample.hidden_s / 10
