"""Combines the metrics of a job's ranks."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from ..outputs.metrics import Metrics

# Memory is the fullest GPU's, which is the one that runs out. What is not listed is averaged.
_COMBINED: dict[str, Callable[[Sequence[float]], float]] = {
    **dict.fromkeys(("gpu/mem_peak_mib", "gpu/mem_reserved_mib", "gpu/mem_device_mib"), max),
    "gpu/mem_peak_is_lower_bound": max,
    **dict.fromkeys(("gpu/step_ms", "gpu/input_wait_pct", "gpu/temperature_c"), max),
    **dict.fromkeys(("gpu/weights_on_gpu_pct", "gpu/ops_on_gpu_pct"), min),
    **dict.fromkeys(("gpu/power_w", "gpu/energy_j", "gpu/samples_per_s"), sum),
    **dict.fromkeys(("gpu/tokens_per_s", "host/cpu_pct", "host/ram_mib"), sum),
}
_OF_EACH_RANK = (
    "util_pct",
    "mem_peak_mib",
    "mem_device_mib",
    "input_wait_pct",
    "power_w",
    "temperature_c",
)
_NUMBERED = re.compile(r"gpu/(\d+)/(\d+/)?")
# Every rank is sent what its callbacks see, so in a larger job each rank's keys are left out.
_MAX_RANKS_SHARED = 16


def job_metrics(by_rank: Mapping[int, Metrics], world_size: int, per_rank: bool) -> Metrics:
    """Returns the job's metrics.

    `per_rank` adds `gpu/<rank>/...`, and `gpu/<rank>/<gpu>/...` where a rank has several GPUs.
    """
    values: dict[str, list[float]] = defaultdict(list)
    of_gpus: Metrics = {}
    for rank, metrics in sorted(by_rank.items()):
        for key, value in metrics.items():
            if key[4:5].isdigit():
                of_gpus[f"gpu/{rank}/{key[4:]}"] = value
            else:
                values[key] += () if value is None else (value,)
    merged: Metrics = {
        key: round(_COMBINED.get(key, fmean)(known), 6) if known else None
        for key, known in values.items()
    }
    if not per_rank:
        return merged
    estimate = ["util_estimate_pct"] if "gpu/util_estimate_pct" in merged else []
    names = [*_OF_EACH_RANK, *estimate]
    for rank in range(world_size):
        own = by_rank.get(rank, {})
        merged.update((f"gpu/{rank}/{name}", own.get(f"gpu/{name}")) for name in names)
    return merged | of_gpus


def shared(metrics: Metrics, world_size: int) -> Metrics:
    """The part of a job's metrics that every rank gets."""
    small = world_size <= _MAX_RANKS_SHARED
    return {
        key: value
        for key, value in metrics.items()
        if not (numbered := _NUMBERED.match(key)) or (small and not numbered[2])
    }


def lowest_note(by_name: Mapping[str, float | None]) -> str:
    """The note that names the least busy of several GPUs or ranks, after their mean."""
    known = {name: pct for name, pct in by_name.items() if pct is not None}
    if len(known) < 2:
        return ""
    name = min(known, key=lambda name: known[name])
    return f" (lowest {known[name]:.0f}%, {name})"
