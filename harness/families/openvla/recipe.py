"""Prismatic's recipe, which OpenVLA uses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from harness.core.errors import InputError
from harness.families.shared.steps import BICUBIC, centre_on, mean_colour, normalise, resize_short_side

STRATEGIES = ("resize-naive", "resize-crop", "letterbox")


@dataclass(frozen=True)
class Backbone:
    size: int
    mean: Sequence[float]
    std: Sequence[float]
    resample: int = BICUBIC


def prepare(image: Image.Image, backbones: Sequence[Backbone], strategy: str) -> np.ndarray:
    """The pixels of one image: three channels for each backbone, then rows and columns."""
    if strategy not in STRATEGIES:
        raise InputError(f"The resize strategy {strategy!r} is unknown. Use one of: {', '.join(STRATEGIES)}.")
    image = image.convert("RGB")
    if strategy == "letterbox":
        image = _letterbox(image, mean_colour(backbones[-1].mean))
    views = []
    for backbone in backbones:
        if strategy == "resize-naive":
            view = image.resize((backbone.size, backbone.size), backbone.resample)
        else:
            view = _crop(resize_short_side(image, backbone.size, backbone.resample), backbone.size)
        views.append(normalise(view, backbone.mean, backbone.std))
    return np.concatenate(views)


def _letterbox(image: Image.Image, colour: tuple[int, ...]) -> Image.Image:
    """Both ends get the same margin, so an odd difference leaves the result one pixel off square."""
    width, height = (side + (max(image.size) - side) // 2 * 2 for side in image.size)
    return centre_on(image, (width, height), colour)


def _crop(image: Image.Image, size: int) -> Image.Image:
    """The authors crop with torchvision, which rounds a half-pixel offset to the even side, not down."""
    left, top = (round((side - size) / 2) for side in image.size)
    return image.crop((left, top, left + size, top + size))
