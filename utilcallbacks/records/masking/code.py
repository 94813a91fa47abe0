"""Masks secrets on one line of Python, which may be part of a statement, or cut short."""

import functools
import re
from dataclasses import dataclass

from .names import Secrecy, looks_secret, secrecy
from .text import MASK, MAX_CHARACTERS, is_placeholder, mask_shapes, mask_text

_TOKEN = re.compile(
    r"""(?P<open>[rRbBfFuU]{0,2}(?P<quote>"{3}|'{3}|["']))
          (?P<body>(?:\\.?|(?!(?P=quote))[^\\])*)(?P<close>(?P=quote))?
      | (?P<comment>\#.*)
      | (?P<name>\w+)
      | [=!:+]=|\S""",
    re.VERBOSE,
)
_BINDS = ("=", ":", ":=", "+=", "==", "!=")
_TARGETS = re.compile(r"\s*([\w.]+(?:\s*,\s*[\w.]+)+)\s*=(?!=)")  # user, password = ...
_TAKES_CREDENTIALS = re.compile(r"(?i)log_?in$|sign_?in$|authenticate|auth$")
_PASSES_ON = re.compile(r"or|and|else|dict|str|bytes|quote\w*|fromhex|\w*(?:de|en)code")
_VOCABULARY = re.compile(r"\[[A-Z]+\]|\W{1,2}|\\n")  # tokens such as "[CLS]" and "."


@dataclass
class _Bracket:
    """The secrecy of the literals inside one pair of brackets."""

    of_all: Secrecy | None = None
    of_item: Secrecy | None = None  # until the next comma
    of_fallback: Secrecy | None = None  # after the first item, as in `password=getenv("A", ...)`
    of_default: Secrecy | None = None  # as in `add_argument("--token", default=...)`


@functools.lru_cache(maxsize=4096)  # a record quotes the same lines in each window
def mask_code(line: str) -> str:
    """Mask the literals that are given to a secret-sounding name, and any other's secrets."""
    line = mask_shapes(line[:MAX_CHARACTERS])
    targets = _TARGETS.match(line)
    unpacks_secret = targets and "certain" in map(secrecy, targets[1].split(","))
    brackets = [_Bracket("certain" if unpacks_secret else None)]
    pieces = []
    copied_to = 0
    subject = ""  # the latest name or literal: `password`, or that of `config["password"]`
    previous: re.Match[str] | None = None
    for token in _TOKEN.finditer(line):
        text = token[0]
        inner = brackets[-1]
        if token["quote"]:
            subject = token["body"]
            body = _mask_literal(subject, inner.of_all or inner.of_item)
            text = token["open"] + body + (token["close"] or "")
        elif token["comment"]:
            text = mask_text(text)
        elif token["name"]:
            subject = text
        elif text in _BINDS:
            of_name = inner.of_default if subject == "default" else _assigned_secrecy(subject)
            inner.of_item = of_name or inner.of_item
        elif text in (",", ";"):
            paired = _next_item_secrecy(subject) if previous and previous["quote"] else None
            inner.of_item = paired or inner.of_fallback
            inner.of_default = paired or inner.of_default
        elif text in "([{":
            brackets.append(_open_bracket(text, previous, inner))
        elif text in ")]}" and len(brackets) > 1:
            brackets.pop()
        pieces += [line[copied_to : token.start()], text]
        copied_to = token.end()
        previous = token
    return "".join([*pieces, line[copied_to:]])


def _mask_literal(literal: str, kind: Secrecy | None) -> str:
    """Mask all of a string literal if its place makes it a secret, or else the secrets in it."""
    is_secret = kind == "certain" or (kind == "possible" and looks_secret(literal))
    if is_secret and not is_placeholder(literal) and not _VOCABULARY.fullmatch(literal):
        return MASK
    return mask_text(literal)


def _assigned_secrecy(name: str) -> Secrecy | None:
    """Return the secrecy of a value that is given to `name`.

    A bare `token` is certain here, since `token="..."` is how most clients take theirs.
    """
    return "certain" if name.lower() == "token" else secrecy(name)


def _next_item_secrecy(literal: str) -> Secrecy | None:
    """Return the secrecy of the item after `literal`, as in `getenv("HF_TOKEN", ...)`."""
    if not re.fullmatch(r"[\w-]+", literal):
        return None
    return "certain" if literal == "--token" else secrecy(literal)


def _open_bracket(bracket: str, previous: re.Match[str] | None, outer: _Bracket) -> _Bracket:
    """Return the secrecy inside a bracket that opens after the token `previous`.

    A tuple or a conversion is part of the value around it. Other calls and subscripts are not.
    """
    callee = previous[0] if previous and (previous["name"] or previous[0] in ")]") else None
    if callee is None or _PASSES_ON.fullmatch(callee):
        return _Bracket(outer.of_all or outer.of_item)
    if callee in ("get", "getenv", "setdefault"):
        return _Bracket(of_fallback=outer.of_all or outer.of_item)
    takes_secret = _TAKES_CREDENTIALS.search(callee) or secrecy(callee) == "certain"
    return _Bracket("certain" if bracket == "(" and takes_secret else None)
