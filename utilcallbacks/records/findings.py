"""The conclusions: findings, the verdict and each epoch's metrics."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from .base import Site
from .units import ranks

Severity = Literal["info", "warning"]
RanOn = Literal["gpu", "mixed", "cpu", "unknown"]


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """A problem that was found in a run, with its evidence and its fix.

    An attribute that does not apply is None.

    Attributes:
        code: The kind of problem, such as "input-bound". `ignore` and `fail_on` take these codes.
        cause: The reason within that code, such as "no-workers", if the evidence shows one.
        severity (str): "warning" or "info".
        message: What was seen.
        advice: What to change.
        file: The file of your code that it points to.
        line: The line number in that file.
        source: The text of that line.
        layer: The name of the layer.
        op: The name of the op, or of the callback.
        cost: The share of the training time after warm-up that the fix would give back, as a
            number from 0 to 1. It is None if that was not measured.
        ranks: In a distributed job, the ranks that it is about.
        cost_is_lower_bound: Whether the fix also saves time that could not be measured.
        began_late: Whether the problem began during the run. `cost` is then a share of the time
            since the steps became slower.
    """

    code: str
    cause: str | None = None
    severity: Severity
    message: str
    advice: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None
    layer: str | None = None
    op: str | None = None
    cost: float | None = None
    ranks: list[int] | None = None
    cost_is_lower_bound: bool = False
    began_late: bool = False


def cost_share(finding: Finding) -> str:
    """The finding's cost with what it is a share of, as in "about 38% of the run"."""
    more = " or more" if finding.cost_is_lower_bound else ""
    whole = "the time since steps slowed" if finding.began_late else "the run"
    return f"about {finding.cost or 0:.0%}{more} of {whole}"


def at(site: Site | None) -> dict[str, Any]:
    """The fields of a finding that name `site`."""
    return {"file": site.file, "line": site.line, "source": site.text or None} if site else {}


class Verdict(msgspec.Struct, frozen=True):
    """Where a run trained, and what slowed it down most.

    Attributes:
        ran_on (str): "gpu", "cpu", "mixed" if some of the work ran on the CPU, or "unknown".
        bottleneck: The code of the warning that costs the most time, or None.
        summary: The verdict in a few sentences, as in the log.
    """

    ran_on: RanOn
    bottleneck: str | None
    summary: str


class IdleShare(msgspec.Struct, frozen=True):
    """An entry of the ledger: a place where the GPU had nothing to do."""

    where: str  # a line, a part of the loop, a pause such as "compiling", or "unexplained"
    share: float  # of the whole run, from 0 to 1
    code: str | None = None  # of the finding that accounts for it


class EpochReport(msgspec.Struct, frozen=True):
    """The metrics of one epoch.

    Attributes:
        epoch: The epoch's number, counted from 0.
        metrics: The values by key, such as "gpu/util_pct". A missing reading is None.
    """

    epoch: int
    metrics: dict[str, float | None]


class RankReport(msgspec.Struct, frozen=True, kw_only=True):
    """The figures of one process of a distributed job, over the whole run.

    A figure that was not measured is None.

    Attributes:
        rank: The rank of the process.
        missing: Whether nothing is known of this rank, as when it left no record.
        host: The name of its machine.
        devices: The devices that it trained on.
        util_pct: The share of the time in which its GPU was busy.
        step_ms: The time that a step takes.
        input_wait_pct: The share of the time that it waited for batches.
        mem_peak_mib: The most GPU memory that its tensors held.
        wait_pct: The share of the time for which collectives held it up.
        outcome: How its run ended, as in `RunReport`.
        peak_is_lower_bound: Whether the true peak may be above `mem_peak_mib`.
        util_is_estimate: Whether `util_pct` is an estimate, because the driver gives no reading.
    """

    rank: int
    missing: bool = False
    host: str | None = None
    devices: str | None = None
    util_pct: float | None = None
    step_ms: float | None = None
    input_wait_pct: float | None = None
    mem_peak_mib: float | None = None
    wait_pct: float | None = None
    outcome: str | None = None
    peak_is_lower_bound: bool = False
    util_is_estimate: bool = False


class FindingError(RuntimeError):
    """A `RuntimeError` that stops training for a finding that `fail_on` names.

    Example:
        ```python
        try:
            Trainer(callbacks=[GPUMonitor(fail_on="cpu-op")]).fit(model)
        except utilcallbacks.FindingError as error:
            print(error.findings[0].advice)
        ```

    Attributes:
        findings (list[Finding]): The findings that stopped the run.
    """

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(list(findings))
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join(map(_in_one_line, self.findings))


def _in_one_line(finding: Finding) -> str:
    place = f"{finding.file}:{finding.line}: " if finding.file else ""
    who = f"{ranks(finding.ranks)}: " if finding.ranks else ""
    return f"[{finding.code}] {who}{place}{finding.message} {finding.advice or ''}".strip()
