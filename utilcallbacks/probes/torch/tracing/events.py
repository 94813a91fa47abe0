"""An op that touched the host, as plain data: no tensor or frame outlives its op."""

from typing import Literal, NamedTuple

from ....records.base import Site

Kind = Literal[
    "gpu",  # computes on the device
    "cpu",  # computes on the host
    "download",
    "upload",
    "fresh",  # a CPU tensor made from a list or a NumPy array
    "copy",  # moves or casts data within one device
    "free",  # a view, an allocation, or a read of a value
]
# Why the host waits. "upload" is a blocking copy; "kernel" is a wait that no caller can avoid.
Wait = Literal["scalar-read", "data-dependent-shape", "explicit", "upload", "kernel"]
Role = Literal["user", "library", "framework", "loader", "offload", "backward"]
HolderKind = Literal[
    "weight", "buffer", "optimizer-state", "metric-state",  # as in `Stray.kind`
    "module", "attribute",  # kept where `.to()` does not look
    "outsider",  # a module that is no part of the model
    "batch",
]  # fmt: skip


class Holder(NamedTuple):
    """What kept a CPU tensor before the step began."""

    kind: HolderKind
    name: str = ""
    bytes: int = 0


class Operand(NamedTuple):
    """A tensor that an op took or gave."""

    on_gpu: bool
    dtype: str
    elements: int
    bytes: int
    memory: int = 0  # equal for CPU tensors that share memory
    holder: Holder | None = None


class Caller(NamedTuple):
    """Whose code asked for an op."""

    role: Role
    site: Site | None = None  # the user's innermost line within the step
    library: str | None = None
    layer: str | None = None
    through_keras: bool = False  # Keras ops upload constants of their own
    pinned: bool = False  # under `keras.device("cpu")`


class Content(NamedTuple):
    """What an upload sent."""

    mark: int | None  # equal for equal data; None if it could not be read
    name: str | None = None  # the variable on the user's line
    lasting: bool = False  # a literal, a global or an attribute: it outlives the step


class Event(NamedTuple):
    """One op."""

    op: str
    kind: Kind
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    caller: Caller
    wait: Wait | None = None
    seconds: float = 0.0
    clock: float = 0.0  # seconds that the step has spent between ops so far
    gpu_ops: int = 0  # device ops so far
    forward: int | None = None  # for a built-in backward op, the index of its forward event
    content: Content | None = None
    no_kernel: bool = False  # the device could not run it

    @property
    def on_host(self) -> list[Operand]:
        return [operand for operand in (*self.inputs, *self.outputs) if not operand.on_gpu]

    @property
    def moved(self) -> list[Operand]:
        """The data that a download or an upload copied."""
        if self.kind == "download":
            return [operand for operand in self.inputs if operand.on_gpu]
        # The copy inside `torch.tensor(list, device=...)` shows only its result.
        return [operand for operand in self.inputs if not operand.on_gpu] or list(self.outputs)

    @property
    def elements(self) -> int:
        """Of the largest tensor that it handled on the host."""
        copies = self.kind in ("download", "upload")
        return max((o.elements for o in (self.moved if copies else self.on_host)), default=0)
