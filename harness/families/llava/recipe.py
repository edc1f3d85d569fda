"""LLaVA's recipe for images: the ways of cutting one into tiles, and the tokens that those become."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from harness.core.errors import InputError
from harness.families.shared.steps import (
    BICUBIC,
    CLIP_MEAN,
    CLIP_STD,
    LANCZOS,
    Size,
    centre_crop,
    centre_on,
    mean_colour,
    normalise,
    resize_short_side,
)

Grid = str | Sequence[Sequence[int]]

_ANYRES = re.compile(r"anyres(?:_max_(\d+))?")
_TILE_COUNTS = re.compile(r"\((\d+)x(\d+)\)")
_POOLING_SLACK = 1.1


@dataclass(frozen=True)
class Tower:
    """A vision tower's image processor."""

    side: int = 336
    mean: Sequence[float] = CLIP_MEAN
    std: Sequence[float] = CLIP_STD
    crops: bool = True
    """CLIP's resizes the short side and crops. SigLIP's squashes."""
    resample: int = BICUBIC

    def squash(self, image: Image.Image) -> Image.Image:
        return image.resize((self.side, self.side), self.resample)

    def pixels(self, image: Image.Image) -> np.ndarray:
        image = image.convert("RGB")
        if self.crops:
            image = centre_crop(resize_short_side(image, self.side, self.resample), (self.side, self.side))
        return normalise(self.squash(image), self.mean, self.std)


def prepare(
    image: Image.Image,
    tower: Tower,
    mode: str,
    grid: Grid = (),
    *,
    crop_size: int | None = None,
    split_size: int | None = None,
) -> np.ndarray:
    """(3, side, side) for the mode `pad`; for the others, a stack of those."""
    image = image.convert("RGB")
    if mode == "pad":
        return tower.pixels(_square(image, tower))
    if _ANYRES.fullmatch(mode):
        canvas = choose_canvas(image.size, parse_grid(grid, tower.side))
        fitted = image.resize(_fitted(image.size, canvas), tower.resample)
        tiles = [tower.squash(image), *cut(centre_on(fitted, canvas), tower.side)]
    elif mode == "highres":
        side = _largest(grid)
        enlarged = _square(image, tower).resize((side, side), tower.resample)
        tiles = [tower.squash(image), *cut(enlarged, tower.side)]
    elif mode == "crop_split":
        tiles = cut(_middle(image, crop_size or 2 * tower.side), split_size or tower.side)
    else:
        raise InputError(
            f"The mode {mode!r} is unknown. Use pad, anyres, anyres_max_N, highres or crop_split."
        )
    return np.stack([tower.pixels(tile) for tile in tiles])


def parse_grid(grid: Grid, tile: int) -> list[Size]:
    """Canvases from a list of (width, height), that list as text, or a range like `(1x1),...,(3x3)`."""
    try:
        if isinstance(grid, str) and (ends := _TILE_COUNTS.findall(grid)):
            widths, heights = (range(int(a), int(b) + 1) for a, b in zip(ends[0], ends[-1], strict=True))
            canvases = [(width * tile, height * tile) for width in widths for height in heights]
        else:
            pairs = ast.literal_eval(grid) if isinstance(grid, str) else grid
            canvases = [(int(width), int(height)) for width, height in pairs]
    except (SyntaxError, TypeError, ValueError):
        canvases = []
    if not canvases or min(map(min, canvases)) < 1:
        raise InputError(f"{grid!r} is not a grid. Give [[width, height], ...] or (1x1),...,(3x3).")
    return canvases


def choose_canvas(size: Size, canvases: Sequence[Size]) -> Size:
    """The one that keeps the most of the image's pixels, then the least wasteful, then the first."""
    width, height = size

    def cost(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[0] / width, canvas[1] / height)
        kept = min(int(width * scale) * int(height * scale), width * height)
        return -kept, canvas[0] * canvas[1] - kept

    return min(canvases, key=cost)


def cut(image: Image.Image, tile: int, overlap: float = 0.0) -> list[Image.Image]:
    """The tiles that fit, by rows, centred as a block."""
    stride = int(tile * (1 - overlap))
    if not 0 < stride <= tile:
        raise InputError(f"Tiles of {tile} pixels cannot overlap by {overlap}. Give from 0 to less than 1.")
    lefts, tops = (range((side - tile) % stride // 2, side - tile + 1, stride) for side in image.size)
    return [image.crop((left, top, left + tile, top + tile)) for top in tops for left in lefts]


def pad_to_aspect(image: Image.Image, lengths: Sequence[int]) -> Image.Image:
    """The image on the black canvas, with sides from `lengths`, that is nearest in shape and then size."""
    ratio, long = image.width / image.height, max(image.size)
    canvas = min(
        ((width, height) for width in lengths for height in lengths),
        key=lambda pair: (abs(pair[0] / pair[1] - ratio), abs(long / max(pair) - 1)),
    )
    if ratio > canvas[0] / canvas[1]:
        fitted = (canvas[0], max(1, int(canvas[0] / ratio)))
    else:
        fitted = (max(1, int(canvas[1] * ratio)), canvas[1])
    return centre_on(image.convert("RGB").resize(fitted, LANCZOS), canvas)


def feature_map(size: Size, canvas: Size, tile: int, patches: int) -> Size:
    """Columns and rows of features once those that saw only padding are dropped.

    `patches` is their number along a tile's side. Integers keep the result free of float error.
    """
    width, height = size
    columns, rows = (side // tile * patches for side in canvas)
    if width * rows > height * columns:
        return columns, rows - (rows - height * columns // width) // 2 * 2
    return columns - (columns - width * rows // height) // 2 * 2, rows


def pooled(features: Size, patches: int, mode: str) -> Size:
    """`anyres_max_N` shrinks a feature map that is well over N tiles' worth to about that."""
    match = _ANYRES.fullmatch(mode)
    if not (match and match[1]):
        return features
    excess = math.sqrt(math.prod(features) / (int(match[1]) * patches**2))
    return (int(features[0] // excess), int(features[1] // excess)) if excess > _POOLING_SLACK else features


def _square(image: Image.Image, tower: Tower) -> Image.Image:
    return centre_on(image, (max(image.size), max(image.size)), mean_colour(tower.mean))


def _fitted(size: Size, canvas: Size) -> Size:
    across, down = canvas[0] / size[0], canvas[1] / size[1]
    if across < down:
        return canvas[0], min(math.ceil(size[1] * across), canvas[1])
    return min(math.ceil(size[0] * down), canvas[0]), canvas[1]


def _largest(grid: Grid) -> int:
    if not (isinstance(grid, str) and re.fullmatch(r"\d+(, *\d+)*", grid)):
        raise InputError(f"{grid!r} is not a grid for highres. Give lengths, such as 336,672.")
    return max(map(int, grid.split(",")))


def _middle(image: Image.Image, side: int) -> Image.Image:
    """Pillow rounds the box's halves to even, which is not the same as rounding them down."""
    resized = resize_short_side(image, side, LANCZOS)
    left, top = (resized.width - side) / 2, (resized.height - side) / 2
    return resized.crop((left, top, left + side, top + side))
