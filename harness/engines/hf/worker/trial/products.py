"""Finds the queries and keys of an attention that is written out by hand, as most remote code's is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.engines.worker.rows import as_rows, floats, like, swapped

MATRIX_PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm")

Core = Callable[[list[Any]], list[Any]]
"""Given queries, keys and perhaps values, each as tokens by heads by features, it gives those to use."""


class FirstProduct(TorchFunctionMode):
    """Passes the operands of the first product of each token with each token through `core`."""

    def __init__(self, core: Core, tokens: Callable[[], int | None]) -> None:
        """`tokens` says how many there are, and None wherever no such product is looked for."""
        super().__init__()
        self._core, self._tokens = core, tokens

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs := kwargs or {}))
        name, count = getattr(function, "__name__", ""), self._tokens()
        given = floats([*args, *kwargs.values()])
        if name == "scaled_dot_product_attention":
            given = given[:3]
        elif name in (*MATRIX_PRODUCTS, "einsum") and output.shape[-2:] == (count, count):
            given = given[-2:]
        else:
            return output
        if count is None or len(given) < 2 or min(each.ndim for each in given) < 3:
            return output
        is_turned = name in MATRIX_PRODUCTS
        operands = [each.mT if at == 1 and is_turned else each for at, each in enumerate(given)]
        for at, (old, new) in enumerate(zip(given, self._through_core(operands, count), strict=False)):
            new = new.mT if at == 1 and is_turned else new
            args, kwargs = swapped(args, old, new), swapped(kwargs, old, new)
        return function(*args, **kwargs)

    def _through_core(self, operands: list[Any], count: int) -> list[Any]:
        """Keys and values that were repeated for each head of a group go through once, as vLLM has them."""
        rows = [as_rows(each, count) for each in operands]
        if any(each is None for each in rows) or operands[0].shape[-1] != operands[1].shape[-1]:
            return []
        heads = [each.reshape(count, -1, whole.shape[-1]) for each, whole in zip(rows, operands, strict=True)]
        repeats = [1, *map(_repeats, heads[1:])]
        used = self._core([each[:, ::times] for each, times in zip(heads, repeats, strict=True)])
        return [
            like(each.repeat_interleave(times, dim=1).flatten(1), whole)
            for each, times, whole in zip(used, repeats, operands, strict=True)
        ]


def _repeats(heads: Any) -> int:
    count = heads.shape[1]
    return next(
        (
            times
            for times in range(count, 1, -1)
            if count % times == 0 and torch.equal(heads[:, ::times].repeat_interleave(times, dim=1), heads)
        ),
        1,
    )
