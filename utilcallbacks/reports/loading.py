"""A report from a record, or from a folder of them."""

import os
from pathlib import Path

from ..records.findings import Verdict
from ..rules.diagnose import diagnose
from ..rules.split import time_split
from ..rules.verdict import verdict
from .folders import newest_job
from .reading import RecordError, attempt_for, read
from .report import RunReport

__all__ = ["RecordError", "load"]

_NO_VERDICT = Verdict("unknown", None, "the monitor failed to reach a verdict.")


def load(path: str | os.PathLike[str]) -> RunReport:
    """Diagnose a record, or the newest run in a folder of records."""
    file = newest_job(Path(os.path.expanduser(path)))[0]
    run = read(file)
    attempt = attempt_for(file, run)
    findings = attempt("the rules", diagnose, run, attempt) or []
    summed = attempt("the verdict", verdict, run, findings) or _NO_VERDICT
    attempt("the time split", time_split, run)  # so that `report.time` cannot fail later
    return RunReport(run, findings, summed, file)
