"""The costs of host work in the step: op findings, syncs, and `host-code`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ..records.base import Site
from ..records.findings import Finding, at
from ..records.ops import HostWork
from ..records.run import Run
from ..records.thresholds import LIMITS
from ..records.units import duration
from .budget import Budget, Sampled, severity
from .ops import Merged, op_findings

_WAITS = ("sync", "explicit-sync")


def host_findings(run: Run, budget: Budget) -> list[Finding]:
    """Findings about ops with their costs, then the host code that none of them explains."""
    prices = _Prices(budget)
    merged = op_findings(run.worst_placement, run.work(), prices.of, run.on_gpu)
    if not budget.judged or not run.on_gpu:
        return [finding for finding, _ in merged]
    explained = {
        sample
        for finding, works in merged
        for work in works
        if finding.code != "host-sync" and finding.cause != "download"
        for sample in prices.samples(work)
    }
    # A line that the user has silenced stays silent under another code.
    code = [
        sample
        for sample in budget.sampled
        if (sample.stack.phase, sample.stack.activity) == ("step", "code")
        and sample.stack.sites
        and sample not in explained
        and not any(site.ignored for site in sample.stack.sites)
    ]
    by_function: dict[tuple[str, str], list[Sampled]] = defaultdict(list)
    for sample in code:
        by_function[sample.stack.sites[0].file, sample.stack.sites[0].function].append(sample)
    merged += _untraced_syncs(budget, merged)
    for samples in by_function.values():
        merged = _with_host_code(budget, samples, merged)
    return [finding for finding, _ in merged]


class _Prices:
    """What a piece of traced work costs: its own time, and the time blocked in its copies."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._seen = {seen.work.key: seen for seen in budget.run.work()}

    def samples(self, work: HostWork) -> list[Sampled]:
        lines = [site for site in (work.site, *work.related) if site]
        if work.code == "host-sync":
            return [s for s in self._budget.sampled if _is_wait_at(s, lines)]
        return [
            sample
            for sample in self._budget.sampled
            if any(_belongs(site, lines, work.cause == "round-trip") for site in sample.stack.sites)
            # A library is called by a line that does much else, the rest of the model perhaps.
            and (not work.library or sample.stack.activity in _WAITS)
        ]

    def of(self, work: HostWork) -> float | None:
        budget = self._budget
        if not budget.judged:
            return None
        if budget.run.start.engine != "torch":
            return self._in_graph()
        samples = self.samples(work)
        waits = [sample for sample in samples if sample.stack.activity in _WAITS]
        if work.code == "host-sync":
            return budget.share(budget.blocked_s(waits))
        seen = self._seen.get(work.key)
        steps = budget.steps * seen.rate if seen and "train" in seen.modes else 0
        traced = (work.seconds or 0) * steps
        working = (
            s for s in samples if s.stack.activity != "launch" or work.code != "host-transfer"
        )
        sampled = 0 if work.cause == "download" else sum(sample.idle_s for sample in working)
        cost = budget.share(budget.blocked_s(waits, max(traced, sampled)))
        if not work.from_gpu and cost < LIMITS.warn_cost:
            return budget.share(min(traced, budget.cycle_idle_s))  # too small for samples to tell
        return cost

    def _in_graph(self) -> float | None:
        """A graph's ops cannot be timed one by one. This is the idle time inside the step."""
        budget = self._budget
        if budget.idle_share is None:
            return None
        pieces = len({seen.work.site for seen in self._seen.values()}) or 1
        return budget.share((budget.step_idle_s - LIMITS.least_wait_s / 2 * budget.steps) / pieces)


def _belongs(site: Site, lines: Sequence[Site], and_between: bool) -> bool:
    numbers = [
        line.line for line in lines if (line.file, line.function) == (site.file, site.function)
    ]
    return site.line in numbers or bool(
        and_between and numbers and min(numbers) < site.line < max(numbers)
    )


def _is_wait_at(sample: Sampled, lines: Sequence[Site]) -> bool:
    stack = sample.stack
    return stack.activity in _WAITS and bool(stack.sites) and _belongs(stack.sites[0], lines, False)


