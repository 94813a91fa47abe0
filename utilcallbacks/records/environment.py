"""What the machine has and what the installed framework can reach: why a GPU is not used."""

from .base import Entry


class Machine(Entry, frozen=True, tag="machine"):
    """The driver and the cards, whether or not the run uses them."""

    system: str  # "Linux", "Windows" or "Darwin"
    wsl: bool = False
    container: bool = False
    nvml_error: int | None = None  # NVML's code if it could not start


class Build(Entry, frozen=True, tag="build"):
    """The engine that trains. Recorded when the weights are on the CPU."""

    engine: str
    version: str
    gpus: int = 0  # accelerators that it can use
    trainer: str | None = None  # "lightning", "keras" or "loop": who chose the device
