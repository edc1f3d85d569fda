"""Pictures of the tensors that two sides made of one image."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image

from harness.media.image import thumbnail

VIEW_SIDE = 224


def pixel_views(reference: Sequence[np.ndarray], candidate: Sequence[np.ndarray]) -> dict[str, str]:
    """Both sides' most different tile on one scale, and their difference stretched to be visible."""
    ours, theirs = _tiles(reference), _tiles(candidate)
    pairs = list(zip(ours, theirs, strict=False))
    if not pairs:
        return {}
    one, other = max(
        pairs, key=lambda pair: np.abs(pair[0] - pair[1]).max() if pair[0].shape == pair[1].shape else np.inf
    )
    low, high = min(one.min(), other.min()), max(one.max(), other.max())
    views = {"reference": _picture(one, low, high), "candidate": _picture(other, low, high)}
    if one.shape == other.shape:
        gaps = np.abs(one - other).max(axis=0, keepdims=True)
        views["difference"] = _picture(gaps, 0, gaps.max())
    return views


def _tiles(tensors: Sequence[np.ndarray]) -> list[np.ndarray]:
    """As channels, rows and columns. What is not laid out as an image is shown as one grey sheet."""
    tiles: list[np.ndarray] = []
    for tensor in (np.nan_to_num(tensor, posinf=0, neginf=0) for tensor in tensors if tensor.size):
        if tensor.ndim >= 3 and tensor.shape[-3] % 3 == 0 and tensor.shape[-3] <= 6:
            tiles += list(tensor.reshape(-1, 3, *tensor.shape[-2:]))
        else:
            tiles.append(tensor.reshape(1, -1, tensor.shape[-1]))
    return tiles


def _picture(tile: np.ndarray, low: float, high: float) -> str:
    levels = ((tile - low) / ((high - low) or 1) * 255).astype(np.uint8).transpose(1, 2, 0)
    return thumbnail(Image.fromarray(levels if levels.shape[2] == 3 else levels[:, :, 0]), VIEW_SIDE)
