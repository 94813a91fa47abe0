"""torch.distributed: this process's rank, the job's store, and its collectives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from typing_extensions import override

from ..collective_timer import CollectiveTimer
from ..job import Job, Store
from . import private
from .collectives import Collectives
from .gradients import Gradients
from .store import connect


def find_job(models: Sequence[Any], device: Callable[[], Any]) -> Job | None:
    """Returns this process's job, or None if it is alone. `device` gives the one that trains."""
    dist = torch.distributed
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    return _TorchJob(models, device)


class _TorchJob(Job):
    """A job of torch's default process group."""

    def __init__(self, models: Sequence[Any], device: Callable[[], Any]) -> None:
        self.rank = torch.distributed.get_rank()
        self.world_size = torch.distributed.get_world_size()
        self._models = models
        self._device = device
        self._store = private.default_store()
        self._watchers: list[Collectives | Gradients] = []

    @override
    def connect(self) -> Store:
        store, self._store = self._store, None  # whoever holds rank 0's keeps its port taken
        return connect(store, self.world_size)

    @override
    def watch(self, timer: CollectiveTimer) -> None:
        gradients = Gradients(timer)
        collectives = Collectives(timer, self._device, gradients.counted_until)
        self._watchers += (gradients, collectives)
        gradients.attach(self._models)
        collectives.attach()

    @override
    def close(self) -> None:
        for watcher in self._watchers:
            watcher.close()
        self._watchers = []
