"""Chameleon's recipe."""

from __future__ import annotations

import numpy as np
from PIL import Image

from harness.families.recipes.steps import LANCZOS, centre_crop, normalise


def prepare(image: Image.Image, side: int = 512) -> np.ndarray:
    """The VQ-GAN's input: (3, side, side) in [-1, 1]."""
    scale = side / min(image.size)
    resized = _on_white(image).resize((round(scale * image.width), round(scale * image.height)), LANCZOS)
    return normalise(centre_crop(resized, (side, side)), [0.5] * 3, [0.5] * 3)


def differing_cells(ours: np.ndarray, theirs: np.ndarray) -> list[tuple[int, int]]:
    """The (row, column) of each cell in which two square grids of codebook indices differ."""
    side = round(ours.size**0.5)
    if ours.size != theirs.size or side * side != ours.size:
        raise ValueError(f"{ours.size} and {theirs.size} image tokens do not make two equal square grids.")
    unequal = ours.reshape(side, side) != theirs.reshape(side, side)
    return [(int(row), int(column)) for row, column in np.argwhere(unequal)]


def _on_white(image: Image.Image) -> Image.Image:
    values = np.asarray(image.convert("RGBA"))
    opacity = values[..., 3:] / 255
    return Image.fromarray(((1 - opacity) * 255 + opacity * values[..., :3]).astype(np.uint8))
