"""What the monitor asks of the job around a fit, with the answers for a process on its own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from ..analysis.run import Run
from ..collectors.phases import PhaseTimer
from ..outputs.metrics import Metrics
from ..records.entries import AnyEntry
from ..records.events import Stall, Start
from ..records.findings import Finding
from ..records.job import RankSummary, Waits
from .locator import Locator


class Combined(NamedTuple):
    """The metrics of an epoch, or of a stretch of one, over the ranks that sent theirs."""

    recorded: Metrics  # for the record and the log
    logged: Metrics  # for the framework
    util_note: str = ""  # names the least busy rank
    coverage: str = ""  # says how many ranks are in it
    # These two are of any other rank.
    peak_is_lower_bound: bool = False
    ops_not_counted: str | None = None


class LocalRank(Protocol):
    """This process's run and log, as the job's threads use them."""

    @property
    def run(self) -> Run: ...

    @property
    def lock(self) -> AbstractContextManager[object]:
        """Whoever holds it owns the run and the log. It is reentrant."""

    @property
    def has_first_line(self) -> bool: ...

    def set_quiet(self, quiet: bool) -> None:
        """Says whether another rank logs the job's regular lines."""

    def record(self, entry: AnyEntry) -> None: ...

    def own_findings(self) -> list[Finding]: ...

    def run_rules(self) -> None:
        """Logs what has settled, after passing its findings through `findings_to_log`."""


class SingleProcess:
    """A job of one process. `JobRank` overrides each method.

    No method raises, and none waits for more than a few seconds.

    Attributes:
        fail_on: the codes that other ranks' monitors are to fail on.
    """

    is_distributed = False
    fail_on: frozenset[str] = frozenset()

    def identify(self, start: Start) -> Start:
        """Returns `start`, with this process's place in the job."""
        return start

    def start(self, local: LocalRank, locator: Locator, timer: PhaseTimer) -> None:
        """Starts to take part. Call it once the devices are known."""

    def step_begin(self, traced: bool) -> None:
        """A step begins. In a job, none is routine."""

    def step_end(self) -> None:
        """A step has ended."""

    def warm_up_ended(self) -> None:
        """Collectives are timed from here on."""

    def take_waits(self) -> Waits | None:
        """Returns the time in collectives since the last call."""
        return None

    def findings_to_log(self, own: list[Finding], now: bool) -> list[Finding]:
        """What this process logs, given its `own` findings. With `now`, none waits for news."""
        return own

    def final_findings(
        self, own: Callable[[], list[Finding]], reported: list[Finding]
    ) -> list[Finding]:
        """What it logs at the end, when `reported` are the findings in its report."""
        return reported

    def other_ranks(self) -> Sequence[RankSummary]:
        """The other ranks that its report covers."""
        return ()

    def stalled(self, stall: Stall) -> None:
        """This process has stalled. Called on the watcher's thread."""

    def epoch(self, metrics: Metrics) -> Combined:
        """Returns the job's metrics for the epoch that has ended, given this process's."""
        return Combined(metrics, metrics)

    def interim(self, metrics: Metrics, log: Callable[[Combined], None]) -> None:
        """Passes `log` the job's metrics for an interim line, maybe later on another thread."""
        log(Combined(metrics, metrics))

    def failing(self, own: list[Finding]) -> list[Finding]:
        """The findings to raise after this step, if `own` are those that `fail_on` names here."""
        return own

    def gather(self) -> None:
        """Exchanges the last summaries. The fit has ended, and the verdict comes next."""

    def close(self, own: list[Finding]) -> list[Finding]:
        """Leaves the job after the verdict. Returns what to raise, as `failing` does."""
        return own

    def stop(self) -> None:
        """Leaves the job at once, after an interrupt. `gather` and `close` may have run in part."""