def _untraced_syncs(budget: Budget, merged: Sequence[Merged]) -> list[Merged]:
    """Calls to synchronize that the samples found and no traced step did."""
    known = [site for _, works in merged for w in works for site in (w.site, *w.related) if site]
    by_line: dict[Site, list[Sampled]] = defaultdict(list)
    for sample in budget.sampled:
        sites = sample.stack.sites
        own = sample.stack.activity == "code" and sites and ".synchronize(" in sites[0].text
        if (own or sample.stack.activity == "explicit-sync") and sites and sites[0] not in known:
            by_line[sites[0]].append(sample)
    found: list[Merged] = []
    for site, samples in by_line.items():
        cost = budget.share(budget.blocked_s(samples))
        if "synchronize" in site.text and not site.ignored and (level := severity(cost)):
            finding = Finding(
                code="host-sync", cause="explicit", severity=level, op="synchronize", cost=cost,
                message="This call waits until the GPU has finished everything queued.",
                advice="Drop it, unless you are timing the GPU.", **at(site),
            )  # fmt: skip
            found.append((finding, (HostWork("host-sync", "explicit", site=site),)))
    return found


def _with_host_code(budget: Budget, samples: list[Sampled], merged: list[Merged]) -> list[Merged]:
    """Add one function's host code, as a cause, or as the symptom of a sync that exposes it."""
    idle = sum(sample.idle_s for sample in samples)
    seconds = budget.exposed_s(idle, idle + sum(sample.hidden_s for sample in samples))
    if budget.idle_share is not None:
        seconds = min(seconds, max(budget.step_idle_s, seconds if seconds > idle else 0))
    if idle < LIMITS.least_wait_s * budget.steps / 2 or not severity(budget.share(seconds)):
        return merged
    hot = _hottest(samples)
    site, each = hot.stack.sites[0], duration(idle / budget.steps)
    feeds = [m for m in merged if m[0].cause == "download" and _feeds(m[1], hot.stack.sites)]
    if feeds:
        lines = [work.site for _, works in feeds for work in works if work.site]
        seconds = budget.blocked_s((s for s in budget.sampled if _is_wait_at(s, lines)), seconds)
    syncs = [m for m in merged if m[0].code == "host-sync" and m[0].severity == "warning"]
    blocked = sum(sync.cost or 0 for sync, _ in syncs)
    if not feeds and blocked >= LIMITS.sync_hides * budget.share(seconds):
        cause = max(syncs, key=lambda m: m[0].cost or 0)
        told = f"{cause[0].message} The GPU then idles through {each} of host work at {site}."
        return [(replace(m[0], message=told), m[1]) if m is cause else m for m in merged]
    cost, library = budget.share(seconds), hot.stack.library
    whose = f"{library} code" if library and library != "python" else "host code"
    copied = ", on data copied from the GPU" if feeds else ""
    finding = Finding(
        code="host-code",
        severity=severity(cost) or "info",
        message=f"The GPU waits {each} a step for {whose} in {site.function}{copied}.",
        advice="Compute it with tensors on the device instead. If it has to run on the host, move "
        "it into the data loader, or run it less often.",
        cost=cost,
        **at(site),
    )
    if finding.severity == "info":  # the download is the warning, then
        return merged if feeds else [*merged, (finding, ())]
    return [*(m for m in merged if not any(m is fed for fed in feeds)), (finding, ())]


def _hottest(samples: Iterable[Sampled]) -> Sampled:
    by_line: dict[Site, list[Sampled]] = defaultdict(list)
    for sample in samples:
        by_line[sample.stack.sites[0]].append(sample)
    line = max(by_line.values(), key=lambda group: sum(sample.idle_s for sample in group))
    return max(line, key=lambda sample: sample.idle_s)


def _feeds(downloads: Iterable[HostWork], stack: Sequence[Site]) -> bool:
    """Whether the copies are made on the way to that code: before it, in a function it is under."""
    return any(
        work.site
        and (work.site.file, work.site.function) == (site.file, site.function)
        and work.site.line <= site.line + 2  # a call's arguments may be on the lines after it
        for work in downloads
        for site in stack
    )
