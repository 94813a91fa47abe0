"""How often the stack is sampled. A sample costs the training thread up to half a millisecond."""

from ..runtime.backoff import share_of
from .stack_places import Place

_MIN_GAP_S = 0.010
_MAX_GAP_S = 0.33
_GAP_SHARE = 0.01  # of the time sampled so far
_THINNER_AFTER_S = 4.0
_CALM_FACTOR = 5
_EVEN_CALM_FACTOR = 3
_CALM_AFTER_STEPS = 200  # or `_THINNER_AFTER_S`: a short run needs every sample
_MAX_SHARE = 0.02  # of the run for one sample, or a few that fell on a trifle would warn of it
# Two samples differ this often where a fault takes a sixth of its phase's time, or five sixths.
_FULL_RATE_FROM = 0.28
_NEWEST_WEIGHT = 0.1
_RESTART_FROM_S = 2.0


class SampleRate:
    """Keeps the error of a share near 0.05 with as few samples as that takes.

    The gap grows with the time sampled. While samples agree there is no share to find, since each
    phase's time is known anyway, so the gap is up to `_CALM_FACTOR` times longer.
    """

    def __init__(self) -> None:
        self._sampled_s = 0.0
        self._differing = 0.0  # the share of recent samples that differed from the one before
        self._latest: dict[object, object] = {}  # by phase

    def note(
        self, seconds: float, phase: object, place: Place, gpu_is_idle: bool | None, thorough: bool
    ) -> None:
        """Learns from a sample. Unless `thorough`, those that no rule tells apart all agree."""
        activity = place.activity
        sites = place.sites
        # No rule tells one launch from another, or names code that the user did not call.
        ordinary = activity in ("framework", "launch") or (activity == "code" and not sites)
        seen = None if ordinary and not thorough else (activity, sites[:1], gpu_is_idle)
        differs = seen != self._latest.get(phase)
        self._latest[phase] = seen
        self._differing += _NEWEST_WEIGHT * (differs - self._differing)
        self._sampled_s += seconds

    def restart(self) -> None:
        """Samples often again, because the run has changed."""
        self._sampled_s = min(self._sampled_s, _RESTART_FROM_S)

    def even_gap_s(self, shortest_s: float) -> float:
        """The time until the next sample, where all are to weigh about the same."""
        return shortest_s / min(max(self._differing / _FULL_RATE_FROM, 1 / _EVEN_CALM_FACTOR), 1)

    def gap_s(self, steps: int) -> float:
        """The time until the next sample, in a run that has had this many steps."""
        seconds = self._sampled_s
        share = _GAP_SHARE * max(seconds / _THINNER_AFTER_S, 1)
        gap = share_of(seconds, share, _MIN_GAP_S, _MAX_GAP_S)
        if steps < _CALM_AFTER_STEPS and seconds < _THINNER_AFTER_S:
            return gap
        rate = min(max(self._differing / _FULL_RATE_FROM, 1 / _CALM_FACTOR), 1)
        return min(gap / rate, max(gap, _MAX_SHARE * seconds, _CALM_FACTOR * _MIN_GAP_S))
