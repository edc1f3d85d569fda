"""The steps that several recipes share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image

Size = tuple[int, int]
"""Width, then height."""

BICUBIC = Image.Resampling.BICUBIC
LANCZOS = Image.Resampling.LANCZOS
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def normalise(image: Image.Image, mean: Sequence[float], std: Sequence[float]) -> np.ndarray:
    """An RGB image scaled to [0, 1] and standardised, as float32 (channel, row, column)."""
    values = np.asarray(image, dtype=np.float32).transpose(2, 0, 1) / np.float32(255)
    centre, spread = (np.asarray(item, dtype=np.float32).reshape(-1, 1, 1) for item in (mean, std))
    return np.ascontiguousarray((values - centre) / spread)


def resize_short_side(image: Image.Image, length: int, resample: int = BICUBIC) -> Image.Image:
    """The long side is truncated."""
    long = int(length * max(image.size) / min(image.size))
    return image.resize((length, long) if image.width <= image.height else (long, length), resample)


def centre_crop(image: Image.Image, size: Size) -> Image.Image:
    """The offset is rounded down."""
    left, top = (image.width - size[0]) // 2, (image.height - size[1]) // 2
    return image.crop((left, top, left + size[0], top + size[1]))


def centre_on(image: Image.Image, size: Size, colour: tuple[int, ...] = (0, 0, 0)) -> Image.Image:
    """The offset is rounded down."""
    canvas = Image.new("RGB", size, colour)
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas


def mean_colour(mean: Sequence[float]) -> tuple[int, ...]:
    return tuple(int(255 * channel) for channel in mean)
