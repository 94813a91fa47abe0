"""What the monitor could not see: `readings-limited` and `monitor-degraded`."""

from ..analysis.run import Run
from ..records.events import Degraded
from ..records.findings import Finding

_TEXTS = {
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


def reading_findings(run: Run) -> list[Finding]:
    """One finding for each reason that a reading is missing."""
    if not run.on_gpu or all(card.unanswered for card in run.cards):
        return []
    cards = run.cards
    machine = run.machine
    wddm = any(card.wddm for card in cards)
    mig = any(card.mig for card in cards)
    wsl = bool(machine and machine.wsl)
    known = [card for card in cards if card.index is not None]
    boxed = bool(machine and machine.container)
    hidden = any(card.listed is False or (card.listed is None and boxed) for card in known)
    causes = {
        "wsl": wsl,
        "wddm": wddm and not wsl,
        "mig": mig,
        "unified-memory": any(card.unified_memory for card in cards),
        "container": hidden and not (wsl or wddm or mig),
    }
    found = [_limited(cause, *_TEXTS[cause]) for cause, applies in causes.items() if applies]
    if len(known) < len(cards):
        started = not machine or machine.nvml_error is None
        why = (
            "NVML does not know this device"
            if started
            else "NVML, NVIDIA's driver library, did not start"
        )
        message = (
            f"{why}, so utilization and the card's memory are not read; placement, memory in use "
            "and step times are"
        )
        found.append(_limited("no-nvml", message))
    missing = {
        what
        for card in known
        for what in card.unreadable
        if not card.mig and not (card.unified_memory and what == "memory")
    }
    if missing:
        what = " or ".join(sorted(missing, reverse=True))
        message = f"the driver does not give the card's {what}, so that is null"
        found.append(_limited("no-nvml", message))
    if any(card.guessed for card in known):
        message = "which card this run uses is a guess, from CUDA_VISIBLE_DEVICES"
        found.append(_limited(None, message, "Set CUDA_DEVICE_ORDER=PCI_BUS_ID to make it right."))
    return found


def degraded_findings(run: Run) -> list[Finding]:
    """One finding for each part that failed."""
    return [degraded_finding(failure) for failure in run.degraded]


def degraded_finding(failure: Degraded) -> Finding:
    message = f"turned off {failure.part} after an error, and training goes on: {failure.error}"
    return Finding(code="monitor-degraded", severity="info", message=message)


def _limited(cause: str | None, message: str, advice: str | None = None) -> Finding:
    return Finding(
        code="readings-limited", cause=cause, severity="info", message=message, advice=advice
    )
