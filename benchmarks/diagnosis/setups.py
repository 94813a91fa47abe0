"""Describes a fit, a fault that can be planted in it, and a case that joins the two."""

from dataclasses import dataclass, field, fields
from typing import Any

FRAMEWORKS = {
    "lightning": "Lightning",
    "keras_torch": "Keras on torch",
    "keras_tensorflow": "Keras on TensorFlow",
}


@dataclass(frozen=True)
class Setup:
    """One fit. Times are in milliseconds, and the defaults are healthy."""

    framework: str  # a key of FRAMEWORKS
    gpu: float = 20  # of a step
    backward: float = 0  # the share of `gpu` that is queued after the step's own code has run
    kernels: int = 1  # of a step; the host runs at most about a thousand ahead
    batch: int = 16
    steps: int = 0  # in an epoch; 0 is one epoch that lasts the whole run
    layers: int = 0  # more of them, each a few tiny ops

    source: str = ""  # of a Keras fit: "pydataset", "generator", "dataloader" or "tf.data"
    load: float = 0  # to make a batch
    load_by: str = "sleep"  # a key of `work.KINDS`; in tf.data, also "ops"
    workers: int = 0
    persistent: bool = True
    worker_start: float = 0
    threads: int = 1  # of each worker
    cores: int = 0  # to which the process is confined
    batch_mib: int = 0
    prefetch: bool = True
    parallel: bool = True
    shuffle: str = ""  # "before" or "after" the costly stage
    executions: int = 1  # Keras's steps_per_execution

    sync: str = ""  # how the step waits for the GPU
    host: float = 0  # host code in the step
    host_by: str = "sleep"
    host_in: str = "step"
    placed: str = ""  # work or tensors that are on the CPU
    size: int = 0  # of that work
    slow: str = ""  # a slow path, or something that recompiles

    chore: str = ""  # "checkpoint", "logger", "callback", "gc" and the like
    chore_ms: float = 0
    chore_in: str = "epoch"
    validation: int = 0  # steps
    validation_load: float = 0
    validate_every: int = 1

    @property
    def name(self) -> str:
        """The framework and the fields that differ from the defaults. It names the run's folder."""
        changed = (f for f in fields(self)[1:] if getattr(self, f.name) != f.default)
        return ",".join([self.framework, *(f"{f.name}={getattr(self, f.name)}" for f in changed)])


@dataclass(frozen=True)
class Fault:
    """A planted fault: the fields of `Setup` with it (`broken`) and after its fix (`fixed`).

    `finding` is what should be reported: "code/cause", or a code that has no causes.
    """

    finding: str
    broken: dict[str, Any]
    fixed: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """Some faults planted in a fit whose other settings are `base`.

    A case with no faults is a healthy run that looks as if it had one.
    """

    framework: str
    title: str
    faults: tuple[Fault, ...]
    base: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.framework}: {self.title}"

    def setup(self, fix: Fault | None = None) -> Setup:
        """The run with all its faults, but for the one to `fix`."""
        values = dict(self.base)
        for fault in self.faults:
            values |= fault.fixed if fault is fix else fault.broken
        return Setup(self.framework, **values)

    @property
    def setups(self) -> list[Setup]:
        """The run with all its faults, then one run for each fault in which it is fixed."""
        return [self.setup(), *map(self.setup, self.faults)]
