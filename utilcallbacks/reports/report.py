"""What `monitor.report` and `utilcallbacks.load` give."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ..analysis.run import Run
from ..analysis.time_split import TimeSplit, time_split
from ..outputs import text
from ..records.findings import EpochReport, Finding, RankReport, Verdict


class RunReport:
    """The conclusions about one fit.

    Attributes:
        verdict: where it ran, its bottleneck, and a summary.
        epochs: each finished epoch's metrics.
        findings: warnings first, then by cost.
        time: how the steady time divides, with warm-up and compilation apart.
        outcome: "finished", "failed", "interrupted", or "unfinished" for a run that is still
            going or was killed.
        ranks: a row for each process of a distributed job; empty for a lone process.
        path: the record, if one was written.
    """

    def __init__(
        self, run: Run, findings: Sequence[Finding], verdict: Verdict, path: Path | None = None
    ) -> None:
        self.run = run  # the evidence; its layout is not part of the stable interface
        self.verdict = verdict
        self.findings = list(findings)
        self.outcome: str = run.end.outcome if run.end else "unfinished"
        self.path = path
        self._epoch_count = len(run.epochs)  # a fit that is under way goes on adding to `run`
        self.ranks: list[RankReport] = []

    @functools.cached_property
    def epochs(self) -> list[EpochReport]:
        epochs = itertools.islice(self.run.epochs, self._epoch_count)
        return [EpochReport(epoch.epoch, epoch.metrics) for epoch in epochs]

    @functools.cached_property
    def time(self) -> TimeSplit:
        return time_split(self.run)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for `json.dumps`."""
        names = ("verdict", "epochs", "findings", "time", "outcome", "ranks")
        return {name: msgspec.to_builtins(getattr(self, name)) for name in names}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunReport) and self.to_dict() == other.to_dict()

    def __str__(self) -> str:
        told = [
            text.warning(f) if f.severity == "warning" else text.clause(f) for f in self.findings
        ]
        return "\n".join([*told, text.verdict_lines(self.verdict, self.findings)])

    def __repr__(self) -> str:
        return f"<RunReport: {text.plain(self.verdict.summary)}>"

    def _repr_html_(self) -> str:
        from .html import fragment

        return fragment(self)
