"""What the driver says of the cards that the run uses."""

from .base import Entry, Part
from .placement import Device


class Gpu(Part, frozen=True):
    """One of the run's devices, and what can be read of it."""

    device: Device
    index: int | None = None  # nvidia-smi's number; None if NVML does not know the card
    name: str | None = None
    total_bytes: int | None = None
    capability: tuple[int, int] | None = None
    max_clock_mhz: int | None = None
    unanswered: bool = False  # the driver has said nothing yet
    guessed: bool = False  # matched through CUDA_VISIBLE_DEVICES rather than by identity
    wddm: bool = False
    mig: bool = False
    unified_memory: bool = False
    listed: bool | None = None  # NVML lists this process under its own PID
    unreadable: tuple[str, ...] = ()  # "utilization", "memory"

    @property
    def capacity(self) -> int | None:
        return self.total_bytes or self.device.total_bytes


class Gpus(Entry, frozen=True, tag="cards"):
    """Recorded once the cards are known, and again when what can be read changes."""

    cards: tuple[Gpu, ...]


class GpuUse(Part, frozen=True):
    """One card over one window of time."""

    label: str
    measured_s: float = 0  # time for which utilization is known
    busy_s: float = 0
    used_bytes: int | None = None  # the most that the whole card held
    own_bytes: int | None = None  # the most that this process held
    throttled_s: float = 0
    throttle_reasons: int = 0  # NVML's bits, less those that are normal
    throttled_clock_mhz: int | None = None
    throttled_temperature_c: int | None = None
    strangers: int = 0  # other people's processes on it
    strangers_bytes: int = 0
    strangers_busy_s: float = 0


class OtherGpu(Part, frozen=True):
    """A card of the machine that holds none of the run's weights."""

    index: int  # nvidia-smi's number
    total_bytes: int | None = None
    held: bool = False  # this process has a context on it
    own_bytes: int | None = None
    worked: bool | None = None  # for this process, at some look; None if that cannot be told
    shared: bool = False  # with some other process
    free: bool = False  # CUDA_VISIBLE_DEVICES names it, and no look has found anything on it


class OtherGpus(Entry, frozen=True, tag="other-cards"):
    """Those that are `held` or `free`. Recorded when that changes."""

    cards: tuple[OtherGpu, ...]
