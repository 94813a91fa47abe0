"""Compares traced steps, to tell whether work recurs and whether an upload repeats itself."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from ....records.ops import HostWork
from ....runtime.backoff import Backoff
from .work import Upload

_MAX_WAIT_STEPS = 3  # steps to wait for work to come again: enough for "every third step"
_MAX_FOLLOW_UPS = 32  # in a row: enough for gradients accumulated over as many steps


class FollowUpPlanner:
    """Asks for one mode's next step until new work has been seen again, or has failed to recur."""

    def __init__(self) -> None:
        self._recurring: set[object] = set()  # the work that is known to recur
        self._sightings: Counter[object] = Counter()
        # The sighting at which each piece of work is next followed up: the 1st, 2nd, 4th and so on.
        self._due: dict[object, Backoff] = defaultdict(lambda: Backoff(first=1, factor=2))
        self._steps_left: dict[object, int] = {}
        self._with_update: dict[object, bool] = {}
        self._burst = 0  # follow-ups in a row

    def after(self, keys: Iterable[object], follow_up: bool, updated: bool) -> bool:
        """Take the keys of a traced step's work, and return whether to trace the next step too.

        Work first seen in a step where an optimizer `updated` the weights is awaited in such steps
        only.
        """
        awaited = self._steps_left if follow_up else {}
        self._burst = self._burst + 1 if follow_up else 0
        left = {key: n - (updated or not self._with_update[key]) for key, n in awaited.items()}
        self._steps_left = {key: steps for key, steps in left.items() if steps}
        for key in set(keys) - self._recurring:
            if key in awaited:
                self._recurring.add(key)
                self._steps_left.pop(key, None)
                continue
            # Occasional work may become steady, so it is followed up again, ever more rarely.
            self._sightings[key] += 1
            if self._sightings[key] >= self._due[key].gap:
                self._due[key].advance()
                self._steps_left[key] = _MAX_WAIT_STEPS
                self._with_update[key] = updated
        return bool(self._steps_left) and self._burst < _MAX_FOLLOW_UPS


class RepeatedUploads:
    """Tells a constant from a batch, by what one mode's uploads send in two steps in a row."""

    def __init__(self) -> None:
        self._fingerprints: dict[object, object] = {}
        self._constant: set[object] = set()

    def among(self, uploads: Iterable[Upload], follow_up: bool) -> list[HostWork]:
        """Return those of a step's uploads that send the same data each time."""
        by_key: dict[object, list[Upload]] = defaultdict(list)
        for upload in uploads:
            by_key[upload.work.key].append(upload)
        repeated: list[HostWork] = []
        for key, group in by_key.items():
            fingerprints = frozenset(upload.fingerprint for upload in group)
            if key not in self._fingerprints:
                constant = all(upload.lasting for upload in group)
            else:
                # Steps an epoch apart may well get the same batch.
                constant = fingerprints == self._fingerprints[key] and (
                    follow_up or key in self._constant
                )
            self._fingerprints[key] = fingerprints
            if constant:
                self._constant.add(key)
            else:
                self._constant.discard(key)
            repeated += [upload.work for upload in group if constant]
        return repeated
