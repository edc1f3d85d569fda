"""Images from users' files to the files that both engines are given."""

from __future__ import annotations

import base64
import functools
import io
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from harness.core.case import Picture
from harness.core.errors import InputError, out_of_memory
from harness.core.system.files import store
from harness.media.base import Medium, find_file, unreadable
from harness.media.pixels import MAX_PIXELS, normalise, orientation, quirks, rescale_image_size, upright

_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16"}
# Pillow reads these back from no format. They only arise in memory.
_STAND_IN_MODES = {"HSV": "RGB", "YCbCr": "RGB", "RGBX": "RGB", "RGBa": "RGBA", "La": "LA"}

_lock = threading.RLock()


def picture_from_file(path: str | Path) -> Picture:
    """Decode the file once now, so that a bad one stops the run before any model loads."""
    file, version = find_file(path, "Image")
    _validate(file, version)
    return Picture(file.stem, file)


def open_picture(picture: Picture) -> Image.Image:
    """The first frame as Pillow opens it, with its alpha and EXIF."""
    source = picture.source
    if isinstance(source, Path):
        return _decode(source, str(source))
    if isinstance(source, bytes):
        return _decode(io.BytesIO(source), picture.name)
    return source()


def open_image(path: str) -> Image.Image:
    """A file from `store_image`. It has already met our limit on size, which is above Pillow's."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        image = Image.open(path)
        image.load()
    finally:
        Image.MAX_IMAGE_PIXELS = limit
    return image


def store_image(image: Image.Image, folder: Path) -> Path:
    """Write an uncompressed file that opens with the same mode, pixels, transparency and orientation.

    Modes that PNG lacks go into a TIFF, upright, since Pillow would turn it on opening anyway.
    """
    return _store(image, orientation(image), folder)


def picture_preparer(raw: bool, folder: Path) -> Callable[[Picture, float], tuple[Path, list[str]]]:
    """For a picture and a size factor: the file that both engines get, and the original's quirks."""

    @functools.lru_cache(maxsize=2)  # Each picture is asked for at several sizes in a row.
    def decoded(picture: Picture) -> tuple[Image.Image, list[str]]:
        image = open_picture(picture)
        return image if raw else normalise(image), quirks(image)

    @functools.cache
    def prepare(picture: Picture, size_factor: float) -> tuple[Path, list[str]]:
        image, found = decoded(picture)
        scaled = image if size_factor == 1 else rescale_image_size(image, size_factor)
        return _store(scaled, orientation(image), folder), found

    return prepare


def thumbnail(source: Image.Image | str | Path, side: int = 160) -> str:
    """A JPEG data URL, at most `side` pixels each way."""
    image = normalise(source if isinstance(source, Image.Image) else _decode(Path(source), str(source)))
    image.thumbnail((side, side))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


@functools.lru_cache(maxsize=65536)
def _validate(path: Path, version: tuple[int, ...]) -> None:
    _decode(path, str(path))


@contextmanager
def _our_limits() -> Iterator[None]:
    """Pillow's limits are globals that belong to the user's process, so they are only borrowed."""
    with _lock, warnings.catch_warnings(action="ignore"):
        before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = MAX_PIXELS, False
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = before


def _decode(source: Path | io.BytesIO, label: str) -> Image.Image:
    try:
        # Given a path, Pillow may map the file into memory, and the pixels would then change with it.
        file = source.open("rb") if isinstance(source, Path) else source
    except OSError as error:
        raise unreadable("Image", label, error) from None
    try:
        with file, _our_limits():
            image = Image.open(file)
            if image.format == "EPS":  # Decoding it would run Ghostscript on the file.
                raise UnidentifiedImageError
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
    except Image.DecompressionBombError:
        raise InputError(
            f"Image {label} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down first."
        ) from None
    except MemoryError:
        raise out_of_memory(f"Image {label}") from None
    except UnidentifiedImageError:
        raise InputError(
            f"{label} is not an image that can be read. Save it as JPEG, PNG, WebP, GIF, TIFF or BMP."
        ) from None
    except Exception as error:  # Each decoder has its own types of error.
        raise InputError(
            f"Image {label} is truncated or damaged ({error}). Copy or export it again."
        ) from None
    return image


def _store(image: Image.Image, turn: int, folder: Path) -> Path:
    if not (image.width and image.height):
        raise InputError(f"An image of {image.width}x{image.height} has no pixels. The smallest is 1x1.")
    # A bare copy, so that other metadata changes neither the file nor its name.
    bare = image.convert(_STAND_IN_MODES[image.mode]) if image.mode in _STAND_IN_MODES else image.copy()
    bare.info = {key: value for key, value in bare.info.items() if key == "transparency"}
    if bare.mode in ("I;16L", "I;16N"):
        bare = Image.frombytes("I;16", bare.size, bare.tobytes())
    buffer = io.BytesIO()
    if bare.mode not in _PNG_MODES:
        upright(bare, turn).save(buffer, "TIFF", compression="raw")
        return store(folder, buffer.getvalue(), ".tiff")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = turn
    bare.save(buffer, "PNG", compress_level=0, bits=8, exif=exif if turn != 1 else None)
    return store(folder, buffer.getvalue(), ".png")


def _store_object(image: object, folder: Path, raw: bool) -> Path:
    if not isinstance(image, Image.Image):
        raise InputError(f"An image is a {type(image).__name__}. Give Pillow images.")
    return store_image(image if raw else normalise(image), folder)


def _opposite(path: str, folder: Path) -> Path:
    """Mirrored, with every value half the range away."""
    mirrored = ImageOps.mirror(normalise(open_image(path)))
    return store_image(mirrored.point(lambda value: (value + 128) % 256), folder)


IMAGE = Medium(
    name="image",
    field="images",
    store=_store_object,
    load=open_image,
    processor_inputs=lambda images: {"images": images},
    altered=_opposite,
    thumbnail=thumbnail,
)
