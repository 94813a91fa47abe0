"""What the monitor asks of a framework about a job of several processes."""

from collections.abc import Sequence
from typing import Protocol

from .collective_timer import CollectiveTimer


class Store(Protocol):
    """The job's own key-value store. A call may block, and raises once the store is gone."""

    def under(self, name: str) -> "Store":
        """Returns a part of it, with keys of its own."""

    def put(self, key: str, value: bytes) -> None: ...

    def peek(self, key: str) -> bytes | None:
        """Returns the value, without waiting for the key to be set."""

    def peek_all(self, keys: Sequence[str]) -> list[bytes]:
        """Returns the values of keys that are all set."""

    def swap(self, key: str, old: bytes | None, new: bytes) -> bytes:
        """Sets the key if it holds `old`. Returns what it holds then."""

    def add(self, key: str, amount: int) -> int: ...

    def append(self, key: str, value: bytes) -> None: ...

    def delete(self, key: str) -> None: ...


class Job:
    """This process's place in a job. Making one talks to nobody."""

    rank: int
    world_size: int

    def connect(self) -> Store:
        """Returns the monitors' part of the store. Called on a background thread, and may block."""
        raise NotImplementedError

    def watch(self, timer: CollectiveTimer) -> None:
        """Tells `timer` of each collective from here on."""

    def close(self) -> None:
        """Undoes `watch`. It may come from another thread."""
