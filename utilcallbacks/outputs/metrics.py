"""An epoch's metrics: their keys, and how each is worked out."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean

from msgspec import structs

from ..analysis.peak import Peak
from ..analysis.run import Run, reserved_bytes
from ..analysis.totals import Totals, highest
from ..records.timing import Window
from ..records.units import MIB

Metrics = dict[str, float | None]
KEY_PREFIXES = ("gpu/", "host/")
IDLE_BELOW_PCT = 5


@dataclass
class GpuMetrics:
    """One GPU's readings over an epoch."""

    seconds_at: dict[float, float] = field(default_factory=lambda: defaultdict(float))  # by percent
    unreported: tuple[float, float] | None = None  # seconds, and a guess at their percent
    is_estimate: bool = False  # those two are from the stream, as the driver gives nothing
    readings: int = 0
    used_bytes: int | None = None
    temperature_c: int | None = None
    sums: dict[str, tuple[float, float]] = field(default_factory=dict)  # value x seconds, seconds

    def mean(self, name: str) -> float | None:
        """The mean over time of a field of the readings."""
        total, seconds = self.sums.get(name, (0, 0))
        return total / seconds if seconds else None

    @property
    def distribution(self) -> Mapping[float, float]:
        """Seconds at each utilization, with the guess."""
        seconds_at = dict(self.seconds_at)
        if self.unreported:
            seconds, pct = self.unreported
            seconds_at[pct] = seconds_at.get(pct, 0) + seconds
        return seconds_at

    @property
    def util_pct(self) -> float | None:
        """The mean utilization, as the driver gives it."""
        return None if self.is_estimate else self.busy_pct

    @property
    def busy_pct(self) -> float | None:
        """The mean utilization, which may be an estimate."""
        seconds_at = self.distribution
        total = sum(seconds_at.values())
        return sum(pct * seconds for pct, seconds in seconds_at.items()) / total if total else None


@dataclass
class Stretch:
    """The sum of the windows of an epoch, or of the time between two interim lines."""

    warm_up: Totals = field(default_factory=Totals)
    steady: Totals = field(default_factory=Totals)
    peak: Peak = field(default_factory=Peak)
    reserved_bytes: int | None = None
    ram_bytes: int | None = None

    def add(self, window: Window) -> None:
        totals = self.warm_up if window.warm_up else self.steady
        totals.add(structs.replace(window, stacks=()))  # no metric needs them
        self.peak.add(window)
        self.reserved_bytes = highest(self.reserved_bytes, reserved_bytes(window))
        if window.ram:
            self.ram_bytes = highest(self.ram_bytes, window.ram.peak_bytes)

    @property
    def peak_is_lower_bound(self) -> bool:
        """Whether the true peak may be above `gpu/mem_peak_mib`."""
        return self.peak.is_lower_bound

    @property
    def timed(self) -> Totals:
        """The steady windows, or the warm-up's if they have no step."""
        return self.steady if self.steady.steps else self.warm_up

    @property
    def input_is_hidden(self) -> bool:
        """Whether the GPU was at work for most of the time that the host waited for batches."""
        inputs = [phase for phase in self.timed.phases.values() if phase.kind == "input"]
        waited = sum(p.wait_s for p in inputs)
        host = sum(p.seconds for p in inputs)
        return sum(p.waits for p in inputs) > self.timed.steps / 2 and waited < host / 4


def core_metrics(run: Run, stretch: Stretch, gpus: Mapping[str, GpuMetrics]) -> Metrics:
    """The metrics that every epoch has.

    The estimate of utilization, and the peak's mark, have a key once there has been one.
    """
    gpus = _trusted(run, gpus)
    seconds_at = _pooled(gpus.values())
    timed = stretch.timed
    trace = run.traces.get("train")
    idle = sum(seconds for pct, seconds in seconds_at.items() if pct < IDLE_BELOW_PCT)
    step_s = timed.step_s or run.steady.step_s
    # Arrays need no starting: that time is TensorFlow's own, which at times pauses between epochs.
    arrays = (pipeline := run.pipelines.get("train")) and pipeline.kind == "arrays"
    waiting = timed.host_s("input") + (0 if arrays else timed.host_s("epoch-start"))
    estimates = [gpu.busy_pct for gpu in gpus.values() if gpu.is_estimate]
    has_estimate = bool(estimates) or run.had_estimate
    is_bound = stretch.peak_is_lower_bound
    has_bound = is_bound or run.had_peak_bound
    input_known = timed.input_seen and timed.steps and timed.seconds > 0
    return _rounded(
        {
            "gpu/util_pct": _mean(gpu.util_pct for gpu in gpus.values()),
            **({"gpu/util_estimate_pct": _mean(estimates)} if has_estimate else {}),
            "gpu/idle_pct": 100 * idle / sum(seconds_at.values()) if seconds_at else None,
            "gpu/mem_peak_mib": _mib(stretch.peak.bytes),
            **({"gpu/mem_peak_is_lower_bound": is_bound} if has_bound else {}),
            "gpu/mem_reserved_mib": _mib(stretch.reserved_bytes),
            "gpu/mem_device_mib": _mib(_sum(gpu.used_bytes for gpu in gpus.values())),
            "gpu/weights_on_gpu_pct": run.placement.on_gpu_pct if run.placement else None,
            "gpu/ops_on_gpu_pct": trace.on_gpu_pct if trace else None,
            "gpu/step_ms": None if step_s is None else 1e3 * step_s,
            "gpu/input_wait_pct": min(100 * waiting / timed.seconds, 100) if input_known else None,
            "host/ram_mib": _mib(stretch.ram_bytes),
        }
    )


