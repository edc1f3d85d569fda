"""Pictures of the tensors that two sides made of one image."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from harness.media.image import thumbnail

VIEW_SIDE = 224


def pixel_views(
    reference: Sequence[np.ndarray], candidate: Sequence[np.ndarray], worst: float | None = None
) -> dict[str, str]:
    """Both sides' most different tile on one scale, and their difference: black at 0, white at `worst`."""
    pairs = list(zip(_tiles(reference), _tiles(candidate), strict=False))
    if not pairs:
        return {}
    one, other = max(pairs, key=lambda pair: _gaps(*pair).max() if pair[0].shape == pair[1].shape else np.inf)
    finite = [np.nan_to_num(tile, posinf=0, neginf=0) for tile in (one, other)]
    low, high = min(tile.min() for tile in finite), max(tile.max() for tile in finite)
    views = {"reference": _picture(finite[0], low, high), "candidate": _picture(finite[1], low, high)}
    if one.shape == other.shape:
        gaps = _largest_in_blocks(_gaps(one, other).max(axis=0))[None]
        worst = worst or float(gaps.max())
        shares = np.isinf(gaps) if math.isinf(worst) else np.minimum(gaps / (worst or 1), 1)
        views["difference"] = _picture(shares.astype(float), 0, 1)
    return views


def unpatched(
    sides: Sequence[Sequence[np.ndarray]], config: Mapping[str, Any], sizes: Sequence[tuple[int, int]]
) -> Sequence[Sequence[np.ndarray]]:
    """Each side's images, put together again if the sides hold lists of patches as Qwen2-VL's do.

    `config` is the image processor's, and `sizes` has each original image's width and height.
    """
    patch, merge, frames = (config.get(key) for key in ("patch_size", "merge_size", "temporal_patch_size"))
    if not (isinstance(patch, int) and isinstance(merge, int) and isinstance(frames, int | None)):
        return sides
    tensors, width = [tensor for side in sides for tensor in side], 3 * (frames or 1) * patch**2
    if not tensors or any(tensor.ndim != 2 or tensor.shape[1] != width for tensor in tensors):
        return sides
    # One side may have joined its images, and the other then tells where each ends.
    apart = next((side for side in sides if len(side) == len(sizes)), None)
    totals = {sum(map(len, side)) for side in sides}
    if apart is None or (len(totals) > 1 and any(len(side) != len(sizes) for side in sides)):
        return sides
    ends = np.cumsum([len(tensor) for tensor in apart])[:-1]
    split = [side if len(side) == len(sizes) else np.split(np.concatenate(side), ends) for side in sides]
    if any(not len(patches) or len(patches) % merge**2 for side in split for patches in side):
        return sides
    return [
        [_image(one, patch, merge, size) for one, size in zip(side, sizes, strict=True)] for side in split
    ]


def _image(patches: np.ndarray, patch: int, merge: int, size: tuple[int, int]) -> np.ndarray:
    """Resizing keeps an image's shape as well as it can, so the grid is the one that comes closest to it."""
    cells = len(patches) // merge**2
    fitting = (columns for columns in range(1, cells + 1) if cells % columns == 0)
    columns = min(fitting, key=lambda columns: abs(math.log(columns**2 / cells * size[1] / size[0])))
    cut = patches.reshape(cells // columns, columns, merge, merge, 3, -1, patch, patch)
    return np.einsum("RKrkcfyx->fcRryKkx", cut).reshape(
        -1, 3, cells // columns * merge * patch, columns * merge * patch
    )


def _tiles(tensors: Sequence[np.ndarray]) -> list[np.ndarray]:
    """As channels, rows and columns. What is not laid out as an image is shown as one grey sheet."""
    tiles: list[np.ndarray] = []
    for tensor in (tensor for tensor in tensors if tensor.size):
        if tensor.ndim >= 3 and tensor.shape[-3] % 3 == 0 and tensor.shape[-3] <= 6:
            tiles += list(tensor.reshape(-1, 3, *tensor.shape[-2:]))
        else:
            tiles.append(tensor.reshape(1, -1, tensor.shape[-1]))
    return tiles


def _gaps(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.abs(one - other), nan=np.inf, posinf=np.inf)


def _largest_in_blocks(gaps: np.ndarray) -> np.ndarray:
    """Shrunk to fit a view. By averaging, a lone pixel that differs would fade away."""
    step = math.ceil(max(gaps.shape) / VIEW_SIDE)
    for axis in (0, 1):
        gaps = np.maximum.reduceat(gaps, range(0, gaps.shape[axis], step), axis=axis)
    return gaps


def _picture(tile: np.ndarray, low: float, high: float) -> str:
    levels = ((tile - low) / ((high - low) or 1) * 255).astype(np.uint8).transpose(1, 2, 0)
    return thumbnail(Image.fromarray(levels if levels.shape[2] == 3 else levels[:, :, 0]), VIEW_SIDE)
