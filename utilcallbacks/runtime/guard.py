"""Contains the monitor's own failures, so that none reaches training."""

from collections.abc import Callable, Hashable
from enum import Enum
from functools import partial
from types import MethodType
from typing import Any, ParamSpec, TypeVar, cast

from ..records.events import Degraded
from .interrupts import from_signal_handler

_Result = TypeVar("_Result")
_Target = TypeVar("_Target")
_Arguments = ParamSpec("_Arguments")

_MAX_ERROR_LENGTH = 300


class Part(str, Enum):
    """A part of the monitor that can fail alone. Its value names it in the log and the record."""

    MONITOR = "the monitor"
    CLEAN_UP = "clean-up"
    FAILURE_REPORTS = "failure reports"
    PERIODIC_CHECKS = "periodic checks"
    LAST_READINGS = "the last readings"

    LOOP_TIMING = "loop timing"
    INPUT_TIMING = "input timing"
    STEP_TIMING = "step timing"
    LIGHT_MODE = "light mode"
    STACK_SAMPLING = "stack sampling"
    OP_TRACING = "op tracing"
    WATCHDOG = "the watchdog"
    GPU_READINGS = "GPU readings"
    UTILIZATION_ESTIMATE = "the estimate of utilization"
    MEMORY_READINGS = "memory readings"
    HOST_READINGS = "host readings"
    LOADER_READINGS = "loader readings"
    CORE_COUNT = "the core count"
    PLACEMENT = "weight placement"
    DEVICE_IDENTITY = "device identity"
    SETTINGS = "the settings check"
    BUILD = "the framework's build check"
    PIPELINE = "the input pipeline check"
    COMPILES = "the compile check"

    RANK_EXCHANGE = "the exchange with the other ranks"
    COLLECTIVE_TIMING = "the timing of collectives"

    RECORD = "the record"
    LOG = "the log"
    SETTLING = "the logging of findings during the fit"
    FAIL_ON = "fail_on"
    IGNORE_COMMENTS = "the check of ignore comments"
    FIRST_LINE = "the first line"
    EARLIER_RUNS = "the pooling of short runs"
    EPOCH_METRICS = "epoch figures"
    JOB_RULES = "the rules about the job"
    VERDICT = "the verdict"
    TIME_SPLIT = "the time split"
    IDLE_LEDGER = "the ledger of idle time"
    MEMORY_SPLIT = "the memory split"
    CALLBACK_METRICS = "callback_metrics"
    LOGGERS = "the loggers"
    CSV_HEADER = "the CSV header check"
    SPAWN_REPORT = "the report for the parent process"

    def __str__(self) -> str:
        return str(self.value)


class Guard:
    """Runs the parts of the monitor. A part that raises is reported once, and not run again.

    A part is a `Part` or, for things of which there are many (rules, the user's loggers), any
    hashable value whose `str()` is its name. What a signal handler raises meanwhile is the user's,
    and passes through. Any thread may use a guard: the set of failed parts only ever grows.
    """

    def __init__(self) -> None:
        self.on_failure: Callable[[Degraded], None] = lambda failure: None
        self.off: set[Hashable] = set()

    def protect(self, part: Hashable, collector: _Target) -> _Target:
        """Returns a view of `collector` whose methods all run as `part`.

        Once the part is off they do nothing and return None, so a method with a result is
        annotated `X | None`. `close` alone is still tried. Attributes can be read, but not set.
        """
        return cast(_Target, _Protected(self, part, collector))

    def wrap(
        self, part: Hashable, function: Callable[_Arguments, _Result]
    ) -> Callable[_Arguments, _Result | None]:
        """Returns a function that runs `function` as `part`."""
        return partial(self.run, part, function)

    def run(
        self, part: Hashable, function: Callable[..., _Result], /, *args: Any, **kwargs: Any
    ) -> _Result | None:
        """Calls `function`. Returns None if it raises, or if `part` is off."""
        if part in self.off:
            return None
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if from_signal_handler(error):
                raise
            self.fail(part, error)
            return None

    def always(self, part: Hashable, function: Callable[..., object], /, *args: Any) -> None:
        """Like `run`, but also if `part` is off, as clean-up must be."""
        try:
            function(*args)
        except Exception as error:
            if from_signal_handler(error):
                raise
            self.fail(part, error)

    def fail(self, part: Hashable, error: Exception) -> None:
        """Turns `part` off, and reports that the first time."""
        if part not in self.off:
            self.off.add(part)
            failure = Degraded(str(part), f"{type(error).__name__}: {error}"[:_MAX_ERROR_LENGTH])
            self.run(Part.FAILURE_REPORTS, self.on_failure, failure)

    def copy(self, on_failure: Callable[[Degraded], None]) -> "Guard":
        """Returns a guard with the same parts off, whose later failures leave this one alone."""
        guard = Guard()
        guard.on_failure = on_failure
        guard.off = set(self.off)
        return guard


class _Protected:
    """The view that `Guard.protect` returns."""

    __slots__ = ("_guard", "_part", "_target")

    def __init__(self, guard: Guard, part: Hashable, target: object) -> None:
        self._guard = guard
        self._part = part
        self._target = target

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if not isinstance(value, MethodType):
            return value
        call = self._guard.always if name == "close" else self._guard.run
        return partial(call, self._part, value)
