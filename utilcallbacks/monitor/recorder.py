"""Takes a fit's evidence, keeps its record, and says what the rules make of it."""

import threading
from collections.abc import Callable
from typing import Any

from ..analysis.run import Run
from ..distributed.single_process import SingleProcess
from ..outputs import text
from ..outputs.announcer import Announcer
from ..outputs.console import Console
from ..records.encoding import encodable
from ..records.entries import AnyEntry
from ..records.events import Degraded, Start
from ..records.findings import Finding
from ..records.thresholds import LIMITS
from ..records.writer import RecordWriter
from ..reports.conclude import conclude
from ..reports.report import RunReport
from ..rules.attempt import ALL_RULES
from ..rules.diagnose import diagnose
from ..rules.readings import degraded_findings
from ..runtime.guard import Guard
from .options import Options

_BY_COST = (
    "host-sync",
    "host-code",
    "input-bound",
    "epoch-start-stall",
    "loop-overhead",
    "recompiling",
    "small-steps",
    "gpu-shared",
    "straggler",
    "communication-bound",
)
# Naming one of these in `fail_on` can only mean its info form too.
_FAILS_AS_INFO = ("gpu-not-used", "readings-limited", "memory-preallocated", "monitor-degraded")
_SMALL_STEPS_AFTER_S = 10.0


class Recorder:
    """Safe to call from any thread."""

    def __init__(self, start: Start, options: Options, guard: Guard, team: SingleProcess) -> None:
        start = encodable(start)
        self.run = Run(start)
        self.team = team
        self.console = Console()
        self.announcer = Announcer(self.console, options.verbose)
        self.failing: list[Finding] = []  # those that `fail_on` names
        self._options = options
        self._guard = guard
        self.lock = threading.RLock()
        self._writer: RecordWriter | None = None
        guard.on_failure = self._degraded
        if options.output_dir:
            self._writer = guard.run("the record", RecordWriter, options.output_dir, start)
            self._write(start)
            for failure in self.run.degraded:
                self._write(failure)

    def add(self, entry: AnyEntry) -> None:
        entry = self._guard.run("the record", encodable, entry) or entry
        with self.lock:
            if self.run.end is None:
                self.run.add(entry)
                self._write(entry)

    def review(self, now: bool = False) -> None:
        """Run the rules, and say what has become certain. `now` waits for no other rank's news."""
        with self.lock:
            found = self.team.to_tell(self.own_findings(), now)
            self._tell([finding for finding in found if self._is_certain(finding)])

    def say(self, how: Callable[..., None], *args: Any) -> None:
        """Call one of the announcer's methods."""
        with self.lock:
            self._guard.run("the log", how, *args)

    def report(self) -> RunReport:
        with self.lock:
            failures = len(self.run.degraded)
            report = self._conclude()
            if self.run.end is None:  # later it would be of more evidence than the verdict
                self._guard.run("the time split", getattr, report, "time")
            return report if failures == len(self.run.degraded) else self._conclude()

    def close(self) -> RunReport:
        """Say the rest and the verdict. The `End` entry has been added."""
        with self.lock:
            self.close_file()
            report = self.report()
            self._tell(self.team.last_words(self.own_findings, report.findings))
            self.say(self.announcer.close, report.verdict, report.findings)
            return report

    def close_file(self) -> None:
        if self._writer:
            self._guard.always("the record", self._writer.close)

    def own_findings(self) -> list[Finding]:
        """Those of this process. Call with the lock held."""
        run = self._guard.run
        if found := run(ALL_RULES, diagnose, self.run, run):
            return found
        failures = run("failure reports", degraded_findings, self.run) or []
        return [finding for finding in failures if finding.code not in self._options.ignore]

    def _conclude(self) -> RunReport:
        path = self._writer.path if self._writer else None
        return conclude(self.run, self.own_findings(), self.team.others(), self._guard.run, path)

    def _write(self, entry: AnyEntry) -> None:
        if self._writer:
            self._guard.run("the record", self._writer.write, entry)

    def _tell(self, findings: list[Finding]) -> None:
        announcer = self.announcer
        if not announcer.opened:
            self.say(announcer.tell, [f for f in findings if f.severity == "info"])
            line = self._guard.run("the first line", text.first_line, self.run)
            self.say(announcer.open, line or "training has started")
        self.say(announcer.tell, findings)
        self.failing = self.failing or [finding for finding in findings if self._fails(finding)]

    def _fails(self, finding: Finding) -> bool:
        named = self.team.fail_on.union(self._options.fail_on)
        if finding.severity == "warning":
            told_in_it = finding.cause if finding.code == "straggler" else None
            return not named.isdisjoint((finding.code, told_in_it, "warning"))
        return finding.code in named and finding.code in _FAILS_AS_INFO

    def _is_certain(self, finding: Finding) -> bool:
        """Whether more evidence could no longer take it back, or merge it into another."""
        steady = self.run.steady
        seconds = steady.seconds + sum(c.seconds or 0 for c in steady.compiles.values())
        if finding.code == "cpu-tensor" and finding.file is None and self._options.trace_ops:
            # A traced step gives it its line, which may have a comment that ignores it.
            looked = self.run.traces or self.run.unseen or len(self.run.epochs)
            return bool(looked) or seconds >= LIMITS.certain_after_s
        if finding.code in ("gpus-unused", "stray-context"):  # the card may yet get some work
            return finding.severity == "warning" and seconds >= _SMALL_STEPS_AFTER_S
        if finding.cause == "download":  # it may turn out to feed host code
            return seconds >= LIMITS.certain_after_s
        if finding.code not in _BY_COST and finding.cause not in (
            "per-sample-loop",
            "no-cudnn-rnn",
        ):
            return finding.severity == "warning" or finding.code in _FAILS_AS_INFO
        if finding.severity == "info":
            return False
        if finding.code == "small-steps":  # it is what remains when nothing else is to blame
            return seconds >= _SMALL_STEPS_AFTER_S
        if finding.cause == "validation":
            return steady.validations > 1
        clear = (finding.cost or 0) >= LIMITS.certain_cost and seconds >= LIMITS.certain_after_s
        return clear or seconds >= LIMITS.settled_after_s

    def _degraded(self, failure: Degraded) -> None:
        failure = encodable(failure)
        with self.lock:
            if self.run.end is None:
                self._write(failure)
            self.run.add(failure)
            if "monitor-degraded" not in self._options.ignore and not self.announcer.quiet:
                self.announcer.tell(degraded_findings(self.run))
