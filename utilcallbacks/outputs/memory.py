"""The words for what holds the GPU's memory."""

from ..analysis.memory import MemorySplit
from ..records.units import MIB, size


def memory_parts(split: MemorySplit) -> list[tuple[str, str]]:
    """The name and the size of each part that is known, with a bound marked as one."""
    parts = (
        ("weights", split.weights_mib, ""),
        ("gradients", split.gradients_mib, ""),
        ("optimizer", split.optimizer_mib, ""),
        ("activations", split.activations_mib, "at least " if split.activations_is_bound else ""),
        ("headroom", split.headroom_mib, "at most " if split.is_bound else ""),
    )
    return [(name, f"{bound}{size(mib * MIB)}") for name, mib, bound in parts if mib is not None]


def memory_line(split: MemorySplit) -> str | None:
    """The verdict's line about memory, or None if nothing is known. Empty parts are left out."""
    shown = (part for part in memory_parts(split) if part[1] != size(0) or part[0] == "headroom")
    parts = ", ".join(f"{name} {text}" for name, text in shown)
    return f"memory: {parts}" if parts else None
