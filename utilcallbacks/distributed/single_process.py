"""The seam between one process's fit and the job around it. This base is a process on its own."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..outputs.metrics import Metrics
from ..records.events import Stall, Start
from ..records.findings import Finding
from ..records.job import Summary

if TYPE_CHECKING:
    from ..monitor.recorder import Recorder
    from .collective_timer import CollectiveTimer
    from .locator import Locator


class Combined(NamedTuple):
    """The figures of an epoch, or of a stretch of one."""

    recorded: Metrics  # for the record and the log
    logged: Metrics  # for the framework
    util_note: str = ""
    coverage: str = ""


class SingleProcess:
    """No method raises, and none waits for more than a few seconds."""

    stopwatch: "CollectiveTimer | None" = None
    fail_on: frozenset[str] = frozenset()  # what the other ranks ask for

    def stamp(self, start: Start) -> Start:
        """`start`, with this process's place in the job."""
        return start

    def start(self, journal: "Recorder", locator: "Locator") -> None:
        """Call once the devices are known."""

    def to_tell(self, own: list[Finding], now: bool) -> list[Finding]:
        """What this process says, given its own findings. `now` lets nothing wait for news."""
        return own

    def last_words(
        self, own: Callable[[], list[Finding]], reported: list[Finding]
    ) -> list[Finding]:
        """The same at the end, when `reported` are those in its report."""
        return reported

    def others(self) -> Sequence[Summary]:
        """The other ranks that its report covers."""
        return ()

    def stalled(self, stall: Stall) -> None:
        """Called on the watchdog's thread."""

    def epoch(self, metrics: Metrics) -> Combined:
        return Combined(metrics, metrics)

    def interim(self, metrics: Metrics, say: Callable[[Combined], None]) -> None:
        """`say` may be called later, from another thread."""
        say(Combined(metrics, metrics))

    def must_stop(self) -> bool:
        """Whether `failing` has to be asked after this very step."""
        return False

    def failing(self, own: list[Finding]) -> list[Finding]:
        """What to raise now, if `own` are the findings that fail here."""
        return own

    def gather(self) -> None:
        """The fit has ended, and the verdict comes next."""

    def close(self, own: list[Finding]) -> list[Finding]:
        """The verdict has been given. Returns what to raise, as `failing` does."""
        return own

    def stop(self) -> None:
        """Leave the job at once, after an interrupt. `gather` and `close` may have run in part."""
