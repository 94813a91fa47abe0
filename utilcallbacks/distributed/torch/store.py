"""The monitors' part of torch's store, read only in ways that never wait for a key."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

_TIMEOUT = timedelta(seconds=10)
_NEVER = b"\0unset"
# Each client is an open file in rank 0's process, which may have only 1,024 for everything.
_MAX_CLIENTS = 256


def connect(store: Any, world_size: int) -> "TorchStore":
    """Opens it, with a client of its own where it can, so training's calls never wait for ours."""
    base = store
    while isinstance(base, torch.distributed.PrefixStore):
        base = base.underlying_store
    over_tcp = isinstance(base, torch.distributed.TCPStore)
    if over_tcp and world_size <= _MAX_CLIENTS and hasattr(store, "clone"):
        store = store.clone()
        store.set_timeout(_TIMEOUT)
    # torchrun keeps its store when it restarts the ranks.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return TorchStore(store).under(f"utilcallbacks/{attempt}")


class TorchStore:
    """A `Store` on one of torch's."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def under(self, name: str) -> "TorchStore":
        return TorchStore(torch.distributed.PrefixStore(name, self._store))

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def peek(self, key: str) -> bytes | None:
        """Reads without `get`, which would wait for a missing key and hold the client's lock."""
        value = self.swap(key, _NEVER, b"")
        return None if value == _NEVER else value

    def peek_all(self, keys: Sequence[str]) -> list[bytes]:
        return list(self._store.multi_get(list(keys))) if keys else []

    def swap(self, key: str, old: bytes | None, new: bytes) -> bytes:
        return bytes(self._store.compare_set(key, old or b"", new))

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))

    def append(self, key: str, value: bytes) -> None:
        self._store.append(key, value)

    def delete(self, key: str) -> None:
        self._store.delete_key(key)
