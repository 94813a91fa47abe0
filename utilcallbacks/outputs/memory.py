"""The words for what holds the GPU's memory."""

from ..analysis.memory import MemorySplit
from ..records.units import MIB, size

_NEGLIGIBLE_SHARE = 0.1


def memory_parts(split: MemorySplit) -> list[tuple[str, str]]:
    """The name and the size of each part that is known, with a bound marked as one."""
    parts = (
        ("weights", split.weights_mib, ""),
        ("gradients", split.gradients_mib, ""),
        ("optimizer", split.optimizer_mib, ""),
        ("activations", split.activations_mib, "at least " if _may_be_more(split) else ""),
        ("headroom", split.headroom_mib, "at most " if split.is_bound else ""),
    )
    return [(name, f"{bound}{size(mib * MIB)}") for name, mib, bound in parts if mib is not None]


def _may_be_more(split: MemorySplit) -> bool:
    """Activations are the rest of the peak, at which the gradients may not have existed yet."""
    negligible_mib = _NEGLIGIBLE_SHARE * (split.activations_mib or 0)
    return bool(split.is_bound) or 0 < negligible_mib < (split.gradients_mib or 0)


def memory_line(split: MemorySplit) -> str | None:
    """The verdict's line about memory, or None if nothing is known. Empty parts are left out."""
    shown = (part for part in memory_parts(split) if part[1] != size(0) or part[0] == "headroom")
    parts = ", ".join(f"{name} {text}" for name, text in shown)
    return f"memory: {parts}" if parts else None
