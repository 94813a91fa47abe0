"""What a single step cannot tell: whether work recurs, and whether an upload repeats itself."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from ....records.ops import HostWork
from .work import Upload

_PATIENCE = 3  # steps to wait for work to come again: enough for "every third step"
_LONGEST_BURST = 32  # enough for gradients that are accumulated over as many steps


class FollowUps:
    """Asks for the next step of one mode until new work has been seen again, or has not."""

    def __init__(self) -> None:
        self._settled: set[object] = set()
        self._sightings: Counter[object] = Counter()
        self._steps_left: dict[object, int] = {}
        self._with_update: dict[object, bool] = {}
        self._burst = 0

    def after(self, keys: Iterable[object], follow_up: bool, updated: bool) -> bool:
        """Take the work of a traced step, and say whether the next step is wanted.

        Work first seen where an optimizer `updated` the weights is awaited in such steps.
        """
        awaited = self._steps_left if follow_up else {}
        self._burst = self._burst + 1 if follow_up else 0
        left = {key: n - (updated or not self._with_update[key]) for key, n in awaited.items()}
        self._steps_left = {key: steps for key, steps in left.items() if steps}
        for key in set(keys) - self._settled:
            if key in awaited:
                self._settled.add(key)
                self._steps_left.pop(key, None)
                continue
            # Occasional work may become steady, so it is looked into again, ever more rarely.
            self._sightings[key] += 1
            if self._sightings[key].bit_count() == 1:
                self._steps_left[key] = _PATIENCE
                self._with_update[key] = updated
        return bool(self._steps_left) and self._burst < _LONGEST_BURST


class Repeats:
    """Tells a constant from a batch by what one mode's uploads send in two steps in a row."""

    def __init__(self) -> None:
        self._marks: dict[object, object] = {}
        self._constant: set[object] = set()

    def among(self, uploads: Iterable[Upload], follow_up: bool) -> list[HostWork]:
        """The uploads that repeat themselves."""
        by_key: dict[object, list[Upload]] = defaultdict(list)
        for upload in uploads:
            by_key[upload.work.key].append(upload)
        repeated: list[HostWork] = []
        for key, group in by_key.items():
            marks = frozenset(upload.mark for upload in group)
            if key not in self._marks:
                constant = all(upload.lasting for upload in group)
            else:
                # Steps an epoch apart may well get the same batch.
                constant = marks == self._marks[key] and (follow_up or key in self._constant)
            self._marks[key] = marks
            (self._constant.add if constant else self._constant.discard)(key)
            repeated += [upload.work for upload in group if constant]
        return repeated
