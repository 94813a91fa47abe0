"""What the light mode scenarios of every framework share. They run in virtual time."""

import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import utilcallbacks

STEP_S = 0.125
SETTLED = 200  # steps, by when light mode has begun
MAX_CALLS = 6
_PACKAGE = str(Path(utilcallbacks.__file__).parent)


def steps_of(report):
    return report.run.warm_up.steps + report.run.steady.steps


class Script:
    """Call it once in each step. It sleeps, or raises, at the steps that it is told to."""

    def __init__(self, **at_step):
        self.step = 0
        self.calls = Counter()  # of the package's functions, in each step after `SETTLED`
        self._at_step = {int(name.removeprefix("at_")): what for name, what in at_step.items()}

    def __call__(self, *_, **__):
        self.step += 1
        what = self._at_step.get(self.step, 0)
        if isinstance(what, BaseException):
            raise what
        time.sleep(what)

    @property
    def usual_calls(self):
        return Counter(self.calls.values()).most_common(1)[0][0]

    @contextmanager
    def counting_calls(self):
        def on_call(frame, event, argument):
            file = frame.f_code.co_filename
            # The virtual clock asks the monitor's flags whether a thread is to wake.
            if self.step > SETTLED and file.startswith(_PACKAGE) and not file.endswith("flag.py"):
                self.calls[self.step] += 1

        before = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)
