"""Keeps the secrets in a user's arguments out of results, recordings and logs."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

HIDDEN = "[hidden]"
_SECRET_KEY = re.compile(
    r"secret|passw(or)?d|credential|authorization|cookie|signature"
    r"|(^|api|access|private|account|_)key$|^token$|(hf|hub|api|auth|access|session|bearer|refresh|sas|id)_?token$"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s@]+(?=@)|\bhf_[A-Za-z0-9]{20,}|(?i:(?<=token=)|(?<=signature=)|(?<=sig=))[^&\s]+"
)
"""A URL's user and password, a Hub token, or a signed URL's token, whatever the argument is called."""


def secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    """The secret strings at any depth of some arguments."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(
                item, is_secret or bool(_SECRET_KEY.search(str(key).lower().replace("-", "_")))
            )
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from secrets_in(item, is_secret)
    elif isinstance(value, str) and value:
        yield from [value] if is_secret else _SECRET_TEXT.findall(value)


def hide(value: Any, secrets: Collection[str] | None = None) -> Any:
    """Text or arguments without `secrets`, which by default are the arguments' own."""
    secrets = sorted(secrets_in(value) if secrets is None else secrets, key=len, reverse=True)
    if isinstance(value, Mapping):
        return {key: hide(item, secrets) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [hide(item, secrets) for item in value]
    return (
        re.sub("|".join(map(re.escape, secrets)), HIDDEN, value)
        if secrets and isinstance(value, str)
        else value
    )
