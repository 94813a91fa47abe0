"""A report from a record, or from a folder of them."""

import os
from collections import defaultdict
from pathlib import Path

from ..analysis.run import Run
from ..analysis.series import EpochTable
from ..analysis.time_split import time_split
from ..distributed.metrics import job_metrics
from ..distributed.summary import summarize
from ..outputs.metrics import Metrics
from ..records.events import Epoch
from ..records.findings import Finding
from ..rules.attempt import ALL_RULES
from ..rules.diagnose import diagnose
from .conclude import conclude
from .folders import newest_job
from .reading import RecordError, attempt_for, read
from .report import RunReport

__all__ = ["RecordError", "load"]


def load(path: str | os.PathLike[str]) -> RunReport:
    """Diagnose a record, or the newest run in a folder. The records of a job's ranks are merged."""
    first, *rest = newest_job(Path(os.path.expanduser(path)))
    run, findings = _diagnosed(first)
    attempt = attempt_for(first, run)
    others = []
    epochs: dict[int, dict[int, Metrics]] = defaultdict(dict)
    for file in rest:  # one at a time, as a job may have thousands
        other, theirs = _diagnosed(file)
        if other.start.world_size != run.start.world_size:
            raise RecordError(f"{file} and {first} are of one job, but disagree on its size.")
        others.append(attempt_for(file, other)("the rules about the job", summarize, other, theirs))
        run.hangs += other.hangs
        for epoch in () if run.leads else other.epochs:
            epochs[epoch.epoch][other.start.rank] = epoch.metrics
        if other.leads and not run.leads:
            run.epochs = other.epochs
            run.leads = True
    if rest and not run.leads:
        run.epochs = attempt("the merging of epochs", _merged, run, epochs)
    report = conclude(run, findings, [rank for rank in others if rank], attempt, first)
    attempt("the time split", time_split, run)  # so that `report.time` cannot fail later
    return report


def _diagnosed(file: Path) -> tuple[Run, list[Finding]]:
    run = read(file)
    attempt = attempt_for(file, run)
    return run, attempt(ALL_RULES, diagnose, run, attempt) or []


def _merged(run: Run, others: dict[int, dict[int, Metrics]]) -> EpochTable:
    """The job's epochs were logged by its leader. Without that record, they are worked out."""
    table = EpochTable()
    for epoch in run.epochs:
        by_rank = others[epoch.epoch] | {run.start.rank: epoch.metrics}
        each = "gpu/power_w" in epoch.metrics
        table.add(Epoch(epoch.epoch, epoch.end_s, job_metrics(by_rank, run.start.world_size, each)))
    return table
