"""What the public `GPUMonitor` classes share.

The rest of the package is imported just before a fit: a script's loader workers import the
monitor again, and have no use for the rest.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from ..runtime.forks import undo_in_child
from ..runtime.guard import Guard, Part
from .options import parse

if TYPE_CHECKING:
    from ..distributed.job import Job
    from ..engines.base import Engine
    from ..records.events import Degraded, Task
    from ..reports.report import RunReport
    from ..runtime.sites import Sources
    from .run_monitor import RunMonitor

_Loop = TypeVar("_Loop")
_PACKAGE = __name__.partition(".")[0]
# By each package that calls callbacks: the module with its monitor, and what runs its loop.
_CALLERS = {
    **dict.fromkeys(("lightning", "pytorch_lightning"), ("lightning", "Lightning's Trainer")),
    **dict.fromkeys(("keras", "tf_keras"), ("keras", "Keras")),
    "transformers": ("transformers", "Hugging Face's Trainer"),
}


class WrongFrameworkError(TypeError, AttributeError):
    """A framework has asked for a hook of another's monitor. `hasattr` takes it for a no."""


class NewRun(Protocol):
    """Makes the `RunMonitor` of a fit, whose arguments these are."""

    def __call__(
        self,
        *,
        framework: str,
        engine: Engine,
        sources: Sources,
        task: Task = ...,
        find_job: Callable[[], Job | None] = ...,
    ) -> RunMonitor: ...


class MonitorBase(Generic[_Loop]):
    """Holds the options and the latest report. Between fits it holds nothing of the model.

    During a fit, `_loop` is the integration's object that follows the framework's loop.
    """

    def _set_up(self, **options: object) -> None:
        """Checks the constructor's options, and keeps them."""
        self._options = parse(options)
        self._run: RunMonitor | None = None
        self._loop: _Loop | None = None
        self._report: RunReport | None = None
        self._reports: dict[str, RunReport] = {}
        self._forget_forks: Callable[[], object] | None = None

    @property
    def report(self) -> RunReport | None:
        """The report of the latest run, or None before the first.

        It is also there during the run, and after a failure. Reading it changes nothing, and is
        safe on any thread.
        """
        run = self._run
        return run.report() if run else self._report

    @property
    def reports(self) -> dict[str, RunReport]:
        """The latest report of each kind of run, by a key such as "fit", "test" or "predict"."""
        latest = self.report
        return self._reports | ({latest.task: latest} if latest else {})

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a spawned worker gets, has no part in a fit that is under way."""
        return {**vars(self), "_run": None, "_loop": None, "_forget_forks": None}

    if not TYPE_CHECKING:  # or any misspelt attribute would pass

        def __getattr__(self, name):
            self._refuse_other_framework()
            return object.__getattribute__(self, name)  # for its usual error

    def _refuse_other_framework(self) -> None:
        """Raises, naming the right import, if the caller's caller is another framework."""
        package = str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]
        if package in _CALLERS:
            module, title = _CALLERS[package]
            if all(cls.__module__ != f"{_PACKAGE}.{module}" for cls in type(self).__mro__):
                raise WrongFrameworkError(
                    f"{type(self).__module__}.{type(self).__name__} does not work with {title}. "
                    f"Use: from {_PACKAGE}.{module} import GPUMonitor"
                )

    def _import_early(self, *modules: str) -> None:
        """Imports now what a fit needs, or the GPU would idle for it in the first epoch.

        A failure is left for `_begin_run` to meet and report.
        """
        for module in ("monitor.run_monitor", "monitor.launcher", *modules):
            Guard().run(Part.MONITOR, importlib.import_module, f"{_PACKAGE}.{module}")

    def _begin_run(self, follow: Callable[[NewRun], _Loop | None]) -> _Loop | None:
        """Ends any earlier fit, and returns the loop that `follow` makes for a new one.

        Returns None, with a line in the log, if the monitor cannot work with this model at all.
        """
        if self._run:
            self._run.finish(Exception())
        guard = Guard()
        guard.on_failure = _log_failure

        def new_run(**arguments: Any) -> RunMonitor:
            from .launcher import check_in
            from .run_monitor import RunMonitor

            options = check_in(self._options)
            self._run = RunMonitor(
                options=options, guard=guard, on_finish=self._keep_report, **arguments
            )
            self._forget_forks = undo_in_child(partial(self._leave_to_parent, self._run))
            return self._run

        self._report = None
        self._loop = guard.run(Part.MONITOR, follow, new_run)
        return self._loop

    def _leave_to_parent(self, run: RunMonitor) -> None:
        """Runs in a forked child, which has no part in the fit, and takes none of its locks."""
        self._run = None
        self._loop = None
        run.leave_to_parent()

    def _keep_report(self, report: RunReport) -> None:
        """Runs when a fit has ended."""
        self._report = report
        self._reports = self._reports | {report.task: report}
        self._run = None
        self._loop = None
        if self._forget_forks:
            self._forget_forks()
            self._forget_forks = None


def _log_failure(failure: Degraded) -> None:
    """Logs a failure that came before the fit had a log of its own."""
    from ..outputs import text
    from ..outputs.console import Console
    from ..rules.monitor_degraded import degraded_finding

    Console().log(text.finding_lines(degraded_finding(failure)))
