"""Finds the Trainer on the stack, since it gives its callbacks everything but itself."""

import threading
from types import FrameType
from typing import Any, NamedTuple

from ...records.events import Task
from ...runtime.threads import is_on_stack
from ..calls import frames_until, package_of

_PASSES: dict[str, Task] = {"evaluate": "evaluate", "predict": "predict"}


class TrainerCall(NamedTuple):
    """A call of a Trainer's training loop, `evaluate` or `predict`."""

    trainer: Any
    task: Task
    frame: FrameType
    thread: int

    def is_over(self) -> bool:
        return not is_on_stack(self.thread, self.frame)


def training_call(trainer_class: type) -> TrainerCall | None:
    """The call that sends `on_train_begin`. Its name varies, as subclasses replace the loop."""
    for frame in frames_until(None):
        if trainer := _trainer_of(frame, trainer_class):
            return TrainerCall(trainer, "fit", frame, threading.get_ident())
    return None


def pass_call(trainer_class: type) -> TrainerCall | None:
    """The innermost call of the Trainer's own `evaluate` or `predict`, whose end a hook tells."""
    for frame in frames_until(None):
        task = _PASSES.get(frame.f_code.co_name) if package_of(frame) == "transformers" else None
        if task and (trainer := _trainer_of(frame, trainer_class)):
            return TrainerCall(trainer, task, frame, threading.get_ident())
    return None


def _trainer_of(frame: FrameType, trainer_class: type) -> Any:
    owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
    return owner if issubclass(type(owner), trainer_class) else None
