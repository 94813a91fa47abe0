"""A rank's messages as bytes, and how many of them it may send."""

import zlib
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from ..records.encoding import encodable
from ..records.findings import Finding
from ..records.job import MetricsMessage, RankInfo, RankMetrics, RankStatus
from ..records.thresholds import LIMITS
from ..rules.core.policy import subject

_Message = TypeVar("_Message")

BYTES_AN_EPOCH = 4000
_ROUTINE_BYTES = 2500  # the rest is kept for a new warning
_MAX_NOTES_BYTES = 1800
_MAX_MESSAGE_LENGTH = 600


def pack(message: object) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(encodable(message)))


def unpack(packed: bytes, kind: type[_Message]) -> _Message:
    return msgspec.msgpack.decode(zlib.decompress(packed), type=kind)


def pack_notes(notes: RankInfo) -> bytes:
    """Packs as many of the findings as fit. They are ranked, so the rest matter least."""
    findings = tuple(
        replace(f, message=f.message[:_MAX_MESSAGE_LENGTH]) for f in notes.findings[:32]
    )
    while len(packed := pack(replace(notes, findings=findings))) > _MAX_NOTES_BYTES and findings:
        findings = findings[:-1]
    return packed


class Outbox:
    """Decides what is worth sending. Each message replaces the one before it in the store."""

    def __init__(self) -> None:
        self._spent = 0
        self._notes: object = None
        self._warnings: set[tuple[object, ...]] = set()
        self._standing = RankMetrics()

    def post(
        self,
        notes: RankInfo,
        status: RankStatus,
        figures: MetricsMessage | None = None,
        urgent: bool = False,
    ) -> dict[str, bytes]:
        """Returns the messages to send now, by slot. `figures` end an epoch, or a stretch of one.

        `urgent` ones, about a stall or the end of the fit, are outside the allowance.
        """
        digest = (replace(notes, findings=()), [_digest(finding) for finding in notes.findings])
        warnings = {subject(f) for f in notes.findings if f.severity == "warning"}
        due = urgent or figures is not None
        changed = digest != self._notes
        if not (due or changed or self._has_grown(status.standing)):
            return {}
        messages = {"status": pack(status)}
        if changed or status.standing.outcome:
            messages["notes"] = pack_notes(notes)
        if figures is not None:
            messages["figures"] = pack(figures)
            self._spent = 0
        spent = self._spent + sum(map(len, messages.values()))
        if not due and spent > (BYTES_AN_EPOCH if warnings - self._warnings else _ROUTINE_BYTES):
            return {}
        self._spent = spent
        self._standing = status.standing
        self._notes = digest
        self._warnings = warnings
        return messages

    def _has_grown(self, standing: RankMetrics) -> bool:
        """Whether the measured time has doubled since it was last sent."""
        now = standing.lately
        sent = self._standing.lately
        if now and (not sent or now.steady_s >= 2 * sent.steady_s):
            return True
        return standing.steady_s >= max(2 * self._standing.steady_s, LIMITS.certain_after_s)


def _digest(finding: Finding) -> object:
    """The part of a finding whose change is worth a message."""
    return (
        subject(finding),
        finding.severity,
        finding.cause,
        finding.line,
        round(finding.cost or 0, 1),
    )
