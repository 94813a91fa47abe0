"""`utilcallbacks.load`: builds a report from a record, or from a folder of them."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, cast

from ..analysis.run import Run
from ..analysis.series import EpochTable
from ..distributed.metrics import job_metrics
from ..distributed.summary import summarize
from ..outputs.metrics import Metrics
from ..records.encoding import excerpt
from ..records.errors import RecordError
from ..records.events import Epoch, Start
from ..records.findings import Finding
from ..records.reader import read_entries
from ..rules.core.parts import ALL_RULES, Attempt
from ..rules.diagnose import diagnose
from ..runtime.guard import Part
from .conclude import conclude
from .folders import newest_job
from .report import RunReport

# What analysis and rules raise for values that are well typed, but that no run could produce.
_BAD_VALUE_ERRORS = (ArithmeticError, LookupError, TypeError, ValueError)


def load(path: str | os.PathLike[str]) -> RunReport:
    """Reads a recorded run, and diagnoses it.

    A monitor with an `output_dir` writes a record of each run there. A record holds measurements
    and no conclusions, so its findings are those of the version that loads it. Loading needs no
    framework and no GPU. A run that is still going, or was killed, is diagnosed as far as it got.

    Example:
        ```python
        report = utilcallbacks.load("runs/")
        print(report)  # the findings and the verdict, as in the log
        ```

    Args:
        path: A `*.jsonl` record, or a folder. For a folder, it loads the newest training run, or if
            there is none the newest other run, and merges the records of its ranks. If the folder
            has no record, its subfolders are searched, at most three levels deep.

    Returns:
        The same report as the run's `monitor.report`.

    Raises:
        RecordError: The path holds no record that can be read. The message says why.
    """
    first_file, *other_files = newest_job(Path(os.path.expanduser(path)))
    run, findings = _diagnose_file(first_file)
    attempt = attempt_for(first_file, run)
    summaries = []
    metrics_by_epoch: dict[int, dict[int, Metrics]] = defaultdict(dict)
    for file in other_files:  # one at a time, as a job may have thousands
        other, other_findings = _diagnose_file(file)
        if other.start.world_size != run.start.world_size:
            raise RecordError(f"{file} and {first_file} are of one job, but disagree on its size.")
        if summary := attempt_for(file, other)(Part.JOB_RULES, summarize, other, other_findings):
            summaries.append(summary)
        run.hangs += other.hangs
        if run.leads:
            continue
        if other.leads:
            run.epochs = other.epochs
            run.leads = True
        else:
            for epoch in other.epochs:
                metrics_by_epoch[epoch.epoch][other.start.rank] = epoch.metrics
    if other_files and not run.leads:
        run.epochs = attempt("the merging of epochs", _merge_epochs, run, metrics_by_epoch)
    return conclude(run, findings, summaries, attempt, first_file)


def read_run(file: Path) -> Run:
    """Fold the entries of one record into a `Run`."""
    with closing(read_entries(file)) as entries:
        _, start = next(entries)
        run = Run(cast(Start, start))
        for number, entry in entries:
            try:
                run.add(entry)
            except _BAD_VALUE_ERRORS as error:
                cause = excerpt(error)
                raise RecordError(f"{file}, line {number}: impossible values ({cause}).") from error
    return run


def attempt_for(file: Path, run: Run) -> Attempt:
    """Return the way to run rules on a record: values that break one raise `RecordError`.

    A rule that also failed during training is left out, as it was then. The record says so itself.
    """

    def attempt(part: object, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except RecordError:
            raise
        except Exception as error:
            if any(failure.part == str(part) for failure in run.degraded):
                return None
            if not isinstance(error, _BAD_VALUE_ERRORS):
                raise
            raise RecordError(
                f"{file} holds values that {part} cannot use ({excerpt(error)}). "
                "If it was not edited, please report this."
            ) from error

    return attempt


def _diagnose_file(file: Path) -> tuple[Run, list[Finding]]:
    run = read_run(file)
    attempt = attempt_for(file, run)
    return run, attempt(ALL_RULES, diagnose, run, attempt) or []


def _merge_epochs(run: Run, metrics_by_epoch: dict[int, dict[int, Metrics]]) -> EpochTable:
    """Work out a job's epoch metrics from those of its ranks, by epoch and then by rank.

    The job's leader records them, so this is needed only when its record is missing.
    """
    table = EpochTable()
    for epoch in run.epochs:
        by_rank = metrics_by_epoch[epoch.epoch] | {run.start.rank: epoch.metrics}
        detailed = "gpu/power_w" in epoch.metrics
        metrics = job_metrics(by_rank, run.start.world_size, detailed)
        table.add(Epoch(epoch.epoch, epoch.end_s, metrics))
    return table
