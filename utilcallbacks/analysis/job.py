"""What is known of a job's ranks, and how long collectives held one of them up."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..records.job import Hang, RankSummary, Waits
from ..records.thresholds import LIMITS
from .totals import Totals


@dataclass(frozen=True)
class JobView:
    """A job as the rank that speaks for it sees it.

    What is counted over all ranks is cached, since a job may have thousands.
    """

    summaries: Sequence[RankSummary]  # of the ranks that are known
    world_size: int
    hangs: Sequence[Hang]

    @functools.cached_property
    def hung_ranks(self) -> set[int]:
        """The ranks that any hang was blamed on."""
        return {rank for hang in self.hangs for rank in hang.ranks}

    @functools.cached_property
    def ranks_by_gpu(self) -> Counter[tuple[str | None, str]]:
        """How many ranks train on each GPU, by its host and its UUID."""
        return Counter((s.notes.host, gpu) for s in self.summaries for gpu in s.notes.card_ids)

    @functools.cached_property
    def ranks_by_finding(self) -> Counter[tuple[str | None, str]]:
        """How many ranks have a finding, by their host and its code."""
        return Counter(
            (summary.notes.host, code)
            for summary in self.summaries
            for code in {finding.code for finding in summary.notes.findings}
        )


def missing_ranks(summaries: Sequence[RankSummary], world_size: int) -> list[int]:
    """The ranks of which there is no summary."""
    known = {summary.rank for summary in summaries}
    return [rank for rank in range(world_size) if rank not in known]


def timed_ranks(summaries: Sequence[RankSummary]) -> list[RankSummary]:
    """The ranks whose time in collectives is known."""
    return [s for s in summaries if s.standing.in_collectives is not None and s.standing.steps > 0]


def cycle_s(rank: RankSummary) -> float:
    """A rank's steady time for each step, with all that happens between steps."""
    return rank.standing.steady_s / rank.standing.steps


def min_wait_s(rank: RankSummary) -> float:
    """The shortest wait in a step that a fix could remove on this rank."""
    return LIMITS.min_wait_s if rank.standing.on_gpu else LIMITS.min_cpu_wait_s


def held_share(steady: Totals, waits: Waits) -> float | None:
    """The share of the time for which collectives held this rank up; None if it is too short.

    The longest wait is left out, as it may be a one-off. So is waiting for a checkpoint, which
    one rank writes by design.
    """
    held = sum(seconds for kind, seconds in waits.held.items() if kind != "checkpoint")
    seconds = steady.seconds - waits.longest_s
    if seconds < LIMITS.min_steady_s or steady.steps < LIMITS.min_steady_steps:
        return None
    return round(min(max(held - waits.longest_s, 0) / seconds, 1), 4)
