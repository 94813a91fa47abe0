"""Finds the Trainer on the stack, since it gives its callbacks everything but itself."""

import threading
import weakref
from types import FrameType
from typing import Any

from ...records.events import Task
from ...runtime.threads import is_on_stack
from ..calls import frames_until, package_of

_PASSES: dict[str, Task] = {"evaluate": "evaluate", "predict": "predict"}


class TrainerCall:
    """A call of a Trainer's training loop, `evaluate` or `predict`, on the current thread."""

    def __init__(self, trainer: Any, task: Task, frame: FrameType) -> None:
        self.task = task
        self._trainer = weakref.ref(trainer)
        self._frame: FrameType | None = frame
        self._thread = threading.get_ident()

    @property
    def trainer(self) -> Any:
        """The frame keeps it alive until `release`, and after that only the script does."""
        return self._trainer()

    def is_over(self) -> bool:
        frame = self._frame
        return frame is None or not is_on_stack(self._thread, frame)

    def release(self) -> None:
        self._frame = None


def training_call(trainer_class: type) -> TrainerCall | None:
    """The call that sends `on_train_begin`. Its name varies, as subclasses replace the loop."""
    for frame in frames_until(None):
        if trainer := _trainer_of(frame, trainer_class):
            return TrainerCall(trainer, "fit", frame)
    return None


def pass_call(trainer_class: type) -> TrainerCall | None:
    """The innermost call of the Trainer's own `evaluate` or `predict`, whose end a hook tells."""
    for frame in frames_until(None):
        task = _PASSES.get(frame.f_code.co_name) if package_of(frame) == "transformers" else None
        if task and (trainer := _trainer_of(frame, trainer_class)):
            return TrainerCall(trainer, task, frame)
    return None


def _trainer_of(frame: FrameType, trainer_class: type) -> Any:
    owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
    return owner if issubclass(type(owner), trainer_class) else None
