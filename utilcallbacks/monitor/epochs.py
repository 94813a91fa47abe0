"""The figures of each epoch, and of the stretches of a long one, with their lines."""

from collections.abc import Mapping

from ..collectors.gpu import GpuAggregator
from ..distributed.metrics import lowest_note
from ..distributed.single_process import Combined
from ..hardware.host import ProcessUse
from ..outputs import text
from ..outputs.metrics import GpuMetrics, Metrics, Stretch, core_metrics, extra_metrics
from ..records.events import Epoch
from ..runtime import clock
from ..runtime.guard import Guard
from .options import Options
from .recorder import Recorder
from .windows import Windows


class Epochs:
    """Close the last window before asking for figures."""

    def __init__(
        self,
        options: Options,
        journal: Recorder,
        windows: Windows,
        meter: GpuAggregator,
        guard: Guard,
    ) -> None:
        self.line: str | None = None  # of the epoch that has just ended, until it is said
        self._options = options
        self._journal = journal
        self._guard = guard
        self._windows = windows
        self._meter = meter
        self._host = ProcessUse()
        self._started = self._epoch_from = self._interim_from = windows.closed_at

    def interim_is_due(self, now: float) -> bool:
        return now - self._interim_from >= self._options.report_interval

    def interim(self, title: str) -> None:
        journal = self._journal
        now = clock.now()
        stretch, self._windows.interim = self._windows.interim, Stretch()
        cards = self._meter.lately(now - self._interim_from)
        self._interim_from = now

        def say(combined: Combined) -> None:
            journal.say(journal.announcer.line, self._line(title, combined, stretch, cards))

        journal.team.interim(core_metrics(journal.run, stretch, cards), say)

    def close(self, epoch: int) -> Metrics:
        """Record the epoch, and return what goes to the framework."""
        windows = self._windows
        run = self._journal.run
        now = windows.closed_at
        stretch = windows.epoch
        windows.epoch = Stretch()
        windows.interim = Stretch()
        cards = self._guard.run("GPU readings", self._meter.epoch, now) or {}
        metrics = core_metrics(run, stretch, cards)
        if self._options.metrics == "all":
            host = self._guard.run("host readings", self._host.read)
            metrics |= extra_metrics(run, stretch, cards, now - self._epoch_from, host)
        self._epoch_from = self._interim_from = now
        combined = self._journal.team.epoch(metrics)
        end_s = round(now - self._started, 4)
        self._journal.add(Epoch(epoch, end_s, combined.recorded, bool(combined.coverage)))
        self.line = self._line(f"epoch {epoch}", combined, stretch, cards)
        return combined.logged

    def _line(
        self, title: str, combined: Combined, stretch: Stretch, cards: Mapping[str, GpuMetrics]
    ) -> str:
        own_note = lowest_note({label: card.util_pct for label, card in cards.items()})
        return text.figures_line(
            " | ".join(filter(None, (title, combined.coverage))),
            combined.recorded,
            self._journal.run,
            stretch.input_is_hidden,
            combined.util_note or own_note,
        )
