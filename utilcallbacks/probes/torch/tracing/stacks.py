"""The stack above an op: who called it, and the calls that launch work or wait."""

import os
import sys
import threading
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

from ...sites import Position, Sources, position
from ...threads import frames_of
from . import private
from .callers import Callers
from .events import Caller
from .frames import named_on_line, outwards
from .layers import Layer, Layers

_HERE = os.path.dirname(__file__)
# The frames that torch puts between an op and a mode, to keep the mode from being compiled.
_BETWEEN = (os.path.join("torch", "_compile.py"), os.path.join("_dynamo", "eval_frame.py"))


class Stacks:
    """Reads the stacks of one step."""

    def __init__(self, sources: Sources, callers: Callers, layers: Layers) -> None:
        self._sources, self._callers, self._layers = sources, callers, layers
        self._thread = threading.get_ident()
        self._launches: set[tuple[CodeType, int]] = set()
        self._syncs: set[tuple[CodeType, int]] = set()

    @property
    def on_training_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def ran_inductor(self) -> bool:
        return any("torchinductor" in code.co_filename for code, _ in self._launches)

    def issuer(self) -> FrameType | None:
        """The frame that issued the op. The autograd engine's own threads have none."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            file = frame.f_code.co_filename
            if not file.startswith(_HERE) and not file.endswith(_BETWEEN):
                break
            frame = frame.f_back
        return frame

    def user_frame(self, frame: FrameType | None) -> FrameType | None:
        return self._sources.user_frame(frame)

    def text(self, user: FrameType | None) -> str:
        site = self._sources.site_of(user)
        return site.text if site else ""

    def caller(self, frame: FrameType | None) -> Caller:
        """Whose code, line and layer `frame` works for."""
        stack = ((f.f_code.co_filename, f.f_code.co_name, f.f_lineno or 0) for f in outwards(frame))
        caller = self._callers.of(stack, private.keras_pins_cpu())
        if caller.role in ("backward", "loader") or (
            caller.role == "framework" and not caller.site
        ):
            return caller
        return caller._replace(layer=self._layers.running(frame, self._is_users))

    def outsider(self, frame: FrameType | None) -> Layer | None:
        """A module at work outside the model, by the variable that it is called through."""
        found = self._layers.outsider(frame)
        if found is None:
            return None
        module, user = found[0], self.user_frame(found[1].f_back)
        variables = named_on_line(user, self.text(user)) if user else ()
        name = next((name for name, value, _ in variables if value is module), None)
        return Layer(name or type(module).__name__, module, False)

    def _is_users(self, file: str) -> bool:
        return self._sources.library(file) is None

    def note(self, frame: FrameType | None, launches: bool, waits: bool) -> None:
        """Remember what the call at `frame` does."""
        if frame is None:  # the training thread is in `backward()` meanwhile
            waiting = frames_of(self._thread)
            frame = next((f for f in waiting if "autograd" in f.f_code.co_filename), None)
        if frame is not None and launches:
            self._launches.add((frame.f_code, frame.f_lasti))
        if frame is not None and waits:
            self._syncs.add((frame.f_code, frame.f_lasti))

    def positions(self) -> tuple[set[Position], set[Position]]:
        """The calls that launched device work, and those that waited."""
        return (
            {position(*call) for call in self._launches},
            {position(*call) for call in self._syncs},
        )


def current_caller(models: Sequence[Any], sources: Sources) -> Caller:
    """Whose code is running, outside a traced step."""
    stacks = Stacks(sources, Callers(sources), Layers(models))
    return stacks.caller(stacks.issuer())
