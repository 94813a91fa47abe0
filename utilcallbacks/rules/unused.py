"""Cards that the run takes and does not use: `gpus-unused` and `stray-context`."""

from collections.abc import Sequence

from ..analysis.run import Run
from ..records.findings import Finding, Severity
from ..records.gpus import OtherGpu
from ..records.thresholds import LIMITS
from ..records.units import size
from .attempt import Attempt, directly

_SPREAD = {
    "tensorflow": "build and compile the model in a tf.distribute.MirroredStrategy scope",
    "jax": "call keras.distribution.set_distribution(keras.distribution.DataParallel()) first",
    "lightning": "give the Trainer more devices",
    "torch": "run one process for each, with DistributedDataParallel",
}
_NAMES = {"tensorflow": "TensorFlow", "jax": "JAX"}


def unused_findings(run: Run, attempt: Attempt = directly) -> list[Finding]:
    """A card that another process holds or works on is that process's business."""
    if not run.on_gpu or run.steady.seconds < LIMITS.least_steady_s:
        return []
    ranked = run.start.world_size > 1
    # A rank's context on a busy card is a stray unless the driver says that the work is its own.
    idle = [
        c for c in run.other_cards if c.held and (c.worked is False or (ranked and not c.worked))
    ]
    # TensorFlow and JAX open every card that they can see. torch opens one only when told to.
    is_torch = run.start.engine == "torch"
    strays = [card for card in idle if is_torch and (ranked or not _is_pool(card))]
    held = [card for card in idle if card not in strays]
    free = [] if ranked else [card for card in run.other_cards if card.free]
    unused = attempt("the gpus-unused rule", _gpus_unused, run, held, free)
    stray = attempt("the stray-context rule", _stray, run, strays)
    return [finding for finding in (unused, stray) if finding]


def _gpus_unused(run: Run, held: Sequence[OtherGpu], free: Sequence[OtherGpu]) -> Finding | None:
    return _held(run, held) or _given_weights(run) or _free(run, free)


def _is_pool(card: OtherGpu) -> bool:
    return (card.own_bytes or 0) >= LIMITS.foreign_pool * (card.total_bytes or 1 << 62)


def _cards(cards: Sequence[OtherGpu]) -> str:
    numbers = ", ".join(str(card.index) for card in cards)
    return f"card{'s' if len(cards) > 1 else ''} {numbers} (nvidia-smi's numbering)"


def _amount(cards: Sequence[OtherGpu]) -> str:
    total = sum(card.own_bytes or 0 for card in cards)
    return size(total) if total else "memory"


def _unused(level: Severity, message: str, advice: str) -> Finding:
    return Finding(code="gpus-unused", severity=level, message=message, advice=advice)


def _spread(run: Run) -> str:
    return _SPREAD.get(run.start.adapter) or _SPREAD.get(run.start.engine, "use them all")


def _held(run: Run, cards: Sequence[OtherGpu]) -> Finding | None:
    if not cards:
        return None
    who = _NAMES.get(run.start.engine, "This process")
    return _unused(
        "warning" if any(_is_pool(card) or card.own_bytes is None for card in cards) else "info",
        f"{who} holds {_amount(cards)} on {_cards(cards)}, and runs nothing there. Memory is not "
        "utilization: taking it does not put a card to work, and a cap on it does not limit how "
        "busy the card that trains is.",
        f"To train on them all, {_spread(run)}. To leave them to others, hide them with "
        "CUDA_VISIBLE_DEVICES.",
    )


def _given_weights(run: Run) -> Finding | None:
    measured = [use for use in run.uses.values() if use.measured_s >= LIMITS.least_steady_s]
    busy = {use.label: use.busy_s / use.measured_s for use in measured}
    idle = [label for label, share in busy.items() if share < LIMITS.unused_util]
    if not idle or max(busy.values()) < LIMITS.used_util:
        return None
    top = max(busy, key=lambda label: busy[label])
    return _unused(
        "warning",
        f"There are weights on {', '.join(idle)}, but next to no work, while {top} is "
        f"{busy[top]:.0%} busy.",
        "Check that each batch is split over the cards, and has at least a sample for each. If the "
        "model is split by layer, move more of it there.",
    )


def _free(run: Run, cards: Sequence[OtherGpu]) -> Finding | None:
    if not cards:
        return None
    message = f"CUDA_VISIBLE_DEVICES also names {_cards(cards)}, which nothing uses"
    return _unused("info", message, f"To train on them all, {_spread(run)}.")


def _stray(run: Run, cards: Sequence[OtherGpu]) -> Finding | None:
    if not cards:
        return None
    own = run.cards[0].device.label if run.cards else "device"
    rank = "local_rank" if run.start.world_size > 1 else repr(own)
    return Finding(
        code="stray-context",
        # On a card that is otherwise empty, a context takes nothing from anybody.
        severity="warning" if any(card.shared or _is_pool(card) for card in cards) else "info",
        message=f"This process trains on {own}, and also has a CUDA context that holds "
        f"{_amount(cards)} on {_cards(cards)}.",
        advice=f"Call torch.cuda.set_device({rank}) before any other CUDA call, and give "
        'torch.load a map_location. Until then a bare "cuda" is the first card.',
    )
