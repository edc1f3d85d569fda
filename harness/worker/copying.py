"""Spares a worker the copies of a tokenizer that take seconds of an engine's start and change no result."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from itertools import chain
from types import SimpleNamespace
from typing import Any

LONG = 1000
IMMUTABLE = {str, bytes, int, float}
COPY_THEIR_OPTIONS = ("processing_utils", "configuration_utils", "tokenization_utils_base")


def leave_tokenizer_option_uncopied() -> None:
    """vLLM hands its tokenizer to a processor as an option, and three of Transformers' loaders copy theirs.

    The processor gets the original all the same, and nothing reads the copies.
    """
    from transformers import PreTrainedTokenizerBase

    def deepcopy(value: Any, memo: dict[int, Any] | None = None) -> Any:
        tokenizer = value.get("tokenizer") if type(value) is dict else None
        if memo is None and isinstance(tokenizer, PreTrainedTokenizerBase):
            memo = {id(tokenizer): tokenizer}
        return copy.deepcopy(value, memo)

    for name in COPY_THEIR_OPTIONS:
        module = vars(importlib.import_module(f"transformers.{name}"))
        if module.get("copy") is copy:
            module["copy"] = SimpleNamespace(**{**vars(copy), "deepcopy": deepcopy})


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
