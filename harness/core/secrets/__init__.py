"""Keeps the secrets in a user's arguments out of results, recordings, messages and logs."""

from __future__ import annotations

import ast
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from harness.core.secrets.patterns import HIDDEN, is_placeholder, is_secret_name, secret_spans

KEY_VARIABLES = ("VLLM_API_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
SHORTEST = 4
"""A shorter secret is hidden only beside its name, since any text has those letters somewhere."""
PIECE = 8
"""So many characters of a secret are no chance. A shorter secret must stand as a word of its own."""


def secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    """The secret strings at any depth of some arguments."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(key)
            yield from secrets_in(item, is_secret or is_secret_name(key, item))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from secrets_in(item, is_secret)
    elif text := _as_text(value):
        yield from [text] if is_secret else ()
        for start, end in secret_spans(text):
            yield text[start:end]
            if text[end : end + 1] == "@" and (password := text[start:end].partition(":")[2]):
                yield password
        yield from secrets_in(_written_dict(text), is_secret)


def keys_in_environment() -> list[str]:
    return [key for name in KEY_VARIABLES if (key := os.environ.get(name, "").strip())]


def hide(value: Any, secrets: Iterable[str] | None = None) -> Any:
    """Text or arguments without their own secrets, and without `secrets`, which came from elsewhere."""
    known = spellings(secrets_in(value) if secrets is None else secrets)

    def hidden(item: Any, is_secret: bool = False) -> Any:
        if isinstance(item, Mapping):
            return {hidden(k): hidden(v, is_secret or is_secret_name(k, v)) for k, v in item.items()}
        if isinstance(item, (list, tuple)):
            return [hidden(each, is_secret) for each in item]
        if not (text := _as_text(item)):
            return item
        clean = HIDDEN if is_secret else covered(text, [*secret_spans(text), *places_of(known, text)])
        return item if clean == text else clean

    return hidden(value)


def without_credentials(reference: object) -> str:
    """A path or a URL, for a message that refuses it. Any part of a URL's query may be its key."""
    text = str(reference)
    if re.match(r"\s*[\w+.-]{2,}:/", text):
        text = re.sub(r"(?s)(:/+).*@", rf"\1{HIDDEN}@", text, count=1) if _has_user(text) else text
        text = re.sub(r"(?s)([?#]).+", rf"\1{HIDDEN}", text, count=1)
    return str(hide(text))


def spellings(secrets: Iterable[str], in_part: bool = False) -> set[str]:
    """Each secret as Python, JSON or a URL would write it, also inside one another.

    `in_part` is for an engine's words, which may quote only the start or the end of a long value.
    """
    found = {secret for secret in secrets if len(secret) >= SHORTEST}
    found |= {change(s) for s in found for change in (unquote, lambda s: quote(s, "", errors="replace"))}
    for _ in range(3):
        found |= {escaped for secret in found for escaped in _escapes(secret)}
    pieces = (s[at : at + PIECE] for s in found for at in range(len(s) - PIECE + 1))
    return found | set(pieces) if in_part else found


def places_of(spelled: Iterable[str], text: str) -> Iterator[tuple[int, int]]:
    for one in (one for one in spelled if one in text):
        pattern = re.escape(one) if len(one) >= PIECE else rf"(?<![^\W_]){re.escape(one)}(?![^\W_])"
        yield from (found.span() for found in re.finditer(pattern, text))


def covered(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """The text with one mark in place of each run of spans."""
    parts, done = [], -1
    for start, end in sorted(spans):
        if start > done:
            parts += [text[max(done, 0) : start], HIDDEN]
        done = max(done, end)
    return "".join([*parts, text[max(done, 0) :]])


def _has_user(url: str) -> bool:
    """An `@` in a path or a query is none, as in `a@2x.png`."""
    return not re.match(r"\s*[\w+.-]+:/+[^/:@]+(:\d+)?/", url)


def _escapes(secret: str) -> Iterator[str]:
    yield from (json.dumps(secret, ensure_ascii=only)[1:-1] for only in (True, False))
    for write in (repr, ascii):
        # Python escapes a single quote only in a string that also has a double one.
        yield from (write(secret)[1:-1], write(secret + '"')[1:-2])


def _as_text(value: Any) -> str:
    """Empty for what cannot be a secret, such as a switch or a small number."""
    if value is None or isinstance(value, (bool, float)):
        return ""
    text = str(value) if isinstance(value, (str, os.PathLike)) else repr(value)
    return "" if is_placeholder(text) or (isinstance(value, int) and len(text) < SHORTEST) else text


def _written_dict(text: str) -> Any:
    """The dict or list that the text spells as JSON or as Python, if it is one."""
    for parse in (json.loads, ast.literal_eval) if text.lstrip().startswith(("{", "[")) else ():
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            found = parse(text.strip())
            return found if isinstance(found, (dict, list)) else None
    return None
