"""The conclusions: findings, the verdict and each epoch's metrics."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from .base import Site
from .units import ranks

Severity = Literal["info", "warning"]
RanOn = Literal["gpu", "mixed", "cpu", "unknown"]


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """One cause, with its evidence and its fix. A field that does not apply is None."""

    code: str
    cause: str | None = None
    severity: Severity
    message: str
    advice: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None  # the text of that line
    layer: str | None = None
    op: str | None = None
    cost: float | None = None  # the share of steady-state wall time that the fix would give back
    ranks: list[int] | None = None
    cost_is_lower_bound: bool = False  # the fix also saves time that could not be measured
    began_late: bool = False  # `cost` is a share of the time since steps became slower


def cost_share(finding: Finding) -> str:
    """The finding's cost with what it is a share of, as in "about 38% of the run"."""
    more = " or more" if finding.cost_is_lower_bound else ""
    whole = "the time since steps slowed" if finding.began_late else "the run"
    return f"about {finding.cost or 0:.0%}{more} of {whole}"


def at(site: Site | None) -> dict[str, Any]:
    """The fields of a finding that name `site`."""
    return {"file": site.file, "line": site.line, "source": site.text or None} if site else {}


class Verdict(msgspec.Struct, frozen=True):
    """Where the run trained, and what held it back most."""

    ran_on: RanOn
    bottleneck: str | None
    summary: str


class IdleShare(msgspec.Struct, frozen=True):
    """An entry of the ledger: a place where the GPU had nothing to do."""

    where: str  # a line, a part of the loop, a pause such as "compiling", or "unexplained"
    share: float  # of the whole run, from 0 to 1
    code: str | None = None  # of the finding that accounts for it


class EpochReport(msgspec.Struct, frozen=True):
    """One epoch's metrics. A missing reading is None."""

    epoch: int
    metrics: dict[str, float | None]


class RankReport(msgspec.Struct, frozen=True, kw_only=True):
    """One process of a job, over the whole fit. A `missing` rank left no record or summary."""

    rank: int
    missing: bool = False
    host: str | None = None
    devices: str | None = None
    util_pct: float | None = None
    step_ms: float | None = None
    input_wait_pct: float | None = None
    mem_peak_mib: float | None = None
    wait_pct: float | None = None  # of its time, for which collectives held it up
    outcome: str | None = None  # as a report's
    peak_is_lower_bound: bool = False  # `mem_peak_mib` is "at least"
    util_is_estimate: bool = False  # `util_pct` is from the stream, as the driver gives none


class FindingError(RuntimeError):
    """Raised into training for the findings that `fail_on` names."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(list(findings))
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join(map(_in_one_line, self.findings))


def _in_one_line(finding: Finding) -> str:
    place = f"{finding.file}:{finding.line}: " if finding.file else ""
    who = f"{ranks(finding.ranks)}: " if finding.ranks else ""
    return f"[{finding.code}] {who}{place}{finding.message} {finding.advice or ''}".strip()
