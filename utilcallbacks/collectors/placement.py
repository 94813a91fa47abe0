"""Asks the engine and the sampler for what changes seldom, and records it when it has changed."""

import re

from msgspec.structs import replace

from ..engines.base import Engine
from ..hardware.sampler import GpuSampler
from ..monitor.recorder import Recorder
from ..records.encoding import encodable
from ..records.events import End, OutOfMemory
from ..records.gpus import Gpu, Gpus, OtherGpus
from ..records.placement import Allocator, Device
from ..runtime import clock
from ..runtime.guard import Guard
from ..runtime.sites import Sources

_PLACEMENT_SHARE = 0.002  # of the run's time, for a model with so many tensors that it shows
_CHEAP_S = 0.003
_REQUEST = re.compile(r"(?i)(?:tried|trying) to allocate ([\d.]+) ?([KMGT]?)i?B")


class Evidence:
    """Each method returns whether it recorded something new."""

    def __init__(
        self, engine: Engine, sampler: GpuSampler, journal: Recorder, guard: Guard
    ) -> None:
        self.devices: tuple[Device, ...] = ()
        self._engine = engine
        self._sampler = sampler
        self._journal = journal
        self._guard = guard
        self._run = journal.run
        self._placement_due = 0.0

    def placement(self, urgent: bool = False) -> bool:
        started = clock.now()
        if started < self._placement_due and not urgent:
            return False
        placement = self._guard.run("weight placement", self._engine.placement)
        took = clock.now() - started
        self._placement_due = started + took / _PLACEMENT_SHARE if took > _CHEAP_S else 0
        if placement is None or encodable(placement) == self._run.placement:
            return False
        self._journal.add(placement)
        if set(placement.devices) - {device.label for device in self.devices}:
            found = self._guard.run("device identity", self._engine.devices, placement.devices)
            self.devices = found or tuple(Device(label) for label in placement.devices)
            self._sampler.watch(self.devices)
        return True

    def settings(self) -> bool:
        settings = self._guard.run("the settings check", self._engine.settings)
        if settings is None or encodable(settings) == self._run.settings:
            return False
        self._journal.add(settings)
        return True

    def hardware(self, overdue: bool = False) -> bool:
        """`overdue` records what is known even though the driver has not answered."""
        run = self._run
        sampler = self._sampler
        new = False
        if sampler.machine and not run.machine:
            self._journal.add(sampler.machine)
            new = True
        cards = tuple(reader.card for reader in sampler.readers)
        if not cards and (overdue or sampler.failed):
            cards = tuple(Gpu(device, unanswered=not sampler.failed) for device in self.devices)
        if cards and cards != run.cards:
            self._journal.add(Gpus(cards))
            new = True
        if (others := sampler.other_cards) != run.other_cards:
            self._journal.add(OtherGpus(others))
            new = True
        answered = overdue or sampler.surveyed.is_set()
        asks = run.placement and not run.on_gpu and not run.build and answered
        if asks and (build := self._guard.run("the framework's build check", self._engine.build)):
            self._journal.add(replace(build, trainer=run.start.adapter))
            new = True
        return new

    def end(
        self,
        end_s: float,
        error: BaseException | None,
        allocator: Allocator | None,
        sources: Sources,
    ) -> None:
        """Record how the fit ended."""
        if error is None:
            self._journal.add(End(end_s, "finished"))
            return
        failure = self._guard.run("memory readings", self._out_of_memory, error, allocator, sources)
        stopped = isinstance(error, KeyboardInterrupt | SystemExit)
        name = "an error" if type(error) is Exception and not error.args else type(error).__name__
        self._journal.add(End(end_s, "interrupted" if stopped else "failed", name, failure))

    def _out_of_memory(
        self, error: BaseException, allocator: Allocator | None, sources: Sources
    ) -> OutOfMemory | None:
        if not self._engine.is_out_of_memory(error):
            return None
        asked = _REQUEST.search(str(error))
        requested = (
            int(float(asked[1]) * 1024 ** " KMGT".index(asked[2].upper() or " ")) if asked else None
        )
        site = None
        traceback = error.__traceback__
        while traceback:
            code = traceback.tb_frame.f_code
            if sources.library(code.co_filename) is None:
                site = sources.site(code.co_filename, traceback.tb_lineno, code.co_name)
            traceback = traceback.tb_next
        return OutOfMemory(allocator, requested, site)
