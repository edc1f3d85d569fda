"""Tells a secret by the name that it is given, or by its place in a URL or a header."""

from __future__ import annotations

import re
from collections.abc import Iterator

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|cookie|signature"
    r"|(^|api|access|private|account|_)key$|api_?keys$|(^|_)(pwd|auth|jwt|sig)$|^(token|pass)$"
    r"|(hf|hub|api|auth|access|session|security|bearer|refresh|sas|id)_?token$"
)
_LIKE_A_KEY = re.compile(r"[\w.~+/=%-]{12,}")
"""Tells a service's token from a model's, such as `<image>`, where the name could be either's."""
_NO_SECRETS = {"", HIDDEN, "VALUE", "None", "null", "True", "true", "False", "false", "{}", "[]"}

_HOST = r"[\w.-]+:\d|[\w-]+[./]|localhost|\["
_PASSWORDS = [
    # A password may hold `/` and `@`. So it runs to the last `@`, unless a host and a path come first.
    re.compile(r"""(?<=\w):/{1,2}(?!/|[^\s/:@]+(?::\d+)?[/"',])(\S{1,1000})@"""),
    re.compile(rf"""(?<=[\w.%+-]):(?!/|\d+[/"',])(\S{{1,200}})@(?={_HOST})"""),
]
_TOKENS = [
    re.compile(r"\b(hf_[A-Za-z0-9]{20,})"),
    re.compile(r"\b(?:Bearer|Basic) (?=[a-z]*[\d=_A-Z])([\w.~+/=%-]{6,})"),
]
_NAME = r"(?<![\w.-])([\w.-]{1,80})"
_IN_QUOTES = r"""(?P<quote>\\{0,7}["'])(?P<value>(?:\\.|[^\\]){0,4000}?)(?:(?P=quote)|$)"""
_IN_BRACKETS = r"(?P<value>[{\[](?:[^{}\[\]]|[{\[][^{}\[\]]{0,1000}[}\]]){0,1000}[}\]]?)"
_WORD = r"""(?P<value>[^&\s]*[^&\s"',.)}\]])"""
_NAMED = [
    (re.compile(name), [re.compile(value) for value in (_IN_QUOTES, _IN_BRACKETS, bare)])
    for name, bare in (
        (rf"{_NAME}=", _WORD),
        (r"(?<!\S)--([\w-]{1,80}) ", _WORD),
        (rf"""{_NAME}\\{{0,7}}["']\s?:\s?""", r"(?P<value>[^,}\s]+)"),
        (rf"[{{,]\s?{_NAME}:\s?", r"(?P<value>[^,}\s]+)"),
        (rf"^{_NAME}:\s?", r"(?P<value>.+)"),
    )
]
"""A name as a query, a flag, a printed dict or a header has it, with the forms that its value may take."""


def is_secret_name(name: object, value: object = None) -> bool:
    plain = re.sub(r"[-.]", "_", str(name).lower())
    if plain.endswith(("error", "exception")):
        return False
    is_token = plain.endswith("token") and isinstance(value, str) and _LIKE_A_KEY.fullmatch(value)
    return bool(is_token or _SECRET_NAME.search(plain))


def is_placeholder(value: str) -> bool:
    return value in _NO_SECRETS


def secret_spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the text itself shows that it holds a secret. The spans may overlap."""
    for pattern in (*_TOKENS, *(_PASSWORDS if "@" in text else ())):
        yield from (found.span(1) for found in pattern.finditer(text) if not is_placeholder(found[1]))
    for names, values in _NAMED:
        end = 0
        for name in names.finditer(text):
            if name.end() < end or not (is_secret_name(name[1]) or name[1].lower().endswith("token")):
                continue
            found = next(filter(None, (value.match(text, name.end()) for value in values)), None)
            if found and not is_placeholder(found["value"]) and is_secret_name(name[1], found["value"]):
                end = found.end()
                yield found.span("value")
