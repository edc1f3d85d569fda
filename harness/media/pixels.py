"""What is done to a decoded image: turning it upright, making it RGB, and scaling it."""

from __future__ import annotations

import math
import warnings

import numpy as np
from PIL import ExifTags, Image

from harness.core.errors import InputError

MAX_PIXELS = 250_000_000

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def orientation(image: Image.Image) -> int:
    """The EXIF orientation: 1 if the image is upright or its EXIF is unreadable, as vLLM has it."""
    image.load()  # Pillow turns a TIFF while loading it, and then drops the tag.
    try:
        with warnings.catch_warnings(action="ignore"):
            value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Damaged EXIF raises errors of many types.
        return 1
    return int(value) if value in _UPRIGHT else 1


def upright(image: Image.Image, turn: int) -> Image.Image:
    """Undo the EXIF orientation `turn`. Unlike ImageOps.exif_transpose, this cannot fail on other tags."""
    return image.transpose(_UPRIGHT[turn]) if turn in _UPRIGHT else image


def normalise(image: Image.Image) -> Image.Image:
    """A new image as a viewer shows this one: upright, 8-bit RGB, on white, with no metadata."""
    turn = orientation(image)
    alpha = _alpha(image)
    if _is_deep(image):
        image = _to_8_bits(image)
    else:
        image = _straight(image).copy()
        image.info = {}
    result = image.convert("RGB")
    if alpha is not None:
        result = Image.composite(result, Image.new("RGB", result.size, "white"), alpha)
    result = upright(result, turn)
    result.info = {}
    return result


def quirks(image: Image.Image) -> list[str]:
    """What `normalise` settles that the engines would otherwise each treat in their own way."""
    found = {
        "transparency": _alpha(image) is not None,
        "EXIF orientation": orientation(image) != 1,
        "16-bit depth": _is_deep(image),
    }
    return [name for name, present in found.items() if present]


def check_size_factor(size_factor: float) -> None:
    if not (math.isfinite(size_factor) and size_factor > 0):
        raise InputError(f"A size factor must be a finite number above 0, such as 0.5, not {size_factor}.")


def rescale_image_size(image: Image.Image, size_factor: float, transpose: int = -1) -> Image.Image:
    """Scale both sides by `size_factor`, rounding down to no less than one pixel.

    A `transpose` of 0 or more is a `PIL.Image.Transpose`, applied afterwards.
    """
    check_size_factor(size_factor)
    # The cap keeps an enormous factor from overflowing before it is refused.
    width, height = (max(1, int(min(side * size_factor, MAX_PIXELS + 1))) for side in image.size)
    if width * height > MAX_PIXELS:
        raise InputError(
            f"Size factor {size_factor:g} takes a {image.width}x{image.height} image over the limit of "
            f"{MAX_PIXELS // 10**6} megapixels. Use a smaller factor."
        )
    scaled = image.resize((width, height))
    return scaled.transpose(Image.Transpose(transpose)) if transpose >= 0 else scaled


def _is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _straight(image: Image.Image) -> Image.Image:
    """Undo premultiplied alpha, from which Pillow converts to little else."""
    return image.convert(image.mode.upper()) if image.mode in ("RGBa", "La") else image


def _alpha(image: Image.Image) -> Image.Image | None:
    """Opacity from an alpha channel, a palette or a colour key. None if every pixel is opaque."""
    if not image.has_transparency_data:
        return None
    if _is_deep(image):
        alpha = Image.fromarray(np.asarray(image) != image.info["transparency"]).convert("L")
    else:
        alpha = _straight(image).convert("RGBA").getchannel("A")
    return None if alpha.getextrema()[0] == 255 else alpha


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey, which Pillow's own conversion would clip to white."""
    values = np.asarray(image).astype(np.float32)
    low, high = (0, 65535) if image.mode.startswith("I;16") else _value_range(values)
    values = np.nan_to_num(values.clip(low, high), nan=low)
    return Image.fromarray(np.rint((values - low) * (255 / (high - low))).astype(np.uint8))


def _value_range(values: np.ndarray) -> tuple[float, float]:
    """32-bit images state no range: take the smallest usual one that fits, or else the image's own."""
    finite = np.isfinite(values)
    low, high = float(values.min(where=finite, initial=0)), float(values.max(where=finite, initial=0))
    if low == 0:
        high = next((top for top in (1, 255, 65535) if high <= top), high)
    return low, high
