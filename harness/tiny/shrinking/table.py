"""Reads `exceptions.toml`, whose first lines say what its entries mean."""

from __future__ import annotations

import copy
import tomllib
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any


@dataclass(frozen=True)
class Exceptions:
    architecture: str = ""
    published: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, Any] = field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    fewest_layers: int = 2
    omitted: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    unused_weights: dict[str, str] = field(default_factory=dict)


def exceptions_for(model_type: str) -> Exceptions:
    return Exceptions(**copy.deepcopy(_table().get(model_type, {})))


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("exceptions.toml").read_text(encoding="utf-8"))
