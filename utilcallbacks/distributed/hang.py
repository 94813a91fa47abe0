"""`stalled` in a job: when one rank hangs they all stop, so the finding is about that one."""

from collections.abc import Mapping, Sequence

from ..records.findings import Finding, at
from ..records.job import IN_A_COLLECTIVE, Hang, Whereabouts
from ..records.units import duration, ranks
from ..rules.stall import stall_finding

_GONE = {
    "silent": (
        "There is no answer from {who}: killed, frozen, or in a call that holds Python's lock.",
        "Look at that process, and at its machine's log for an out-of-memory kill. "
        "`py-spy dump --pid` shows where it is.",
    ),
    "unwatched": (
        "The ranks that have a monitor all wait in a collective, and {who} without one cannot "
        "be seen.",
        "Give every rank a monitor, or look at that process with `py-spy dump --pid`.",
    ),
    "ended": (
        "The others wait for {who}, where the fit has ended.",
        "Look for an error there. Otherwise give each rank the same number of batches, and stop "
        "all ranks together.",
    ),
}
_DEADLOCK = (
    "Every rank waits in a collective. Check that all make the same ones in the same order "
    "(TORCH_DISTRIBUTED_DEBUG=DETAIL), and check the network."
)


def blame(
    answers: Mapping[int, Whereabouts],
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


def hang_finding(hang: Hang) -> Finding:
    stall = hang.stall
    who = ranks(hang.ranks)
    own = stall_finding(stall)
    message = own.message
    advice = own.advice
    site = stall.site
    if hang.state in _GONE:
        what, advice = _GONE[hang.state]
        message = f"No step has finished for {duration(stall.seconds)}. {what.format(who=who)}"
        site = None  # the line is that of a rank that waits
    elif hang.state == "behind":
        message += f" The other ranks wait for {who}."
    elif stall.inside == IN_A_COLLECTIVE:
        advice = _DEADLOCK
    return Finding(
        code="stalled",
        severity="warning",
        message=message,
        advice=advice,
        ranks=list(hang.ranks),
        **at(site),
    )
