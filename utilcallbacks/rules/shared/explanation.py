"""A type for the rules that look for one of several causes."""

from typing import NamedTuple


class Explanation(NamedTuple):
    """A cause, with the evidence for it and its fix."""

    cause: str | None
    why: str  # a sentence for the message; empty if the evidence shows no cause
    advice: str | None