def extra_metrics(
    run: Run,
    stretch: Stretch,
    gpus: Mapping[str, GpuMetrics],
    seconds: float,
    cpu_pct: float | None,
) -> Metrics:
    """What `metrics="all"` adds. `cpu_pct` is this process's use of the CPU."""
    gpus = _trusted(run, gpus)
    seconds_at = _pooled(gpus.values())
    timed = stretch.timed
    each = gpus.values()
    power = _sum(gpu.mean("power_w") for gpu in each)
    pipeline = run.pipelines.get("train")
    samples = timed.steps * (pipeline.batch_size or 0) if pipeline else 0
    wall_s = max(timed.seconds, timed.device_s)
    metrics: Metrics = {f"gpu/util_p{n}_pct": _percentile(seconds_at, n) for n in (10, 50, 90)}
    metrics |= {
        "gpu/power_w": power,
        "gpu/energy_j": None if power is None else power * seconds,
        "gpu/temperature_c": highest(*(gpu.temperature_c for gpu in each)),
        "gpu/sm_clock_mhz": _mean(gpu.mean("clock_mhz") for gpu in each),
        "gpu/sm_active_pct": _mean(gpu.mean("sm_active_pct") for gpu in each),
        "gpu/tensor_active_pct": _mean(gpu.mean("tensor_active_pct") for gpu in each),
        "gpu/samples_per_s": samples / wall_s if samples and wall_s > 0 else None,
        "host/cpu_pct": cpu_pct,
    }
    labels = run.placement.devices if run.placement else ()
    for label in labels if len(labels) > 1 else ():
        metrics |= per_gpu_metrics(re.sub(r".*\D", "", label) or "0", gpus.get(label, GpuMetrics()))
    return _rounded(metrics)


def token_metrics(stretch: Stretch, tokens: int) -> Metrics:
    """The rate of a stretch whose steps, with those of the warm-up, had `tokens` in all."""
    timed = stretch.timed
    if not (tokens and timed.steps and timed.seconds > 0):
        return {}
    per_step = tokens / (stretch.warm_up.steps + stretch.steady.steps)
    return _rounded({"gpu/tokens_per_s": per_step * timed.steps / timed.seconds})


def per_gpu_metrics(number: str, gpu: GpuMetrics) -> Metrics:
    """The metrics of one of several GPUs, under the framework's number for it."""
    return {
        f"gpu/{number}/util_pct": gpu.util_pct,
        f"gpu/{number}/mem_device_mib": _mib(gpu.used_bytes),
        f"gpu/{number}/power_w": gpu.mean("power_w"),
        f"gpu/{number}/temperature_c": gpu.temperature_c,
    }


def _trusted(run: Run, gpus: Mapping[str, GpuMetrics]) -> Mapping[str, GpuMetrics]:
    """The readings, less the utilization of a driver that is stuck."""
    if not run.util_is_stuck:
        return gpus
    return {label: replace(gpu, seconds_at={}, unreported=None) for label, gpu in gpus.items()}


def _pooled(gpus: Iterable[GpuMetrics]) -> Mapping[float, float]:
    """The seconds at each utilization, over all the GPUs whose driver gives it."""
    pooled: Counter[float] = Counter()
    for gpu in gpus:
        if not gpu.is_estimate:
            pooled.update(gpu.distribution)
    return +pooled


def _percentile(seconds_at: Mapping[float, float], rank: int) -> float | None:
    left = sum(seconds_at.values()) * rank / 100
    for pct in sorted(seconds_at):
        left -= seconds_at[pct]
        if left <= 0:
            return pct
    return None


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _mib(count: float | None) -> float | None:
    return None if count is None else count / MIB


def _rounded(metrics: Metrics) -> Metrics:
    return {key: None if v is None else round(float(v), 6) for key, v in metrics.items()}
