"""The parts of a script. Whatever a user or a model wrote goes into them only as a Python literal."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jinja2

WIDTH = 110


class Code(str):
    """An expression of our own, which `literal` leaves as it is."""


def literal(value: Any) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str):
        plain = ascii(value)
        return f'"{plain[1:-1]}"' if plain[0] == "'" and '"' not in value else plain
    if value is None or isinstance(value, int | float):
        return repr(value)
    raise TypeError(f"A script cannot hold a {type(value).__name__}.")


def filled(value: Mapping[str, Any] | list[Any]) -> str:
    """A literal with as many of its entries on each line as fit."""
    if len(whole := literal(value)) < WIDTH - 20:
        return whole
    entries = (
        [literal({key: item})[1:-1] for key, item in value.items()]
        if isinstance(value, Mapping)
        else map(literal, value)
    )
    lines = [""]
    for entry in entries:
        if lines[-1] and len(lines[-1]) + len(entry) > WIDTH - 6:
            lines.append("")
        lines[-1] += f" {entry},"
    return "\n".join([whole[0], *(f"   {line}" for line in lines), whole[-1]])


def keywords(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={literal(value)}" for name, value in values.items())


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(literal=literal, filled=filled, keywords=keywords)


def render(name: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{name}.py.jinja").render(values)
