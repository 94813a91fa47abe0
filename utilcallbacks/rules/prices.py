"""What the work that a traced step found on the host costs."""

from collections.abc import Sequence

from ..analysis.idle_time import IdleTimeModel, Sampled
from ..records.base import Site
from ..records.ops import HostWork
from ..records.thresholds import LIMITS


class Prices:
    """A piece of work costs its own time, and the time blocked in its copies."""

    def __init__(self, budget: IdleTimeModel) -> None:
        self._budget = budget
        self._seen = {seen.work.key: seen for seen in budget.run.work()}

    def samples(self, work: HostWork) -> list[Sampled]:
        """Those that fell on the work's lines."""
        lines = [site for site in (work.site, *work.related) if site]
        if work.code == "host-sync" or work.cause == "download":
            return [s for s in self._budget.sampled if _is_wait_at(s, lines)]
        return [
            sample
            for sample in self._budget.sampled
            if any(_belongs(site, lines, work.cause == "round-trip") for site in sample.stack.sites)
            # A library is called by a line that does much else, the rest of the model perhaps.
            and (not work.library or sample.waits)
        ]

    def of(self, work: HostWork) -> float | None:
        budget = self._budget
        if not budget.judged:
            return None
        if budget.run.start.engine != "torch":
            return self._in_graph()
        samples = self.samples(work)
        waits = [sample for sample in samples if sample.waits]
        if work.code == "host-sync":
            return budget.share(budget.blocked_s(waits))
        seen = self._seen.get(work.key)
        steps = budget.steps * seen.rate if seen and "train" in seen.modes else 0
        traced = (work.seconds or 0) * steps
        working = (
            s for s in samples if s.stack.activity != "launch" or work.code != "host-transfer"
        )
        sampled = sum(sample.idle_s for sample in working)
        # Without its wait, the host could also use the time that the work spent hidden.
        cost = budget.share(budget.blocked_s(samples if waits else (), max(traced, sampled)))
        if not work.from_gpu and cost < LIMITS.warn_cost:
            return budget.share(min(traced, budget.cycle_idle_s))  # too small for samples to tell
        return cost

    def _in_graph(self) -> float | None:
        """A graph's ops cannot be timed one by one. This is the idle time inside the step."""
        budget = self._budget
        if budget.idle_share is None:
            return None
        pieces = len({seen.work.site for seen in self._seen.values()}) or 1
        return budget.share(budget.avoidable_step_idle_s / pieces)


def _belongs(site: Site, lines: Sequence[Site], and_between: bool) -> bool:
    if any((line.file, line.line) == (site.file, site.line) for line in lines):
        return True
    numbers = [
        line.line for line in lines if (line.file, line.function) == (site.file, site.function)
    ]
    return bool(and_between and numbers and min(numbers) < site.line < max(numbers))


def _is_wait_at(sample: Sampled, lines: Sequence[Site]) -> bool:
    return sample.waits and any(_belongs(site, lines, False) for site in sample.stack.sites[:1])
