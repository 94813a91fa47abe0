"""Two runs side by side: whether a fix worked."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import PureWindowsPath

import msgspec

from ..analysis.idle_time import IdleTimeModel
from ..records.findings import Finding, subject
from .figures import LABELS, figures, samples_a_step
from .report import RunReport


class Change(msgspec.Struct, frozen=True):
    """One figure in both runs."""

    before: float | None
    after: float | None

    @property
    def ratio(self) -> float | None:
        before = self.before or 0
        after = self.after or 0
        return after / before if before > 0 and after > 0 else None


class Kept(msgspec.Struct, frozen=True):
    """A finding of both runs."""

    before: Finding
    after: Finding


class Comparison(msgspec.Struct, frozen=True):
    """`slowdown_pct` is negative for a faster run, and None if either has no step time."""

    slowdown_pct: float | None
    measure: str | None  # what `slowdown_pct` is of
    figures: dict[str, Change]
    gone: list[Finding]
    new: list[Finding]
    kept: list[Kept]
    notes: list[str]  # why the figures may mislead


def compare(before: RunReport, after: RunReport) -> Comparison:
    old = figures(before)
    new = figures(after)
    changes = {name: Change(getattr(old, name), getattr(new, name)) for name in LABELS}
    samples = Change(samples_a_step(before.run), samples_a_step(after.run))
    slowdown, measure = _slowdown(changes, samples.ratio or 1)
    if all(_from_outside(report) and report.outcome == "finished" for report in (before, after)):
        ratio = Change(before.run.elapsed_s, after.run.elapsed_s).ratio
        slowdown, measure = (round(100 * (ratio - 1), 4), "run time") if ratio else (None, None)
    notes = list(_notes(before, after, samples))
    return Comparison(slowdown, measure, changes, *_match(before.findings, after.findings), notes)


def _from_outside(report: RunReport) -> bool:
    """A program that `utilcallbacks run` could only watch has no steps, only a length."""
    return report.run.start.adapter == "command"


def _slowdown(changes: dict[str, Change], batch_ratio: float) -> tuple[float | None, str | None]:
    """By wall time where both have it: a slow checkpoint or epoch start is in no step's time."""
    for name, measure in (("wall_step_ms", "wall time"), ("step_ms", "step time")):
        if ratio := changes[name].ratio:
            each = " a sample" if batch_ratio != 1 else " a step" if name != "step_ms" else ""
            return round(100 * (ratio / batch_ratio - 1), 4), measure + each
    return None, None


def _notes(before: RunReport, after: RunReport, samples: Change) -> Iterator[str]:
    if samples.ratio not in (None, 1):
        yield (
            f"A step takes {samples.before:,} samples in A and {samples.after:,} in B, "
            "so speed is compared by the sample."
        )
    cards = [
        sorted({card.name or card.device.name or "" for card in report.run.cards} - {""})
        for report in (before, after)
    ]
    if all(cards) and cards[0] != cards[1]:
        yield f"The cards differ: {', '.join(cards[0])} in A, {', '.join(cards[1])} in B."
    for name, report in (("A", before), ("B", after)):
        if report.outcome != "finished":
            yield f"{name} did not finish: it {_UNFINISHED[report.outcome]}."
        if not (_from_outside(report) or IdleTimeModel(report.run).judged):
            yield f"{name} is too short for its times, or its lack of findings, to be trusted."
        if any(rank.missing for rank in report.ranks):
            yield f"{name} lacks the records of some ranks."
    if hidden := sorted(set(after.run.start.ignore) - set(before.run.start.ignore)):
        yield f"B ignores {', '.join(hidden)}, which A does not."


_UNFINISHED = {
    "failed": "failed",
    "interrupted": "was interrupted",
    "unfinished": "is still going, or was killed",
}


def _name(finding: Finding) -> str:
    return PureWindowsPath(finding.file or "").name


# A fix moves lines about, and CI checks each run out in another folder. So a finding is known by
# the first of these that both runs agree on. None: this one says nothing about that finding.
_IDENTITIES: tuple[Callable[[Finding], Hashable], ...] = (
    lambda f: (_name(f), f.source or f.line, f.layer, f.op),
    lambda f: (f.source,) if f.source else None,
    lambda f: (_name(f), f.layer, f.op) if f.layer else None,
    lambda f: (_name(f), f.line, f.op) if f.file else None,
    subject,  # a slow loader, say, whose hottest line differs from run to run
)


def _match(
    before: Sequence[Finding], after: Sequence[Finding]
) -> tuple[list[Finding], list[Finding], list[Kept]]:
    """Those that are gone, those that are new, and those of both."""
    gone = dict(enumerate(before))
    new = dict(enumerate(after))
    kept = {}
    for identity in _IDENTITIES:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, finding in gone.items():
            if key := identity(finding):
                waiting[finding.code, finding.cause, key].append(index)
        for index, finding in list(new.items()):
            if same := waiting.get((finding.code, finding.cause, identity(finding))):
                kept[index] = Kept(gone.pop(same.popleft()), new.pop(index))
    return list(gone.values()), list(new.values()), [kept[index] for index in sorted(kept)]
