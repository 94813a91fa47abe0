"""Which cards this process and its descendants use, when no framework is there to say."""

import os
from dataclasses import dataclass
from typing import Any

import psutil

from ..records.environment import Machine
from ..records.placement import Device
from ..records.units import MIB
from .nvml import Nvml

_CONTEXT_BYTES = 64 * MIB  # the smallest CUDA context is larger
_WORKING_PCT = 5


@dataclass
class Tenancy:
    """One card or MIG slice, as of the latest look."""

    device: Device
    handle: Any
    visible: bool
    earlier_pids: frozenset[int]  # there before the command began
    earlier_bytes: int | None
    used: bool = False  # by the command, at some time
    listed: bool = False  # the driver has named one of its PIDs; otherwise `used` is inferred
    own_bytes: int | None = None
    strangers: int = 0
    strangers_bytes: int = 0


class Tenants:
    """Create it before the command starts. Every call may block in the driver."""

    def __init__(self, nvml: Nvml, machine: Machine) -> None:
        self._nvml = nvml
        self._boxed = machine.container or machine.wsl
        self._family: set[int] = set()
        self._cards: list[Tenancy] = []
        for index in range(len(machine.cards)):
            if (card := nvml.call("nvmlDeviceGetHandleByIndex", index)) is None:
                continue
            slices = self._slices(card)
            for number, handle in slices or [(None, card)]:
                label = f"GPU {index}" + ("" if number is None else f" slice {number}")
                if uuid := nvml.call("nvmlDeviceGetUUID", handle):
                    device = Device(label, uuid=uuid.removeprefix("GPU-").removeprefix("MIG-"))
                    before = frozenset(self._processes(handle)), self._used_bytes(handle)
                    self._cards.append(
                        Tenancy(device, handle, machine.cards[index].visible, *before)
                    )

    def look(self) -> list[Tenancy]:
        """The cards that the command has used so far."""
        if not self._cards:
            return []
        # The driver may list a process for a moment after it has ended.
        before, self._family = self._family, _family()
        held = [self._processes(card.handle) for card in self._cards]
        for card, processes in zip(self._cards, held, strict=True):
            if own := processes.keys() & (self._family | before):
                card.used = card.listed = True
                _share(card, processes, own)
            elif card.listed:
                _share(card, processes, set())
        if not any(card.listed for card in self._cards):
            for card, processes in zip(self._cards, held, strict=True):
                self._infer(card, processes)
        return [card for card in self._cards if card.used]

    def _infer(self, card: Tenancy, processes: dict[int, int | None]) -> None:
        """In a container or under WSL the driver lists the host's PIDs, or none."""
        if not card.visible:
            return
        new = processes.keys() - card.earlier_pids
        own = {pid for pid in new if self._boxed or not psutil.pid_exists(pid)}
        card.used = card.used or bool(own) or (not processes and self._is_active(card))
        _share(card, processes, own)

    def _is_active(self, card: Tenancy) -> bool:
        now = self._used_bytes(card.handle)
        before = card.earlier_bytes
        if now is not None and before is not None and now - before >= _CONTEXT_BYTES:
            return True
        # Outside a container, work with no compute process is a desktop's.
        rates = self._boxed and self._nvml.call("nvmlDeviceGetUtilizationRates", card.handle)
        return bool(rates and _WORKING_PCT <= rates.gpu <= 100)

    def _slices(self, card: Any) -> list[tuple[int | None, Any]]:
        if (self._nvml.call("nvmlDeviceGetMigMode", card) or [0])[0] != 1:
            return []
        count = min(self._nvml.call("nvmlDeviceGetMaxMigDeviceCount", card) or 0, 64)
        found = (
            (number, self._nvml.call("nvmlDeviceGetMigDeviceHandleByIndex", card, number))
            for number in range(count)
        )
        return [(number, handle) for number, handle in found if handle is not None]

    def _processes(self, handle: Any) -> dict[int, int | None]:
        listed = self._nvml.call("nvmlDeviceGetComputeRunningProcesses", handle) or []
        sizes = {process.pid: process.usedGpuMemory for process in listed}
        return {pid: size if size and size < 1 << 50 else None for pid, size in sizes.items()}

    def _used_bytes(self, handle: Any) -> int | None:
        memory = self._nvml.call("nvmlDeviceGetMemoryInfo", handle)
        return int(memory.used) if memory else None


def _share(card: Tenancy, processes: dict[int, int | None], own: set[int]) -> None:
    others = processes.keys() - own
    card.own_bytes = sum(processes[pid] or 0 for pid in own) or None
    card.strangers = len(others)
    card.strangers_bytes = sum(processes[pid] or 0 for pid in others)


def _family() -> set[int]:
    try:
        descendants = psutil.Process().children(recursive=True)
    except psutil.Error:
        descendants = []
    return {os.getpid(), *(process.pid for process in descendants)}
