"""Works out the metrics and the line of each epoch, and of each stretch of a long one."""

from collections.abc import Callable, Mapping

from ..distributed.metrics import lowest_note
from ..distributed.single_process import Combined, SingleProcess
from ..outputs import text
from ..outputs.metrics import (
    GpuMetrics,
    Metrics,
    Stretch,
    core_metrics,
    extra_metrics,
    token_metrics,
)
from ..records.events import Epoch
from ..runtime import clock
from .collectors import Collectors
from .loggers import LoggerQueue
from .options import Options
from .recorder import Recorder
from .windows import Windows

# However long the first epoch is, the loggers soon get a first point.
_FIRST_INTERIM_S = 20.0


class EpochMetrics:
    """Turns the closed windows into metrics, combined with those of the job's other ranks."""

    def __init__(
        self,
        options: Options,
        collectors: Collectors,
        windows: Windows,
        recorder: Recorder,
        job: SingleProcess,
        loggers: LoggerQueue,
    ) -> None:
        self._options = options
        self._gpu = collectors.gpu
        self._host = collectors.host
        self._windows = windows
        self._recorder = recorder
        self._job = job
        self._loggers = loggers
        self._started_at = windows.closed_at
        self._epoch_from = windows.closed_at
        self._interim_from = windows.closed_at
        self._row_from = windows.closed_at
        self._interim_gap_s = min(options.report_interval, _FIRST_INTERIM_S)

    @property
    def interim_due_at(self) -> float:
        return self._interim_from + self._interim_gap_s

    def interim(self, epoch: int, batches: int, log: Callable[[str], None]) -> None:
        """Gives `log` a line and the loggers a row, for the time since the last.

        `batches` are those of the epoch so far. In a job, the line and the row may come later.
        """
        now = clock.now()
        stretch = self._windows.take_interim()
        gpus = self._gpu.interim(now) or {}
        metrics = self._metrics(stretch, gpus, now - self._interim_from)
        self._start_interim(now)
        step = self._loggers.loggers.step()
        title = f"{self._title(epoch)}, step {batches if step is None else step:,}"

        def publish(combined: Combined) -> None:
            log(self._line(title, combined, stretch, gpus))
            self._loggers.add_row(combined.logged)

        self._job.interim(metrics, publish)

    def so_far(self) -> Metrics:
        """Returns the metrics of the epoch's closed windows, which stay a part of it."""
        now = self._windows.closed_at
        gpus = self._gpu.epoch_so_far(now) or {}
        metrics = self._metrics(self._windows.epoch_so_far(), gpus, now - self._epoch_from)
        return self._job.epoch(metrics).logged

    def row(self, tokens: int) -> Metrics:
        """Returns the metrics of the windows since the last call, which trained on `tokens`."""
        now = self._windows.closed_at
        stretch = self._windows.take_row()
        metrics = self._metrics(stretch, self._gpu.row(now) or {}, now - self._row_from)
        self._row_from = now
        return self._job.epoch(metrics | token_metrics(stretch, tokens)).logged

    def close(self, epoch: int) -> tuple[Metrics, str]:
        """Records the epoch. Returns the metrics for the framework, and the line for the log."""
        now = self._windows.closed_at
        stretch = self._windows.take_epoch()
        gpus = self._gpu.epoch(now) or {}
        metrics = self._metrics(stretch, gpus, now - self._epoch_from)
        self._host.restart()
        self._epoch_from = now
        self._start_interim(now)
        combined = self._job.epoch(metrics)
        end_s = round(now - self._started_at, 4)
        self._recorder.add(
            Epoch(
                epoch=epoch,
                end_s=end_s,
                metrics=combined.recorded,
                of_job=bool(combined.coverage),
                peak_is_lower_bound=combined.peak_is_lower_bound,
            )
        )
        return combined.logged, self._line(self._title(epoch), combined, stretch, gpus)

    def _start_interim(self, now: float) -> None:
        self._interim_from = now
        self._interim_gap_s = self._options.report_interval

    def _metrics(self, stretch: Stretch, gpus: Mapping[str, GpuMetrics], seconds: float) -> Metrics:
        run = self._recorder.run
        metrics = core_metrics(run, stretch, gpus)
        if self._options.metrics == "all":
            metrics |= extra_metrics(run, stretch, gpus, seconds, self._host.read())
        return metrics

    def _title(self, epoch: int) -> str:
        run = self._recorder.run
        task = run.start.task
        return f"epoch {epoch + run.framework.first_epoch}" if task == "fit" else task

    def _line(
        self, title: str, combined: Combined, stretch: Stretch, gpus: Mapping[str, GpuMetrics]
    ) -> str:
        own_note = lowest_note({label: gpu.util_pct for label, gpu in gpus.items()})
        return text.metrics_line(
            title=" | ".join(filter(None, (title, combined.coverage))),
            metrics=combined.recorded,
            run=self._recorder.run,
            input_hidden=stretch.input_is_hidden,
            peak_is_lower_bound=stretch.peak_is_lower_bound or combined.peak_is_lower_bound,
            ops_not_counted=self._recorder.run.ops_not_counted or combined.ops_not_counted,
            util_note=combined.util_note or own_note,
        )
