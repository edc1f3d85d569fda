"""Reads and checks the values of options, and writes them back for a shell."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from typing import Any

from harness.core.errors import InputError
from harness.core.secrets import hide

DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("float32", "float", "fp32"), "float32"),
    **dict.fromkeys(("float16", "half", "fp16"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}


def parse_dtype(dtype: Any) -> str:
    if found := DTYPES.get(str(dtype).removeprefix("torch.")):
        return found
    raise InputError(f"{dtype!r} is not a dtype. Choose auto, float32, float16 or bfloat16.")


def parse_factors(text: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in text.split(",") if part.strip())
    except ValueError:
        raise InputError(f"{text!r} is not a list of size factors. Write it as 0.25,0.5,1.") from None


def parse_counts(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(","))
    except ValueError:
        raise InputError(f"{text!r} is not a list of frame counts. Write it as 1,4,16.") from None


def parse_size(size: object) -> int:
    """In bytes."""
    from pydantic import ByteSize, TypeAdapter, ValidationError

    with suppress(ValidationError):
        if (parsed := TypeAdapter(ByteSize).validate_python(size)) >= 1000:
            return parsed
    raise InputError(f"{size!r} is not a size for --reference-memory. Write it as 200MB or 40GB.")


def parse_arguments(pairs: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE pairs, where a value is JSON or else plain text."""
    found: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        key = key.strip().lstrip("-").replace("-", "_")
        if not equals or not key:
            raise InputError(f"{hide(pair)!r} is not an argument. Write it as KEY=VALUE.")
        try:
            found[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except (ValueError, RecursionError):
            found[key] = text
    return found


def quoted(word: str) -> str:
    """For a shell, on one line. What a terminal would hide or obey is spelled in bash's $'...' form."""
    if word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="surrogatepass")
    spelled = "".join(chr(b) if 32 <= b < 127 and chr(b) not in "'\\" else f"\\x{b:02x}" for b in data)
    return f"$'{spelled}'"


def check_number(value: Any, kind: type, name: str, bounds: tuple[float, float] | None = None) -> None:
    allowed: Any = int if kind is int else Real
    if not (
        isinstance(value, allowed) and (bounds[0] <= value <= bounds[1] if bounds else 0 < value < math.inf)
    ):
        wanted = "a whole number" if kind is int else "a number"
        span = f"from {bounds[0]:g} to {bounds[1]:g}" if bounds else "above 0"
        raise InputError(f"{value!r} cannot be {name}. Give {wanted} {span}.")
