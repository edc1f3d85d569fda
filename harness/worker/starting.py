"""Imports an engine, and takes from its start some costs of Python's own that change no result."""

from __future__ import annotations

import copy
import gc
import importlib
from collections.abc import Callable
from itertools import chain
from typing import Any

LONG = 1000
IMMUTABLE = {str, bytes, int, float}


def import_engine(module: str) -> Any:
    """An import makes a million objects that never die. The collector would take seconds to go over them."""
    gc.disable()
    try:
        backend = importlib.import_module(module)
        backend.preload()
        return backend
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def copy_tables_quickly() -> None:
    """vLLM deep-copies a tokenizer a dozen times, and spends seconds on its vocabulary, string by string."""
    copiers = getattr(copy, "_deepcopy_dispatch", {})
    for kind in {list, dict} & copiers.keys():
        copiers[kind] = _shallow_where_equal(copiers[kind])


def _shallow_where_equal(deep: Callable[..., Any]) -> Callable[..., Any]:
    def copier(table: Any, *rest: Any) -> Any:
        return table.copy() if len(table) > LONG and _holds_nothing_mutable(table) else deep(table, *rest)

    return copier


def _holds_nothing_mutable(table: Any) -> bool:
    rows = table.items() if isinstance(table, dict) else table
    kinds = set(map(type, rows))
    return (set(map(type, chain.from_iterable(rows))) if kinds == {tuple} else kinds) <= IMMUTABLE
