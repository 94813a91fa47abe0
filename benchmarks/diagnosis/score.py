"""Sets each run's findings beside what the fixes gave back."""

import functools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import utilcallbacks
from utilcallbacks.records.findings import Finding

from .runs import sample_s
from .setups import BEDS, Case, Setup

# Two fixes that give back this nearly the same are both the top cause.
_TIE = 0.05


class Cost(NamedTuple):
    finding: str
    true: float
    told: float | None  # None: it was not found, which counts as 0

    @property
    def error(self) -> float:
        return abs(self.true - (self.told or 0))


class Result(NamedTuple):
    case: Case
    costs: list[Cost]
    warnings: list[str]

    @property
    def top_is_right(self) -> bool:
        most = max(cost.true for cost in self.costs)
        return any(self.warnings[:1] == [c.finding] for c in self.costs if c.true >= most - _TIE)

    @property
    def others(self) -> list[str]:
        """Warnings of things that were not planted."""
        return [name for name in self.warnings if all(name != c.finding for c in self.costs)]


def _name(finding: Finding) -> str:
    return f"{finding.code}/{finding.cause}" if finding.cause else finding.code


@functools.cache
def _findings(setup: Setup, root: Path) -> list[Finding]:
    return utilcallbacks.load(root / setup.name).findings


def _warnings(setup: Setup, root: Path) -> list[str]:
    return [_name(f) for f in _findings(setup, root) if f.severity == "warning"]


def result(case: Case, root: Path) -> Result | None:
    """None if one of its runs is missing."""
    broken, *fixed = seconds = [sample_s(setup, root) for setup in case.setups]
    if None in seconds:
        return None
    costs = []
    for fault, after in zip(case.faults, fixed, strict=True):
        told = [f.cost for f in _findings(case.setup(), root) if _name(f) == fault.finding]
        costs.append(Cost(fault.finding, 1 - after / broken, told[0] if told else None))
    return Result(case, costs, _warnings(case.setup(), root))


def healthy_runs(results: Sequence[Result], root: Path) -> dict[Setup, list[str]]:
    """The warnings, in the report or on the way to it, of each run that has no fault left."""
    setups = (r.case.setups[-1] for r in results if len(r.case.faults) < 2)
    runs = {}
    for setup in setups:
        printed = re.findall(r"WARNING \[(.*?)\]", (root / setup.name / "log.txt").read_text())
        runs[setup] = _warnings(setup, root) or printed
    return runs


class Summary(NamedTuple):
    faulty: int
    right: int
    median_error: float
    within_a_tenth: float
    with_others: int
    healthy: int
    false_alarms: int

    @property
    def meets_targets(self) -> bool:
        costs = self.median_error <= 0.05 and self.within_a_tenth >= 0.9
        return costs and self.right >= 0.95 * self.faulty and not self.false_alarms


def summary(results: Sequence[Result], root: Path) -> Summary:
    faulty = [r for r in results if r.costs]
    healthy = healthy_runs(results, root)
    errors = [cost.error for r in faulty for cost in r.costs] or [0]
    return Summary(
        len(faulty),
        sum(r.top_is_right for r in faulty),
        statistics.median(errors),
        sum(error <= 0.10 for error in errors) / len(errors),
        sum(bool(r.others) for r in faulty),
        len(healthy),
        sum(map(bool, healthy.values())),
    )


def summary_table(results: Sequence[Result], root: Path) -> str:
    lines = [
        "| | Right top cause | Median cost error | Costs within 0.10 | Runs with a further warning "
        "| Healthy runs with a warning |",
        "|---|---|---|---|---|---|",
    ]
    groups = {title: [r for r in results if r.case.bed == bed] for bed, title in BEDS.items()}
    for title, group in (groups | {"All": results}).items():
        if group:
            s = summary(group, root)
            lines.append(
                f"| {title} | {s.right} of {s.faulty} | {s.median_error:.3f} "
                f"| {s.within_a_tenth:.0%} | {s.with_others} | {s.false_alarms} of {s.healthy} |"
            )
    return "\n".join([*lines, "| Target | 95% | 0.05 | 90% | | 0 |"])


def case_table(results: Sequence[Result]) -> str:
    lines = ["| Case | Planted | Given back | Reported | Note |", "|---|---|---|---|---|"]
    for r in results:
        notes = [f"also `{name}`" for name in r.others]
        if r.costs and not r.top_is_right:
            notes.insert(0, "**wrong top cause**")
        for cost in r.costs:
            told = "none" if cost.told is None else f"{cost.told:.2f}"
            told = f"**{told}**" if cost.error > 0.10 else told
            lines.append(
                f"| {r.case.name} | `{cost.finding}` | {cost.true:.2f} | {told} "
                f"| {', '.join(notes)} |"
            )
            notes = []
    return "\n".join(lines)
