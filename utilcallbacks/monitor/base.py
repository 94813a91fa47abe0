"""What the three `GPUMonitor` classes share.

The rest of the package is imported just before a fit: a script's loader workers import the
monitor again, and have no use for the rest.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ..runtime.forks import undo_in_child
from ..runtime.guard import Guard
from .options import OptionArguments, parse

if TYPE_CHECKING:
    from ..engines.base import Engine
    from ..records.events import Degraded
    from ..reports.report import RunReport
    from ..runtime.sites import Sources
    from .run_monitor import RunMonitor


class MonitorBase:
    """Holds the options and the latest report. Between fits it holds nothing of the model."""

    def _set_up(self, options: OptionArguments) -> None:
        self._options = parse(options)
        self._fit: RunMonitor | None = None
        self._loop: Any = None  # the adapter's follower of the framework's loop
        self._report: RunReport | None = None

    @property
    def report(self) -> RunReport | None:
        """The latest fit's report, also during it or after it failed. None before the first."""
        if fit := self._fit:
            fit.guard.run("the watchdog", fit.watcher.on_check)
        return fit.report() if fit and self._report is None else self._report

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a spawned worker gets, has no part in a fit that is under way."""
        return {**vars(self), "_fit": None, "_loop": None}

    def _prepare(self, *modules: str) -> None:
        """Import now what a fit needs, or the GPU would idle for it in the first epoch.

        A failure is left for `_begin` to meet and report.
        """
        for module in ("monitor.run_monitor", "monitor.launcher", *modules):
            Guard().run("the monitor", importlib.import_module, f"...{module}", __name__)

    def _begin(
        self, adapter: str, models: Sequence[object], make: Callable[[Sources], Engine]
    ) -> RunMonitor | None:
        """A new fit, not yet started; None if the monitor cannot work with this model at all."""
        if self._fit:
            self._fit.finish(Exception())
        guard = Guard()
        guard.on_failure = _say_failure

        def create() -> RunMonitor:
            from ..runtime.sites import Sources
            from .launcher import check_in
            from .run_monitor import RunMonitor

            options = check_in(self._options)
            sources = Sources(*models)
            fit = RunMonitor(options, adapter, make(sources), sources, guard, self._keep)
            fit.cancel_in_child = undo_in_child(partial(self._leave_to_parent, fit))
            return fit

        self._report = None
        self._fit = guard.run("the monitor", create)
        return self._fit

    def _leave_to_parent(self, fit: RunMonitor) -> None:
        """In a forked child, it has no part in the fit, and takes none of its locks."""
        self._fit = self._loop = None
        fit.disown()

    def _keep(self, report: RunReport) -> None:
        self._report = report
        self._fit = None
        self._loop = None


def _say_failure(failure: Degraded) -> None:
    from ..outputs.announcer import Announcer
    from ..outputs.console import Console
    from ..rules.readings import degraded_finding

    Announcer(Console(), verbose=True).tell([degraded_finding(failure)])
