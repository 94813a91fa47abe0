"""A reading cannot be had here (info). It is null, never 0.

Other tools may show 0 in its place, so the finding says what to trust.

- `wddm`, `wsl`: memory by process is missing, and Task Manager's default graph can show 0%. Trust
  the figures in the log.
- `container`: which process on the card is this one is not known. Trust the card's own figures.
- `mig`: utilization is missing. Trust step time and input wait; memory is the slice's.
- `unified-memory`: the whole card's memory is missing. Trust memory in use and reserved.
- `no-nvml`: utilization or the card's memory is missing, with no NVML, another maker's GPU, or a
  failing call. Trust placement, memory in use and step times.
- null: which card this is was guessed from `CUDA_VISIBLE_DEVICES`. Set
  `CUDA_DEVICE_ORDER=PCI_BUS_ID`.
"""

from collections.abc import Iterator

from ..analysis.run import Run
from ..records.findings import Finding
from .core.context import Context
from .core.rule import Check, Rule, Topic, by_cause_or_message
from .core.settling import at_once

CODE = "readings-limited"

# By cause: the message, and the advice.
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
}


def check(context: Context) -> Iterator[Finding]:
    """Find each reason that a reading is missing."""
    run = context.run
    if not run.on_gpu or all(gpu.unanswered for gpu in run.gpus):
        return
    for cause in _platform_limits(run):
        yield _finding(cause, *_WORDING[cause])
    known = [gpu for gpu in run.gpus if gpu.index is not None]
    if len(known) < len(run.gpus):
        why = "NVML does not know this device"
        if run.machine and run.machine.nvml_error is not None:
            why = "NVML, NVIDIA's driver library, did not start"
        yield _finding(
            "no-nvml",
            f"{why}, so utilization and the card's memory are not read; placement, memory in use "
            "and step times are",
        )
    unreadable = {
        reading
        for gpu in known
        for reading in gpu.unreadable
        if not gpu.mig and not (gpu.unified_memory and reading == "memory")
    }
    if unreadable:
        what = " or ".join(sorted(unreadable, reverse=True))
        yield _finding("no-nvml", f"the driver does not give the card's {what}, so that is null")
    if any(gpu.guessed for gpu in known):
        message = "which card this run uses is a guess, from CUDA_VISIBLE_DEVICES"
        yield _finding(None, message, "Set CUDA_DEVICE_ORDER=PCI_BUS_ID to make it right.")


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
    }
    return [cause for cause, holds in applies.items() if holds]


def _finding(cause: str | None, message: str, advice: str | None = None) -> Finding:
    return Finding(code=CODE, cause=cause, severity="info", message=message, advice=advice)


RULE = Rule(
    code=CODE,
    causes=(*_WORDING, "no-nvml"),
    checks=(Check(check, part="the rules about missing readings"),),
    topic=Topic.MONITOR,
    order=900,
    is_settled=at_once,
    subject=by_cause_or_message,
    fails_as_info=True,
)
