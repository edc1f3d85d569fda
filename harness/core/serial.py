"""Our dataclasses as JSON data, and back. Their own fields are the only schema."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, GetPydanticSchema
from pydantic_core.core_schema import no_info_after_validator_function

from harness.core.trace import Logprobs, Trace

TRANSIENT = {"transient": True}
"""Marks a field that is left out of a result's JSON."""


def plain(value: Any, exact: bool = False) -> Any:
    """Strict JSON data, with 8 digits and null for what is not finite. If `exact`, nothing is lost."""
    if isinstance(value, float):
        return value if exact else float(f"{value:.8g}") if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Logprobs):
        return plain([list(row.items()) for row in value.rows()], exact)
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist(), exact)
    if is_dataclass(value):
        kept = (item.name for item in fields(value) if exact or not item.metadata.get("transient"))
        return {name: plain(getattr(value, name), exact) for name in kept}
    if isinstance(value, dict):
        return {str(key): plain(item, exact) for key, item in value.items()}
    return [plain(item, exact) for item in value] if isinstance(value, list | tuple) else repr(value)


def _read_from(stored: Any, convert: Callable[[Any], Any]) -> GetPydanticSchema:
    """For a field whose JSON has the type `stored`."""
    return GetPydanticSchema(
        lambda _, handler: no_info_after_validator_function(convert, handler.generate_schema(stored))
    )


def _logprobs(rows: list[list[tuple[int, float]]]) -> Logprobs:
    width = max(map(len, rows), default=0)
    table = np.array([row + [(-1, 0.0)] * (width - len(row)) for row in rows]).reshape(len(rows), width, 2)
    return Logprobs(table[..., 0].astype(np.int64), table[..., 1])


Number = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Numbers = Annotated[np.ndarray, _read_from(list[Number], np.array)]
Rows = Annotated[Logprobs, _read_from(list[list[tuple[Count, Number]]], _logprobs)]
StoredTrace = Annotated[Trace, _read_from(dict[str, Any], Trace.from_json)]
