"""Which GPUs `CUDA_VISIBLE_DEVICES` leaves to a process."""

import re
from collections.abc import Sequence

# CUDA reads a number as `strtoul` does, so "2gpu" is 2.
_INDEX = re.compile(r"\+?([0-9]{1,9})")


def visible_gpus(mask: str | None, uuids: Sequence[str]) -> list[str]:
    """The UUIDs, or `MIG-` ids, that `mask` selects, in CUDA's order.

    `uuids` are NVML's, in index order and with their prefix. Numbers are taken as NVML's indices,
    which is a guess among unlike GPUs: CUDA counts the fastest first unless told otherwise.
    """
    if mask is None:
        return list(uuids)
    entries = [entry.strip() for entry in mask.split(",")]
    by_index = _INDEX.match(entries[0]) is not None  # the first entry sets the kind for all
    gpus: list[str] = []
    for entry in entries:
        gpu = _at_index(entry, uuids) if by_index else _by_id(entry, uuids)
        if gpu is None:  # an invalid entry ends the list
            break
        if gpu in gpus:  # and a repeated one hides every GPU
            return []
        gpus.append(gpu)
    return gpus


def _at_index(entry: str, uuids: Sequence[str]) -> str | None:
    number = _INDEX.match(entry)
    return uuids[int(number[1])] if number and int(number[1]) < len(uuids) else None


def _by_id(entry: str, uuids: Sequence[str]) -> str | None:
    if entry.startswith("MIG-"):  # slices are not among the GPUs, so it cannot be checked here
        return entry if uuids else None
    if not entry.startswith("GPU-"):
        return None
    matches = [uuid for uuid in uuids if uuid.lower().startswith(entry.lower())]
    return matches[0] if len(matches) == 1 else None
