"""Describes how the input shapes of two batches differ, to explain a recompilation."""

from collections.abc import Sequence


def describe_shape_change(before: Sequence[object] | None, after: Sequence[object]) -> str | None:
    """Return a clause that names the first input whose shape differs, or None if none does."""
    pairs = zip(before or (), after, strict=False)
    return next((f"input shape {old} became {new}" for old, new in pairs if old != new), None)
