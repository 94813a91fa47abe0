"""A base class that both of Lightning's packages take for their own `Callback`."""

import sys
from typing import TYPE_CHECKING, Any

from ..extras import installed

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# Lightning gives each callback these methods of the module's, which would keep the model alive.
_LENT = ("log", "log_dict")
_IN_EACH_STEP = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


def _callback_classes() -> tuple[type, ...]:
    """The `Callback` of each package in use. Importing the other would take long, for nothing."""
    in_use = tuple(name for name in _PACKAGES if sys.modules.get(name))
    return tuple(p.Callback for p in installed(in_use or _PACKAGES, "lightning", "lightning"))


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Either
else:
    _Either = type("Callback", _callback_classes(), {})


class Callback(_Either):
    """Derives from the `Callback` of each Lightning package that is in use.

    It takes on the other package's class too, if that has been imported by the time one is made.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(classes := _callback_classes()) > len(_Either.__bases__):
            _Either.__bases__ = classes
        return super().__new__(cls)

    def _skip_step_hooks(self, unless_overridden_from: type) -> None:
        """Hides the hooks of each step. Lightning passes over one that is not callable."""
        for hook in _IN_EACH_STEP:
            if getattr(type(self), hook) is getattr(unless_overridden_from, hook):
                self.__dict__.setdefault(hook, None)

    def _forget_trainer(self) -> None:
        """Drops the attributes that it has only for a Trainer's run."""
        own = without_trainer(self.__dict__)
        for name in self.__dict__.keys() - own.keys():
            delattr(self, name)


def without_trainer(attributes: dict[str, Any]) -> dict[str, Any]:
    """A callback's attributes, less those that it has only for a Trainer's run."""
    return {
        name: value
        for name, value in attributes.items()
        if name not in _LENT and not (name in _IN_EACH_STEP and value is None)
    }
