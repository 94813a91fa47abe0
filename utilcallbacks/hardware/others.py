"""Looks at the machine's other cards for this process. NVML opens no context on them."""

import os
from collections.abc import Sequence
from typing import Any

from ..records.environment import Machine
from ..records.gpus import Gpu, OtherGpu
from ..runtime import clock
from .neighbours import busy_by_pid, memory_by_pid
from .nvml import Nvml

# Listing processes is slow, and a context stays once it is opened, so the looks thin out.
_FIRST_GAP_S = 0.2
_LONGEST_GAP_S = 120.0
_MIN_LOOKS = 2
_WORKING_PCT = 2


class OtherGpuReader:
    """Create and `read` it on the sampler's thread."""

    def __init__(self, nvml: Nvml, machine: Machine) -> None:
        self.cards: tuple[OtherGpu, ...] = ()
        self._nvml = nvml
        self._machine = machine
        self._seen: dict[int, OtherGpu] = {}
        self._looks = 0
        self._gap_s = _FIRST_GAP_S
        self._due = 0.0

    def read(self, own: Sequence[Gpu]) -> None:
        count = len(self._machine.cards)
        now = clock.now()
        used = {card.index for card in own}
        unsure = any(card.index is None or card.mig for card in own)
        if now < self._due or not own or unsure or len(used) >= count:
            return
        self._due = now + self._gap_s
        self._gap_s = min(1.5 * self._gap_s, _LONGEST_GAP_S)
        handles = [self._nvml.call("nvmlDeviceGetHandleByIndex", index) for index in range(count)]
        held = [None if h is None else memory_by_pid(self._nvml, h) for h in handles]
        pid = _own_pid([held[index] or {} for index in range(count) if index in used])
        for index, processes in enumerate(held):
            if index not in used and processes is not None:
                self._seen[index] = self._look(index, handles[index], processes, pid)
        self._looks += 1
        if self._looks >= _MIN_LOOKS:
            seen = self._seen.values()
            self.cards = tuple(c for c in seen if c.index not in used and (c.held or c.free))

    def _look(
        self, index: int, handle: Any, processes: dict[int, int | None], pid: int | None
    ) -> OtherGpu:
        named = "CUDA_VISIBLE_DEVICES" in self._machine.variables
        before = self._seen.get(index) or OtherGpu(index, free=named)
        rates = self._nvml.call("nvmlDeviceGetUtilizationRates", handle)
        idle = rates is not None and rates.gpu < _WORKING_PCT
        if pid is None or pid not in processes:
            free = before.free and self._machine.cards[index].visible and idle and not processes
            return OtherGpu(index, worked=before.worked, free=free)
        busy = busy_by_pid(self._nvml, handle, set(processes))
        worked: bool | None = None
        if busy.get(pid, 0) >= _WORKING_PCT or (rates and not idle and len(processes) == 1):
            worked = True
        elif idle or busy:
            worked = False
        memory = self._nvml.call("nvmlDeviceGetMemoryInfo", handle)
        total = int(memory.total) if memory else None
        return OtherGpu(
            index, total, True, processes[pid], before.worked or worked, len(processes) > 1
        )


def _own_pid(on_own_cards: Sequence[dict[int, int | None]]) -> int | None:
    """The PID by which the driver knows this process, which in a container is the host's."""
    if any(os.getpid() in processes for processes in on_own_cards):
        return os.getpid()
    lone = {pid for processes in on_own_cards if len(processes) == 1 for pid in processes}
    return lone.pop() if len(lone) == 1 else None
