"""Numbers as they read in a message."""

from collections.abc import Iterable

MIB = 1 << 20
GIB = 1 << 30
_MAX_RUNS = 12


def size(count: float) -> str:
    """A number of bytes, with its unit."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (1 << 10, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    """A length of time, with its unit."""
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 else f"{seconds * 1e3:.1f} ms"


def amount(count: int) -> str:
    """A count, shortened from ten thousand on."""
    for unit, name in ((1e9, "B"), (1e6, "M")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count / 1e3:.1f} k" if count >= 10_000 else f"{count:,}"


def percent(pct: float) -> str:
    """A percentage that reads 0% or 100% only when it is exactly that."""
    if 99 < pct < 100:
        return f"{min(pct, 99.9):.1f}%"
    return f"{max(pct, 0.1):.1f}%" if 0 < pct < 1 else f"{pct:.0f}%"


def plural(count: int, noun: str) -> str:
    """A count and its noun."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranks(numbers: Iterable[int]) -> str:
    """As in "ranks 0-3, 7". A long list is cut short."""
    ordered = sorted(numbers)
    runs: list[list[int]] = []
    for number in ordered:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = runs[:_MAX_RUNS]
    rest = sum(last - first + 1 for first, last in runs[_MAX_RUNS:])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in shown)
    return f"rank{'s' if len(ordered) > 1 else ''} {listed}{f' and {rest:,} more' if rest else ''}"


def coverage(known: int, world_size: int) -> str:
    """How much of a job some figures are of."""
    return f"{world_size:,} ranks" if known == world_size else f"{known:,} of {world_size:,} ranks"
