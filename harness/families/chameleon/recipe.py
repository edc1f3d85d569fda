"""Chameleon's recipe."""

from __future__ import annotations

import numpy as np
from PIL import Image

from harness.families.shared.steps import LANCZOS, centre_crop, normalise


def prepare(image: Image.Image, side: int = 512) -> np.ndarray:
    """The VQ-GAN's input: (3, side, side) in [-1, 1]."""
    scale = side / min(image.size)
    resized = _on_white(image).resize((round(scale * image.width), round(scale * image.height)), LANCZOS)
    return normalise(centre_crop(resized, (side, side)), [0.5] * 3, [0.5] * 3)


def _on_white(image: Image.Image) -> Image.Image:
    values = np.asarray(image.convert("RGBA"))
    opacity = values[..., 3:] / 255
    return Image.fromarray(((1 - opacity) * 255 + opacity * values[..., :3]).astype(np.uint8))
