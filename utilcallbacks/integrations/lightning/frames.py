"""What Lightning's stack tells: which run a hook belongs to, and whose hook is being called."""

import threading

from ...runtime.threads import is_on_stack
from ..calls import calls_of, frames_until, package_of

_PACKAGES = frozenset({"lightning", "pytorch_lightning"})
# The last two are the Tuner's, which run the fit's loop again, also in the middle of a fit.
_RUNS = frozenset({"fit", "validate", "test", "predict", "lr_find", "scale_batch_size"})


class RunCall:
    """The call of `Trainer.fit`, `test` or the like that is under way when this object is made."""

    def __init__(self, task: str) -> None:
        self._thread = threading.get_ident()
        # A spawned process's stack begins below that call.
        calls = calls_of({task}, _PACKAGES) or calls_of({f"_{task}_impl"}, _PACKAGES)
        self._frame = calls[0] if calls else None

    def is_in_other_run(self) -> bool:
        """Whether the caller works for another run, which began while this one is under way."""
        if threading.get_ident() == self._thread and not calls_of(_RUNS, _PACKAGES, self._frame):
            return False
        return is_on_stack(self._thread, self._frame)


def callback_being_called() -> object:
    """The callback whose hook is being profiled. Its `state_key` would tell, but is user code."""
    for frame in frames_until(None):
        if "callback" in frame.f_code.co_varnames and package_of(frame) in _PACKAGES:
            return frame.f_locals.get("callback")
    return None
