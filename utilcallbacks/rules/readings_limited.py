"""A measurement is not available on this system.

The monitor reports it as missing, and never as 0. The finding says which figures you can still
trust. On PyTorch, a missing utilization can often be
[estimated](../reference/metrics.md#estimated-utilization) instead.

## Why it matters

Other tools may show 0 in place of a missing measurement, which looks like an idle GPU.

## How to fix it

Most causes come with the platform, and need no fix. A few are fixed in the environment.

Before, where the monitor has to guess which GPU a number refers to:

```sh
CUDA_VISIBLE_DEVICES=1 python train.py
```

After:

```sh
CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1 python train.py
```

## When it is reported

It is always info, and is reported only for a run on a GPU.

## Causes

- `wddm`, `wsl`: Windows and WSL do not give GPU memory by process, and Task Manager's default graph
  can show 0%. Trust the figures in the log.
- `container`: the driver does not list this process under its own PID, so it cannot be told from
  others on the GPU. Trust the figures for the whole GPU.
- `mig`: a MIG slice, or a partition of an AMD GPU, has no utilization reading. Trust the step time
  and the input wait. The memory figures are those of the slice.
- `unified-memory`: the GPU shares the machine's RAM. With NVIDIA, there is no figure for the whole
  GPU's memory. On a Mac or an AMD APU, that figure and the utilization include the display and
  other programs. Trust the memory in use and reserved.
- `no-nvml`: utilization or the whole GPU's memory is missing, because NVIDIA's NVML library did not
  start, this GPU's driver is not supported, or a call to it fails. Utilization is also left out if
  the driver reads 0% while the GPU has work queued. Trust the placement, the memory in use and the
  step time.
- `held-up`: long calls that hold the GIL, such as `json.loads`, delay the polling of AMD's or
  Apple's driver, or of the estimate. Utilization would read too low, so it is left out. Trust the
  step time and the input wait.
- `old-pynvml`: an outdated package, such as `nvidia-ml-py3`, has replaced the `pynvml` module of
  `nvidia-ml-py`. Uninstall it, which deletes that module, and then reinstall `nvidia-ml-py`.
- `free-threaded`: free-threaded Python cannot safely read another thread's stack, so slow lines are
  not found. Set `PYTHON_GIL=1` for a run to see them.
- No cause: the monitor had to guess from `CUDA_VISIBLE_DEVICES` which GPU the run uses. Set
  `CUDA_DEVICE_ORDER=PCI_BUS_ID`.
"""

from collections.abc import Iterator

from ..analysis.platforms import platform_of, system_of
from ..analysis.run import Run
from ..records.environment import OLD_PYNVML_CURE
from ..records.findings import Finding
from .core.context import Context
from .core.rule import Check, Rule, Topic, by_cause_or_message
from .core.settling import at_once

CODE = "readings-limited"

# For NVIDIA's GPUs, by cause: the message, and the advice.
_WORDING = {
    "wddm": (
        "Windows gives no memory by process, and Task Manager's default graph can show 0% for "
        "this work; trust the GPU figure here, which is nvidia-smi's",
        "In Task Manager, switch a graph from 3D to Cuda to see it.",
    ),
    "wsl": (
        "WSL gives no memory by process, and Task Manager's default graph can miss this work; "
        "trust the figures here",
        None,
    ),
    "container": (
        "the driver does not list this process under its own PID, as in a container, so it "
        "cannot be told from others on the card; the card's own figures hold",
        None,
    ),
    "mig": (
        "a MIG slice has no utilization reading, and its memory figures are the slice's; trust "
        "the step time and input wait",
        None,
    ),
    "unified-memory": (
        "this GPU shares the host's memory, so there is no whole-card figure; trust memory in use "
        "and reserved",
        None,
    ),
    "old-pynvml": (  # the log gives only the message of an info finding
        "pynvml is an outdated package's, such as nvidia-ml-py3's, so compute capability, MIG "
        f"slices, SM activity and other processes' work are not read. {OLD_PYNVML_CURE}",
        OLD_PYNVML_CURE,
    ),
}
# The messages for other makers' GPUs.
_OTHER_WORDING = {
    "mig": "the driver's figures are the whole card's and not this partition's, so they are not "
    "read; trust the step time, input wait and memory in use",
    "unified-memory": "this GPU shares the host's memory, and its utilization and whole-card "
    "memory include the display and other programs; memory in use and reserved are this run's",
}


