"""How often the stack is sampled. A sample costs the training thread up to half a millisecond."""

from .stack_places import Place

_SHORTEST_GAP_S = 0.010
_LONGEST_GAP_S = 0.33
_GAPS = 100
_THINNER_AFTER_S = 4.0
_CALM_FACTOR = 5
_CALM_AFTER_STEPS = 200  # or `_THINNER_AFTER_S`: a short run needs every sample
_MAX_SHARE = 0.02  # of the run for one sample, or a few that fell on a trifle would warn of it
# Two samples differ this often where a fault takes a sixth of its phase's time, or five sixths.
_FULL_RATE_FROM = 0.28
_NEWEST_WEIGHT = 0.1


class Pace:
    """Keeps the error of a share near 0.05 with as few samples as that takes.

    The gap grows with the time sampled. And while samples agree there is no share to find, as the
    clock knows each phase's time, so the gap is up to `_CALM_FACTOR` times longer.
    """

    def __init__(self) -> None:
        # The rules price any line, or take the idle share from the samples, so all of them count.
        self.thorough = False
        self._sampled_s = 0.0
        self._differing = 0.0  # the share of recent samples that differed from the one before
        self._latest: dict[object, object] = {}  # by phase

    def note(self, seconds: float, phase: object, place: Place, empty: bool | None) -> None:
        activity, sites, _ = place
        # No rule tells one launch from another, or names code that the user did not call.
        plain = activity in ("framework", "launch") or (activity == "code" and not sites)
        seen = None if plain and not self.thorough else (activity, sites[:1], empty)
        differs = seen != self._latest.get(phase)
        self._latest[phase] = seen
        self._differing += _NEWEST_WEIGHT * (differs - self._differing)
        self._sampled_s += seconds

    def restart(self) -> None:
        """Sample often again, because the run has changed."""
        self._sampled_s = min(self._sampled_s, 2.0)

    def gap_s(self, steps: int) -> float:
        seconds = self._sampled_s
        gap = max(seconds / _GAPS * max(seconds / _THINNER_AFTER_S, 1), _SHORTEST_GAP_S)
        if steps < _CALM_AFTER_STEPS and seconds < _THINNER_AFTER_S:
            return gap
        rate = min(max(self._differing / _FULL_RATE_FROM, 1 / _CALM_FACTOR), 1)
        gap = min(gap, _LONGEST_GAP_S)
        return min(gap / rate, max(gap, _MAX_SHARE * seconds, _CALM_FACTOR * _SHORTEST_GAP_S))
