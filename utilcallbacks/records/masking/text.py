"""Masks secrets in free text: an error's message, a comment, or what a string literal holds."""

import re

from .names import looks_secret, secrecy

MASK = "***"
MAX_CHARACTERS = 2000  # nothing quotes more than this, so the rest is dropped

_KNOWN_TOKEN = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|api_org|gh[pousr]|npm|gsk|r8|dckr_pat|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{16,}[\w-]*
      | (?:github_pat_|wandb_v1_|glpat-|sk-|xox[a-z]-|xapp-|pypi-Ag|nvapi-|tskey-|AIza)[\w-]{16,}
      | (?:AKIA|ASIA)[A-Z0-9]{12,}
      | (?:ya29|SG)\.[\w.-]{16,}
      | dapi[0-9a-f]{16,}
      | eyJ[\w=-]{10,}(?:\.[\w=-]*){0,2}
      | -----BEGIN[A-Z ]{0,20}PRIVATE\ KEY[^"']*
    )""",
    re.VERBOSE,
)
# A password may hold `@`, `/` or `#`. What follows a port is a path, in which `@` means nothing.
# A user's name may be an email address, or a field of an f-string.
_URL_PASSWORD = re.compile(r"""(://(?:\{[^{}]*\}|[^\s/:"'\[{])*:)(?!\d+/|\{\w+\}@)[^\s"']+(?=@)""")
# The same with no scheme, as in a DSN, or in one piece of a URL that is put together.
_BARE_PASSWORD = re.compile(r"""((?<![^\s"'=])[\w.{}-]*:)(?!//|\{\w+\}@)[^\s"']+(?=@[\w{])""")
_URL_TOKEN = re.compile(r"""(://)(?!git@|\{\w+\}@)[^\s/:@"']+(?=(?::[^\s/@]*)?@)""")
_URL_CUT_SHORT = re.compile(r"""(://[^\s/:@"'\[]*:)(?!\d+\W*$|\{)[^\s/@"']+$""")
_SCHEME = re.compile(r"(?i)\b((?:bearer|basic)\s+)([\w.~+/=-]{6,})")
_CURL_USER = re.compile(r"""((?<!\S)(?:-u|--user)[\s=]+\\?["']?[^\s:"']+:)[^\s"']+""")
_SHORT_FLAG = re.compile(r"""(\b(?:sshpass|mysql\w*|login)\b[^;|&]{0,200}?\s-p\s*)[^\s"']+""")
_NAME = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+(?:\ key\b)?)(?:\\?["'])?
        (?P<link>\s*(?:=>|=|:)\s*|\s+(?:is|was)\s+|\s+)""",
    re.VERBOSE | re.IGNORECASE,
)
_VALUE = re.compile(
    r"""(?i:(?:bearer|basic|token)\s+)?
        (?:\\?"(?P<double>[^"]+)|\\?'(?P<single>[^']+)|(?P<bare>[^\s&,;"'()]+))""",
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%s|\$\{?\w+\}?|<[^<>]*>|\*+|(?i:bearer|basic|token)\b|\s")
_LONG_WORD = re.compile(r"[A-Za-z0-9+/_-]{20,}={0,2}")
_UUID = re.compile(r"(?<!GPU-)(?<!MIG-)\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b")
_CHANGE = re.compile(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])")  # of the kind of character


def mask_text(text: str) -> str:
    """Mask tokens, URLs' passwords, long random words, and values after secret-sounding names."""
    text = mask_shapes(text[:MAX_CHARACTERS])
    for pattern in (_BARE_PASSWORD, _CURL_USER, _SHORT_FLAG):
        text = pattern.sub(rf"\1{MASK}", text)
    text = _SCHEME.sub(_mask_after_scheme, text)
    text = _UUID.sub(MASK, _mask_named(text))
    return _LONG_WORD.sub(lambda found: _mask_random(found[0]), text)


def mask_shapes(text: str) -> str:
    """Mask what is a secret wherever it stands: a well-known token, or a URL's credentials."""
    text = _KNOWN_TOKEN.sub(MASK, text)
    for pattern in (_URL_PASSWORD, _URL_CUT_SHORT, _URL_TOKEN):
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def is_placeholder(value: str) -> bool:
    """Whether a text only stands for a value, as "Bearer {token}" and "$TOKEN" do."""
    return not _PLACEHOLDER.sub("", value)


def _mask_after_scheme(found: re.Match[str]) -> str:
    is_word = re.fullmatch(r"[A-Z]?[a-z]+\.?", found[2])  # as in "basic blocks"
    return found[0] if is_word else found[1] + MASK


def _mask_named(text: str) -> str:
    """Mask the values that follow secret-sounding names, as in "password: hunter2"."""
    pieces = []
    copied_to = 0
    for start in re.finditer(r"(?<![\w-])[\w-]", text):
        named = _NAME.match(text, start.start()) if start.start() >= copied_to else None
        value = _VALUE.match(text, named.end()) if named else None
        if named and value and value.lastgroup:
            quoted = value.lastgroup != "bare"
            if _is_secret(named["name"], named["link"], value[value.lastgroup], quoted):
                pieces += [text[copied_to : value.start(value.lastgroup)], MASK]
                copied_to = value.end()
    return "".join([*pieces, text[copied_to:]])


def _is_secret(name: str, link: str, value: str, quoted: bool) -> bool:
    """Whether `value` is a secret, given its `name` and the `link` between them, such as "="."""
    kind = secrecy(name)
    if kind is None or is_placeholder(value):
        return False
    if link == "=" or (name.startswith("--") and not value.startswith("-")):
        return kind == "certain" or name.strip("-").lower() != "key" or looks_secret(value)
    is_given = (
        quoted or link.strip() in ("=", "=>", ":") or (link.strip() and "pass" in name.lower())
    )
    return bool(kind == "certain" and is_given) or looks_secret(value)


def _mask_random(word: str) -> str:
    """Mask a long word if it is random, or else its random parts.

    A path or a run's name has many separators, and may have one random part.
    """
    separators = len(re.findall(r"[/_-]", word))
    if len(word) >= 32 and separators <= len(word) // 10 and _is_random(word):
        return MASK
    return re.sub(r"[^/_-]{20,}", lambda part: MASK if _is_random(part[0]) else part[0], word)


def _is_random(word: str) -> bool:
    """Whether a word mixes cases and digits as a key does, and a CamelCase name does not."""
    in_class_name = sum(map(len, re.findall(r"[A-Z][a-z]{2,}", word)))
    if in_class_name >= 0.7 * len(word):
        return False
    return len(_CHANGE.findall(word)) >= 0.2 * len(word) or (len(word) >= 32 and word.isalnum())
