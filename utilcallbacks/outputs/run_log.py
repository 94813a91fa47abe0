"""Writes a fit's lines to the log: each finding once, and not too many epochs."""

import logging
from collections.abc import Sequence

from ..records.findings import Finding, Verdict
from ..rules.core.policy import identity
from ..rules.core.registry import rule_for
from ..runtime import clock
from . import text
from .console import Console

_EVERY_EPOCH_UNTIL = 10
_THINNED_GAP_S = 30.0


class RunLog:
    """The log of one fit.

    A warning gets lines of its own at once. An info finding waits for the next regular line, and
    goes on the end of that.
    """

    def __init__(self, console: Console, verbose: bool) -> None:
        self.has_first_line = False
        self.quiet = False
        self._console = console
        self._verbose = verbose
        self._logged: set[object] = set()
        self._warned: dict[str, None] = {}  # the codes, in order
        self._clauses: list[str] = []
        self._epochs = 0
        self._epoch_logged_at = 0.0
        self._skipped_epoch: str | None = None

    def set_quiet(self, quiet: bool) -> None:
        """Says whether another rank logs the job's regular lines.

        A rank that takes over starts with a first line of its own.
        """
        if self.quiet and not quiet:
            self.has_first_line = False
        self.quiet = quiet

    def log_findings(self, findings: Sequence[Finding]) -> None:
        """Logs those that are new."""
        for finding in findings:
            if (key := identity(finding)) in self._logged:
                continue
            self._logged.add(key)
            if finding.severity == "warning":
                self._warned[finding.code] = None
                self._console.log(text.warning(finding), logging.WARNING)
            elif rule_for(finding.code).reports_failure:
                self._console.log(text.clause(finding))
            else:
                self._clauses.append(text.clause(finding))

    def log_warnings(self, lines: Sequence[str]) -> None:
        """Logs those that are new, of warnings that are no findings."""
        for line in lines:
            if line not in self._logged and not self.quiet:
                self._logged.add(line)
                self._console.log(text.plain(line), logging.WARNING)

    def log_first_line(self, line: str) -> None:
        self.has_first_line = True
        self.log_line(line)

    def log_line(self, line: str) -> None:
        """Logs a regular line, with the info findings that have been waiting for one."""
        clauses, self._clauses = self._clauses, []
        if self._verbose and not self.quiet:
            self._console.log(" | ".join([line, *clauses]))

    def log_epoch(self, line: str) -> None:
        """Logs an epoch's line. After the first few, those of short epochs are thinned out."""
        now = clock.now()
        self._epochs += 1
        self._skipped_epoch = line
        if self._epochs <= _EVERY_EPOCH_UNTIL or now - self._epoch_logged_at >= _THINNED_GAP_S:
            self._epoch_logged_at = now
            self._skipped_epoch = None
            self.log_line(line)

    def log_verdict(self, verdict: Verdict, findings: Sequence[Finding]) -> None:
        """Logs the last epoch if it was skipped, then the verdict and what no longer holds."""
        clauses, self._clauses = self._clauses, []
        standing = {finding.code for finding in findings if finding.severity == "warning"}
        # A warning is also missing if its rule has failed since.
        degraded = any(rule_for(finding.code).reports_failure for finding in findings)
        gone = (code for code in self._warned if code not in standing and not degraded)
        clauses += [f"the {code} warning above did not hold over the whole run" for code in gone]
        if self._skipped_epoch:
            self.log_line(self._skipped_epoch)
        if self._verbose and not self.quiet:
            self._console.log(text.verdict_lines(verdict, findings, clauses))
