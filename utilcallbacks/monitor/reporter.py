"""Runs the rules while a fit is under way, and logs what they find."""

import copy
from collections.abc import Hashable

from ..analysis.ignoring import unknown_code_notes
from ..analysis.run import Run
from ..distributed.single_process import SingleProcess
from ..outputs import text
from ..outputs.console import Console
from ..outputs.run_log import Logged, RunLog
from ..records.entries import AnyEntry
from ..records.events import Degraded
from ..records.findings import Finding
from ..reports.conclude import conclude
from ..reports.report import RunReport
from ..rules import codes
from ..rules.core.parts import ALL_RULES
from ..rules.core.policy import fails, is_settled
from ..rules.diagnose import diagnose, failure_findings
from ..rules.diagnose.verdict import TOO_SHORT
from ..runtime.guard import Guard, Part
from ..runtime.sites import Sources
from .loggers import LoggerQueue
from .options import Options
from .recorder import Recorder
from .repeats import SHORT_S


class LiveReporter:
    """Logs each finding once it has settled, the regular lines, and the verdict.

    Any thread may call it: its state goes with the recorder's lock. It is the job's `LocalRank`.

    Attributes:
        failing: the logged findings that `fail_on` names.
    """

    def __init__(
        self,
        *,
        recorder: Recorder,
        sources: Sources,
        console: Console,
        logged: Logged,
        loggers: LoggerQueue,
        options: Options,
        job: SingleProcess,
        guard: Guard,
    ) -> None:
        self.run = recorder.run
        self.lock = recorder.lock
        self.failing: list[Finding] = []
        self.holds_a_warning = False  # which has yet to settle
        self._recorder = recorder
        self._loggers = guard.protect(Part.LOGGERS, loggers)
        self._logged = logged
        self._options = options
        self._job = job
        self._guard = guard
        self._unguarded_log = RunLog(console, options.verbose, logged)  # for its own failure
        self._log = guard.protect(Part.LOG, self._unguarded_log)
        self._first_line = guard.wrap(Part.FIRST_LINE, text.first_line)
        self._unknown_codes = guard.wrap(
            Part.IGNORE_COMMENTS, lambda: unknown_code_notes(sources.ignore_comments(), codes())
        )

    @property
    def has_first_line(self) -> bool:
        return self._log.has_first_line

    def set_quiet(self, quiet: bool) -> None:
        """Says whether another rank logs the job's regular lines."""
        with self.lock:
            self._log.set_quiet(quiet)

    def record(self, entry: AnyEntry) -> None:
        self._recorder.add(entry)

    def own_findings(self) -> list[Finding]:
        """Returns this process's findings as they stand."""
        with self.lock:
            return _findings(self.run, self._guard)

    def run_rules(self, now: bool = False) -> None:
        """Logs the findings that have settled. With `now`, none waits for other ranks' news."""
        with self.lock:
            found = self._job.findings_to_log(self.own_findings(), now)
            settled = self._guard.run(Part.SETTLING, self._settled, found) or []
            self.holds_a_warning = any(f.severity == "warning" for f in found if f not in settled)
            self._log_findings(settled)
            self._loggers.add_findings(settled)

    def log_epoch(self, line: str) -> None:
        with self.lock:
            self._log.log_epoch(line)

    def log_interim(self, line: str) -> None:
        with self.lock:
            self._log.log_line(line)

    def log_failure(self, failure: Degraded) -> None:
        """Records and logs that a part of the monitor has been turned off."""
        with self.lock:
            self._recorder.add_failure(failure)
            if not self._log.quiet:
                self._unguarded_log.log_findings(failure_findings(self.run))

    def preview(self) -> RunReport:
        """Returns the report so far, and changes nothing.

        A rule that fails here shows in that report, but is neither logged nor turned off.
        """
        with self.lock:
            run = copy.deepcopy(self.run)
            return self._report(run, self._guard.copy(on_failure=run.add))

    def close(self) -> RunReport:
        """Logs the remaining findings and the verdict. Call it once the run has its `End`."""
        with self.lock:
            self._recorder.close()
            report = self._report(self.run, self._guard)
            self._log_findings(self._job.final_findings(self.own_findings, report.findings))
            self._log_verdict(report)
            self._loggers.add_verdict(report)
            return report

    def _log_verdict(self, report: RunReport) -> None:
        """Logs it, unless it is of a short run in a loop, and an earlier one had the same."""
        run = self.run
        if run.elapsed_s >= SHORT_S or self._logged.is_new(_conclusion(report)):
            self._log.log_verdict(report.verdict, report.findings, report.idle, report.memory)
        elif run.start.name:
            self._log.log_skipped_epoch()

    def _report(self, run: Run, guard: Guard) -> RunReport:
        def make() -> RunReport:
            others = self._job.other_ranks()
            return conclude(run, _findings(run, guard), others, guard.run, self._recorder.path)

        failures = len(run.degraded)
        report = make()
        # A failure on the way is itself a finding.
        return report if len(run.degraded) == failures else make()

    def _log_findings(self, findings: list[Finding]) -> None:
        if not self._log.has_first_line:
            self._log.log_first_line(self._first_line(self.run) or "the run has started")
        self._log.log_warnings(self._unknown_codes() or ())
        self._log.log_findings(findings)
        if not self.failing:
            self.failing = self._guard.run(Part.FAIL_ON, self._named_by_fail_on, findings) or []

    def _settled(self, findings: list[Finding]) -> list[Finding]:
        traces_ops = self._options.trace_ops
        return [finding for finding in findings if is_settled(finding, self.run, traces_ops)]

    def _named_by_fail_on(self, findings: list[Finding]) -> list[Finding]:
        named = self._job.fail_on.union(self._options.fail_on)
        return [finding for finding in findings if fails(finding, named)]


def _conclusion(report: RunReport) -> Hashable:
    """What a verdict says, less its figures."""
    warnings = frozenset((f.code, f.cause) for f in report.findings if f.severity == "warning")
    error = report.run.end and report.run.end.error
    return report.verdict.ran_on, warnings, error, TOO_SHORT in report.verdict.summary


def _findings(run: Run, guard: Guard) -> list[Finding]:
    """The rules' findings or, if the rules as a whole have failed, the monitor's failures."""
    found = guard.run(ALL_RULES, diagnose, run, guard.run)
    return found or guard.run(Part.FAILURE_REPORTS, failure_findings, run) or []
