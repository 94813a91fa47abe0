"""Finds the rank that a stalled job waits for. When one rank hangs, they all stop."""

from collections.abc import Mapping, Sequence

from ..records.job import Hang, RankPosition


def blame(
    answers: Mapping[int, RankPosition],
    ended: Sequence[int],
    silent: Sequence[int],
    unwatched: Sequence[int],
) -> Hang | None:
    """Says which ranks a stalled job waits for.

    `answers` is where the ranks that answered a roll call are. The rest have `ended` their fit,
    are `silent`, or are `unwatched` for lack of a monitor.
    """
    if not answers:
        return None
    # Under NCCL a rank that waits can be anywhere, but it has got further than the one it needs.
    progress = {rank: (a.stall.step, a.collectives) for rank, a in answers.items()}
    suspects = sorted(rank for rank in answers if not answers[rank].waiting)
    least = min((progress[rank] for rank in suspects), default=None)
    stuck = [rank for rank in suspects if progress[rank] == least]
    stall = answers[min(stuck or answers)].stall
    if silent:
        return Hang("silent", tuple(silent), stall)
    if stuck and all(answers[rank].excused for rank in stuck):
        return Hang("excused", tuple(stuck), stall)
    if stuck:
        return Hang("behind" if len(stuck) < len(answers) else "together", tuple(stuck), stall)
    if ended:
        return Hang("ended", tuple(ended), stall)
    if unwatched:
        return Hang("unwatched", tuple(unwatched), stall)
    excused = any(answer.excused for answer in answers.values())
    return Hang("excused" if excused else "together", tuple(sorted(answers)), stall)
