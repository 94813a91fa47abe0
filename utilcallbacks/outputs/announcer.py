"""Decides what the log says and when: each thing once, and a warning as soon as it is certain."""

import logging
from collections.abc import Sequence

from ..records.findings import Finding, Verdict, subject
from ..runtime import clock
from . import text
from .console import Console

_EVERY_EPOCH_UNTIL = 10
_THINNED_GAP_S = 30.0
_OF_ONE_RANK = ("straggler", "stalled")


class Announcer:
    """Info findings wait for the next regular line, and are folded into it."""

    def __init__(self, console: Console, verbose: bool) -> None:
        self.opened = False
        self.quiet = False  # another rank gives the job's regular lines
        self._console = console
        self._verbose = verbose
        self._told: set[object] = set()
        self._warned: dict[str, None] = {}  # the codes, in order
        self._clauses: list[str] = []
        self._epochs = 0
        self._epoch_at = 0.0
        self._skipped: str | None = None

    def tell(self, findings: Sequence[Finding]) -> None:
        """Say those that have not been said."""
        for finding in findings:
            if (key := _identity(finding)) in self._told:
                continue
            self._told.add(key)
            if finding.severity == "warning":
                self._warned[finding.code] = None
                self._console.say(text.warning(finding), logging.WARNING)
            elif finding.code == "monitor-degraded":
                self._console.say(text.clause(finding))
            else:
                self._clauses.append(text.clause(finding))

    def open(self, line: str) -> None:
        self.opened = True
        self.line(line)

    def line(self, line: str) -> None:
        clauses, self._clauses = self._clauses, []
        if self._verbose and not self.quiet:
            self._console.say(" | ".join([line, *clauses]))

    def epoch(self, line: str) -> None:
        """Short epochs have their lines thinned out after the first few."""
        now = clock.now()
        self._epochs += 1
        self._skipped = line
        if self._epochs <= _EVERY_EPOCH_UNTIL or now - self._epoch_at >= _THINNED_GAP_S:
            self._epoch_at = now
            self._skipped = None
            self.line(line)

    def close(self, verdict: Verdict, findings: Sequence[Finding]) -> None:
        clauses, self._clauses = self._clauses, []
        standing = {finding.code for finding in findings if finding.severity == "warning"}
        # A warning is also missing if its rule has failed since.
        degraded = any(finding.code == "monitor-degraded" for finding in findings)
        gone = (code for code in self._warned if code not in standing and not degraded)
        clauses += [f"the {code} warning above did not hold over the whole run" for code in gone]
        if self._skipped:
            self.line(self._skipped)
        if self._verbose and not self.quiet:
            self._console.say(text.verdict_lines(verdict, findings, clauses))


def _identity(finding: Finding) -> object:
    """A finding about one rank is news again when it is about another."""
    culprit = finding.ranks[0] if finding.ranks and finding.code in _OF_ONE_RANK else None
    return subject(finding), finding.severity, culprit
