"""Tells a rope from other changes to queries and keys: it turns pairs of features, and keeps their length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from harness.engines.worker.rows import relative_error


def rescaled(values: Any, like: Any) -> Any:
    """Some code puts the attention's scale on the queries, before their product with the keys."""
    return values * (like.norm() / values.norm().clamp_min(1e-30))


def is_scaled(reference: Sequence[Any], other: Sequence[Any], near: float) -> bool:
    """Whether each tensor of `other` is the reference's times some factor."""
    return all(relative_error(a, rescaled(b, a)) <= near for a, b in zip(reference, other, strict=True))


def is_turned(reference: Sequence[Any], other: Sequence[Any], head_size: int, near: float) -> bool:
    """Whether, factors aside, the queries and keys differ only in the direction of each head."""
    lengths = [[each.unflatten(1, (-1, head_size)).norm(dim=2) for each in s[:2]] for s in (reference, other)]
    return is_scaled(lengths[0], lengths[1], near) and not is_scaled(reference[:2], other[:2], near)


def pairing(before: Any, after: Any, head_size: int, near: float) -> str | None:
    """Which features were turned together. None if that is not clear."""
    before, after = (each.unflatten(1, (-1, head_size)) for each in (before, rescaled(after, before)))
    forms = {"interleaved": ((-1, 2), -1), "half-split": ((2, -1), -2)}
    found = [
        name
        for name, (shape, axis) in forms.items()
        for width in _widths(before, after, near)
        if relative_error(*(_lengths(each[..., :width], shape, axis) for each in (before, after))) <= near
    ]
    return found[0] if len(set(found)) == 1 else None


def _widths(before: Any, after: Any, near: float) -> list[int]:
    """How many of a head's first features may have been turned: whole quarters, past which none moved."""
    size = before.shape[-1]
    return [
        width
        for width in (size // 4, size // 2, 3 * size // 4, size)
        if width
        and width % 2 == 0
        and (before - after)[..., width:].norm() <= near * before[..., width:].norm()
    ]


def _lengths(heads: Any, shape: tuple[int, int], axis: int) -> Any:
    return torch.linalg.vector_norm(heads.unflatten(-1, shape), dim=axis).flatten(1)
