"""Values of a row as files spell them: blank cells, and lists or objects inside a table's cell."""

from __future__ import annotations

import ast
import json
import re
import warnings
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from harness.core.errors import InputError
from harness.core.secrets import hide

TO_IGNORE = "To have it ignored, start its name with _."

_MEDIA = re.compile(
    r"^data:(image|audio|video)/|\.(jpe?g|png|webp|gif|tiff?|bmp|avif|heic|wav|flac|mp3|ogg|mp4|mov|webm|mkv|avi)(\?\S*)?$",
    re.IGNORECASE,
)


def is_blank(value: Any) -> bool:
    # pandas writes a missing value as NaN, which alone differs from itself.
    return value in (None, "", [], {}) or value != value


def plain_name(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower()


def as_list(value: Any) -> Any:
    """One value, a list, or a list in a table's cell."""
    if isinstance(value, str) and re.fullmatch(r"""\[\s*(["'{].*)?\]""", value, re.DOTALL):
        return from_cell(value)
    return value if isinstance(value, list) else [value]


def from_cell(value: Any) -> Any:
    """A list or an object that is written as JSON, or as Python prints it."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                return json.loads(json.dumps(parse(value)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise InputError(
        f'{hide(value)[:40]!r} is not a valid list or object. Write it as JSON, such as ["a", "b"].'
    )


def is_conversation(value: Any) -> bool:
    items = value if isinstance(value, list) else []
    return bool(items) and all(isinstance(one, dict) and ("role" in one or "from" in one) for one in items)


def names_media(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(names_media, value))
    return isinstance(value, str) and bool(_MEDIA.search(value.strip("[]'\" ")))


def _as_number(value: Any) -> Any:
    # Through text, so that a spreadsheet's 1.6E+01 counts and true does not.
    try:
        return int(str(value))
    except ValueError:
        try:
            number = float(str(value))
        except ValueError:
            return str(value)
    return int(number) if number.is_integer() else number


def _as_whole(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.000", value):
        raise InputError(
            f"{value!r} may be {value[:-4]} or {value.replace('.', '')}. Write it with no point."
        )
    return _as_number(value)


def _url(value: Any) -> Any:
    return value.get("url") or value.get("path") or value if isinstance(value, dict) else value


Whole = Annotated[int, BeforeValidator(_as_whole)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_as_number)]
TokenIds = Annotated[list[Annotated[Whole, Field(ge=0)]], BeforeValidator(from_cell)]
Object = Annotated[dict[str, Any], BeforeValidator(from_cell)]
Objects = Annotated[list[dict[str, Any]], BeforeValidator(from_cell)]
Reference = Annotated[str, BeforeValidator(_url), Field(min_length=1)]
