"""Tensors as matrices with a row for each token, whatever order of axes an engine keeps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch


def floats(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]


def outputs_of(output: Any) -> list[Any]:
    return floats(output if isinstance(output, (tuple, list)) else [output])


def inputs_of(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The hidden state comes first. vLLM passes positions before it, but those are integers."""
    named = kwargs.get("hidden_states")
    return floats([named, *args, *(value for value in kwargs.values() if value is not named)])


def as_rows(tensor: Any, count: int | None = None) -> Any:
    """With no `count`, a row is the last axis. None if the tensor does not hold that many rows."""
    if count is None:
        return tensor.detach().reshape(-1, tensor.shape[-1])
    order = _order(tensor.shape, count)
    return None if order is None else tensor.detach().permute(order).reshape(count, -1)


def like(rows: Any, tensor: Any) -> Any:
    """The inverse of `as_rows`: these rows in the tensor's own shape and type."""
    order = _order(tensor.shape, len(rows))
    assert order is not None
    turned = rows.to(tensor, copy=True).reshape([tensor.shape[axis] for axis in order])
    return turned.permute([order.index(axis) for axis in range(len(order))]).contiguous()


def swapped(container: Any, old: Any, new: Any) -> Any:
    """A module's arguments or its output, with one tensor replaced."""
    change: Callable[[Any], Any] = lambda item: new if item is old else item  # noqa: E731
    if isinstance(container, dict):
        return {key: change(item) for key, item in container.items()}
    return tuple(map(change, container)) if isinstance(container, (tuple, list)) else change(container)


def relative_error(reference: Any, other: Any) -> float:
    """As the checking process measures it: the root mean square of each row's own."""
    sizes = reference.norm(dim=1)
    errors = (reference - other).norm(dim=1) / sizes.clamp_min(max(0.1 * float(sizes.median()), 1e-30))
    return float(errors.nan_to_num(1e9, 1e9).square().mean().sqrt())


def _order(shape: Any, count: int) -> list[int] | None:
    """The axes with the tokens' first. Heads, channels or parallel streams may come before them."""
    axes = list(range(len(shape)))
    if any(math.prod(shape[:end]) == count for end in axes):
        return axes
    if len(shape) == 4 and shape[0] * shape[2] == count:
        return [0, 2, 1, 3]
    tokens = next((axis for axis in axes if shape[axis] == count), None)
    return None if tokens is None else [tokens, *(axis for axis in axes if axis != tokens)]
