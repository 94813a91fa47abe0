"""Decides which names sound as if their value were a secret.

Training code is full of tokens and keys that are none: `pad_token`, `sort_key`, `batch["token"]`.
"""

import re
from typing import Literal

# A "possible" name holds a secret only if its value looks like one too.
Secrecy = Literal["certain", "possible"]

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ANYWHERE = re.compile(
    r"passw(?:or)?d|passphrase|passcode|secret(?!ar)|credential|api_?key|authori[sz]ation"
)
_LAST_WORDS = frozenset(
    {
        "auth",
        "authtoken",
        "accesskey",
        "accesstoken",
        "bearer",
        "cookie",
        "cookies",
        "creds",
        "pw",
        "pwd",
    }
)
_POSSIBLE_LAST_WORDS = frozenset({"key", "pat", "sas", "session", "sig", "signature"})
# These say where a secret is, or what it is called.
_REFERENCES = frozenset({"dir", "env", "file", "name", "path", "prompt", "type", "url", "var"})
# The words before "key" that make it a secret.
_SECRET_KEYS = frozenset(
    {
        "access",
        "account",
        "admin",
        "app",
        "auth",
        "aws",
        "client",
        "comet",
        "consumer",
        "encryption",
        "hf",
        "license",
        "master",
        "openai",
        "private",
        "service",
        "signing",
        "ssh",
        "storage",
        "subscription",
        "wandb",
    }
)
# The words before "token" or "pass" that make it a term of machine learning.
_MODEL_TOKENS = frozenset(
    {
        "audio",
        "blank",
        "bos",
        "class",
        "cls",
        "end",
        "eos",
        "eot",
        "first",
        "image",
        "last",
        "mask",
        "new",
        "next",
        "oov",
        "pad",
        "padding",
        "per",
        "placeholder",
        "sep",
        "sos",
        "special",
        "start",
        "stop",
        "unk",
        "video",
    }
)
_MODEL_PASSES = frozenset({"backward", "first", "forward", "high", "low", "second", "single"})


def secrecy(name: str) -> Secrecy | None:
    """Return how sure it is that `name` holds a secret, or None if it does not sound like one.

    `name` is a variable, a keyword, a dict key, a header or a flag, in any case style.
    """
    words = [word.lower() for word in _WORD.findall(name)]
    before, last = ["", "", *words][-2:]
    if last in _REFERENCES:
        return None
    if last in _LAST_WORDS or _ANYWHERE.search("_".join(words)):
        return "certain"
    if last in ("token", "pass"):
        if before in (_MODEL_TOKENS if last == "token" else _MODEL_PASSES):
            return None
        return "certain" if before else "possible"
    if last == "key" and before in _SECRET_KEYS:
        return "certain"
    return "possible" if last in _POSSIBLE_LAST_WORDS else None


def looks_secret(value: str) -> bool:
    """Whether a value mixes letters and digits in one long word, as "layer1.weight" does not."""
    return any(
        len(part) >= 6 and re.search(r"\d.*[A-Za-z]|[A-Za-z].*\d\d|^\d+$|[a-z]{6}\d", part)
        for part in re.split(r"[\s._/-]", value)
        if not re.fullmatch(r"(?i)[a-z]+[123]d\d*", part)
    )
