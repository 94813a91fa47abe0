"""What the life cycle asks of a framework about a job of several processes."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ..engines.base import DeviceStream


class Store(Protocol):
    """The job's own key-value store. A call may block, and raises once the store is gone."""

    def under(self, name: str) -> "Store":
        """A part of it, with keys of its own."""

    def put(self, key: str, value: bytes) -> None: ...

    def peek(self, key: str) -> bytes | None:
        """The value, without waiting for the key to be set."""

    def peek_all(self, keys: Sequence[str]) -> list[bytes]:
        """The values of keys that are all set."""

    def swap(self, key: str, old: bytes | None, new: bytes) -> bytes:
        """Set the key if it holds `old`. Returns what it holds then."""

    def add(self, key: str, amount: int) -> int: ...

    def append(self, key: str, value: bytes) -> None: ...

    def delete(self, key: str) -> None: ...


class CollectiveListener(Protocol):
    """Told of each collective, on the thread that makes it. No method raises."""

    thread: int  # the one that trains
    steps: int  # that have ended
    timing: bool  # False in steps that are not timed

    def attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run a probe's own code, and contain its failure."""

    def enter(self, new: bool) -> None:
        """A collective begins or, if not `new`, is waited for. `leave` follows."""

    def leave(self) -> None: ...

    def now(self, queue: "DeviceStream | None" = None) -> Any:
        """A time for `count`: in the device's main queue, or in another."""

    def count(self, first: Any, last: Any) -> None:
        """The time between the two went to a collective."""


class Job:
    """This process's place in a job. Making one talks to nobody."""

    rank: int
    world_size: int

    def connect(self) -> Store:
        """The monitors' part of the store. Called on a background thread, and may block."""
        raise NotImplementedError

    def watch(self, stopwatch: CollectiveListener) -> None:
        """Report collectives from here on."""

    def close(self) -> None:
        """Undo `watch`. It may come from another thread."""
