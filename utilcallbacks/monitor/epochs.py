"""Works out the metrics and the line of each epoch, and of each stretch of a long one."""

from collections.abc import Callable, Mapping

from ..distributed.metrics import lowest_note
from ..distributed.single_process import Combined, SingleProcess
from ..outputs import text
from ..outputs.metrics import GpuMetrics, Metrics, Stretch, core_metrics, extra_metrics
from ..records.events import Epoch
from ..runtime import clock
from .collectors import Collectors
from .options import Options
from .recorder import Recorder
from .windows import Windows


class EpochMetrics:
    """Turns the closed windows into metrics, combined with those of the job's other ranks."""

    def __init__(
        self,
        options: Options,
        collectors: Collectors,
        windows: Windows,
        recorder: Recorder,
        job: SingleProcess,
    ) -> None:
        self._options = options
        self._gpu = collectors.gpu
        self._host = collectors.host
        self._windows = windows
        self._recorder = recorder
        self._job = job
        self._started_at = windows.closed_at
        self._epoch_from = windows.closed_at
        self._interim_from = windows.closed_at

    def interim_is_due(self, now: float) -> bool:
        return now - self._interim_from >= self._options.report_interval

    def interim(self, title: str, log: Callable[[str], None]) -> None:
        """Passes `log` a line for the time since the last one. In a job, that may come later."""
        now = clock.now()
        stretch = self._windows.take_interim()
        gpus = self._gpu.lately(now - self._interim_from) or {}
        self._interim_from = now
        self._job.interim(
            core_metrics(self._recorder.run, stretch, gpus),
            lambda combined: log(self._line(title, combined, stretch, gpus)),
        )

    def close(self, epoch: int) -> tuple[Metrics, str]:
        """Records the epoch. Returns the metrics for the framework, and the line for the log."""
        run = self._recorder.run
        now = self._windows.closed_at
        stretch = self._windows.take_epoch()
        gpus = self._gpu.epoch(now) or {}
        metrics = core_metrics(run, stretch, gpus)
        if self._options.metrics == "all":
            metrics |= extra_metrics(run, stretch, gpus, now - self._epoch_from, self._host.read())
        self._epoch_from = now
        self._interim_from = now
        combined = self._job.epoch(metrics)
        end_s = round(now - self._started_at, 4)
        self._recorder.add(Epoch(epoch, end_s, combined.recorded, of_job=bool(combined.coverage)))
        return combined.logged, self._line(f"epoch {epoch}", combined, stretch, gpus)

    def _line(
        self, title: str, combined: Combined, stretch: Stretch, gpus: Mapping[str, GpuMetrics]
    ) -> str:
        own_note = lowest_note({label: gpu.util_pct for label, gpu in gpus.items()})
        return text.metrics_line(
            title=" | ".join(filter(None, (title, combined.coverage))),
            metrics=combined.recorded,
            run=self._recorder.run,
            input_hidden=stretch.input_is_hidden,
            util_note=combined.util_note or own_note,
        )