def check(context: Context) -> Iterator[Finding]:
    """Find each reason that a reading is missing."""
    run = context.run
    if not run.on_gpu or all(gpu.unanswered for gpu in run.gpus):
        return
    is_nvidia = any(gpu.device.nvidia for gpu in run.gpus)
    for cause in _platform_limits(run):
        if is_nvidia:
            yield _finding(cause, *_WORDING[cause])
        elif cause in _OTHER_WORDING:
            yield _finding(cause, _OTHER_WORDING[cause])
    if run.machine and run.machine.free_threaded:
        yield _finding(
            "free-threaded",
            "free-threaded Python cannot read another thread's stack safely, so slow lines are not "
            "found; set PYTHON_GIL=1 for a run to see them",
        )
    known = [gpu for gpu in run.gpus if gpu.index is not None]
    if len(known) < len(run.gpus):
        yield _finding(
            "no-nvml",
            f"{_why_unknown(run)}, so utilization and the card's memory are not read; placement, "
            "memory in use and step times are",
        )
    unreadable = {
        reading
        for gpu in known
        for reading in gpu.unreadable
        if not gpu.mig and not (gpu.unified_memory and gpu.device.nvidia and reading == "memory")
    }
    if unreadable:
        what = " or ".join(sorted(unreadable, reverse=True))
        yield _finding("no-nvml", f"the driver does not give the card's {what}, so that is null")
    elif run.util_is_stuck:
        yield _finding(
            "no-nvml",
            "the driver reads 0% while the GPU has work queued, so its utilization is left out; "
            "trust the step time and input wait",
        )
    if run.util_held_up:
        yield _finding(
            "held-up",
            "long calls that hold the GIL keep the GPU from being polled, so a utilization that "
            "would read too low is left out; trust the step time and input wait",
        )
    if any(gpu.guessed for gpu in known):
        message = "which card this run uses is a guess, from CUDA_VISIBLE_DEVICES"
        yield _finding(None, message, "Set CUDA_DEVICE_ORDER=PCI_BUS_ID to make it right.")


def _why_unknown(run: Run) -> str:
    """Why no driver has found one of the run's GPUs."""
    platform = platform_of(run).name
    if platform == "cuda":
        if run.machine and run.machine.nvml_error is not None:
            return "NVML, NVIDIA's driver library, did not start"
        return "NVML does not know this device"
    if platform == "rocm":
        if system_of(run) == "Windows" or (run.machine and run.machine.wsl):
            return "AMD's driver is read only on Linux, outside WSL"
        return "the amdgpu driver's files for this GPU were not found"
    if platform == "mps":
        return "IOKit does not show which GPU this is, as on a Mac that has two"
    return "only NVIDIA's, AMD's and Apple's drivers are read"


def _platform_limits(run: Run) -> list[str]:
    """The causes that come with the system or the kind of GPU."""
    wddm = any(gpu.wddm for gpu in run.gpus)
    mig = any(gpu.mig for gpu in run.gpus)
    wsl = bool(run.machine and run.machine.wsl)
    in_container = bool(run.machine and run.machine.container)
    is_unlisted = any(
        gpu.listed is False or (gpu.listed is None and in_container)
        for gpu in run.gpus
        if gpu.index is not None
    )
    applies = {
        "wsl": wsl,
        "wddm": wddm and not wsl,
        "mig": mig,
        "unified-memory": any(gpu.unified_memory for gpu in run.gpus),
        "container": is_unlisted and not (wsl or wddm or mig),
        "old-pynvml": bool(run.machine and run.machine.old_pynvml),
    }
    return [cause for cause, holds in applies.items() if holds]


def _finding(cause: str | None, message: str, advice: str | None = None) -> Finding:
    return Finding(code=CODE, cause=cause, severity="info", message=message, advice=advice)


RULE = Rule(
    code=CODE,
    causes=(*_WORDING, "no-nvml", "held-up", "free-threaded"),
    checks=(Check(check, part="the rules about missing readings"),),
    topic=Topic.MONITOR,
    order=900,
    is_settled=at_once,
    subject=by_cause_or_message,
    fails_as_info=True,
)
