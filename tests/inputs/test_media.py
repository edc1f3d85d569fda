import base64
import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from harness.core.case import Picture
from harness.core.errors import InputError
from harness.media import image as media
from harness.media.image import (
    open_picture,
    picture_from_file,
    picture_preparer,
    store_image,
    thumbnail,
)
from harness.media.pixels import normalise, rescale_image_size

pytestmark = pytest.mark.filterwarnings("error")


def noise(mode="RGB", size=(12, 8)):
    length = len(Image.new(mode, size).tobytes())
    image = Image.frombytes(mode, size, np.random.default_rng(0).bytes(length))
    if mode in ("P", "PA"):
        image.putpalette(np.random.default_rng(1).bytes(768))
    return image


def exif(turn):
    tags = Image.Exif()
    tags[274] = turn
    return tags


def saved(image, path, **options):
    image.save(path, **options)
    return picture_from_file(path)


def read(path):
    return Image.open(io.BytesIO(path.read_bytes()))


def prepared(picture, folder, factor=1.0, raw=False):
    path, notes = picture_preparer(raw, folder)(picture, factor)
    return read(path), notes


@pytest.fixture
def decodes(monkeypatch):
    calls, decode = [], media._decode
    monkeypatch.setattr(media, "_decode", lambda *args: calls.append(args) or decode(*args))
    return calls


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "tiff", "bmp"])
class TestEveryFormat:
    def test_one_pixel_survives_shrinking(self, tmp_path, suffix):
        picture = saved(Image.new("RGB", (1, 1), (200, 30, 30)), tmp_path / f"dot.{suffix}")
        image, notes = prepared(picture, tmp_path, 0.25)
        assert (picture.name, image.mode, image.size, notes) == ("dot", "RGB", (1, 1), [])
        assert image.getpixel((0, 0)) == pytest.approx((200, 30, 30), abs=4)

    def test_truncated_file_is_refused(self, tmp_path, suffix, monkeypatch):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        path = tmp_path / f"cut.{suffix}"
        saved(noise(size=(64, 64)), path)
        path.write_bytes(path.read_bytes()[:-1000])
        with pytest.raises(InputError, match=f"cut.{suffix}"):
            picture_from_file(path)
        assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize(
    ("name", "message"), [("gone.png", "does not exist"), ("text.png", "not an image"), ("", "not a file")]
)
def test_what_is_no_image_is_refused(tmp_path, name, message):
    (tmp_path / "text.png").write_text("hello")
    with pytest.raises(InputError, match=message):
        picture_from_file(tmp_path / name)


@pytest.mark.parametrize("side", [15_812, 60_000])
def test_size_limit_is_read_from_the_header(tmp_path, side):
    path = tmp_path / "huge.png"
    noise().save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(InputError, match="250 megapixels"):
        picture_from_file(path)


@pytest.mark.parametrize("suffix", ["png", "tiff", "gif"])
def test_pillows_own_limit_neither_applies_nor_changes(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 30)
    picture = saved(noise(), tmp_path / f"large.{suffix}")
    assert prepared(picture, tmp_path, 0.5)[0].size == (6, 4)
    assert thumbnail(picture.source).startswith("data:")
    assert Image.MAX_IMAGE_PIXELS == 30


def test_a_file_is_decoded_once_to_check_it_and_once_for_all_sizes(tmp_path, decodes):
    noise().save(tmp_path / "a.png")
    prepare = picture_preparer(False, tmp_path)
    for factor in (0.25, 0.5, 1.0):
        prepare(picture_from_file(tmp_path / "a.png"), factor)
    assert len(decodes) == 2


def test_a_changed_file_is_never_stale(tmp_path):
    path = tmp_path / "a.bmp"
    picture = saved(Image.new("RGB", (2, 2), "red"), path)
    prepared(picture, tmp_path)
    before = path.stat()
    Image.new("RGB", (2, 2), "blue").save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepared(picture, tmp_path)[0].getpixel((0, 0)) == (0, 0, 255)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tiff"])
@pytest.mark.parametrize("turn", range(1, 9))
def test_images_are_turned_upright_once(tmp_path, turn, suffix):
    picture = saved(noise(), tmp_path / f"a.{suffix}", exif=exif(turn))
    expected = ImageOps.exif_transpose(read(picture.source))
    image, notes = prepared(picture, tmp_path)
    assert (image.size, image.tobytes(), dict(image.getexif())) == (expected.size, expected.tobytes(), {})
    assert notes == (["EXIF orientation"] if turn > 1 and suffix != "tiff" else [])


def test_damaged_exif_counts_as_upright(tmp_path):
    image, notes = prepared(saved(noise(), tmp_path / "a.png", exif=b"Exif\0\0nonsense"), tmp_path)
    assert (image.tobytes(), notes) == (noise().tobytes(), [])


@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected", "notes"),
    [
        ("RGBA", (0, 0, 0, 0), {}, 255, ["transparency"]),
        ("RGBA", (0, 0, 0, 128), {}, 127, ["transparency"]),
        ("RGBA", (9, 9, 9, 255), {}, 9, []),
        ("LA", (0, 0), {}, 255, ["transparency"]),
        ("P", (9, 9, 9), {"transparency": 0}, 255, ["transparency"]),
        ("P", (0, 0, 0), {"transparency": b"\x80"}, 127, ["transparency"]),
        ("RGB", (9, 9, 9), {"transparency": (9, 9, 9)}, 255, ["transparency"]),
        ("RGB", (9, 9, 9), {"transparency": (1, 2, 3)}, 9, []),
        ("L", 9, {"transparency": 9}, 255, ["transparency"]),
        ("I;16", 100 * 257, {}, 100, ["16-bit depth"]),
        ("I;16", 300, {"transparency": 300}, 255, ["transparency", "16-bit depth"]),
        ("I;16B", 100 * 257, {"format": "TIFF"}, 100, ["16-bit depth"]),
        ("I", 100 * 257, {"format": "TIFF"}, 100, ["16-bit depth"]),
        ("F", 0.2, {"format": "TIFF"}, 51, ["16-bit depth"]),
        ("F", float("nan"), {"format": "TIFF"}, 0, ["16-bit depth"]),
        ("CMYK", (0, 0, 0, 55), {"format": "TIFF"}, 200, []),
    ],
)
def test_every_kind_of_pixel_becomes_rgb_on_white(tmp_path, mode, colour, options, expected, notes):
    picture = saved(Image.new(mode, (4, 4), colour), tmp_path / "a.png", **options)
    image, found = prepared(picture, tmp_path)
    assert (image.getpixel((0, 0)), image.info, found) == ((expected,) * 3, {}, notes)
    raw, found = prepared(picture, tmp_path, 0.5, raw=True)
    assert (raw.mode, raw.size, found) == (mode, (2, 2), notes)
    assert normalise(raw).getpixel((0, 0)) == pytest.approx((expected,) * 3, abs=1)


def test_an_animation_gives_its_first_frame(tmp_path):
    red, blue = (Image.new("RGB", (2, 2), colour) for colour in ("red", "blue"))
    picture = saved(red, tmp_path / "a.gif", save_all=True, append_images=[blue])
    assert normalise(open_picture(picture)).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(("factor", "size"), [(1.0, (12, 8)), (0.5, (6, 4))])
def test_raw_keeps_alpha_and_exif(tmp_path, factor, size):
    picture = saved(noise("RGBA"), tmp_path / "a.png", exif=exif(6))
    image, notes = prepared(picture, tmp_path, factor, raw=True)
    assert (image.mode, image.size, image.getexif()[274]) == ("RGBA", size, 6)
    assert notes == ["transparency", "EXIF orientation"]


@pytest.mark.parametrize(
    "mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "LAB", "I", "F", "I;16", "I;16B"]
)
def test_stored_images_come_back_the_same(tmp_path, mode):
    image = noise(mode)
    path = store_image(image, tmp_path)
    back = read(path)
    assert (back.mode, back.tobytes(), back.getpalette()) == (mode, image.tobytes(), image.getpalette())
    image.info["comment"] = b"not pixels"
    assert store_image(image, tmp_path) == path


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_looks_the_same_after_storing(tmp_path, mode):
    image = noise(mode)
    image.getexif()[274] = 6
    assert normalise(read(store_image(image, tmp_path))).tobytes() == normalise(image).tobytes()


def test_a_palette_with_alpha_is_stored(tmp_path):
    image = noise("RGBA").quantize(5)
    assert read(store_image(image, tmp_path)).convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


def test_bytes_functions_and_files_give_one_stored_file(tmp_path):
    picture = saved(noise(), tmp_path / "a.png")
    pictures = [picture, Picture("b", picture.source.read_bytes()), Picture("c", noise)]
    assert len({picture_preparer(False, tmp_path)(each, 0.5)[0] for each in pictures}) == 1


def test_rescaling_rounds_down_and_then_transposes():
    expected = noise().resize((8, 5)).transpose(Image.Transpose.ROTATE_90)
    assert rescale_image_size(noise(), 0.7, transpose=2) == expected


@pytest.mark.parametrize("factor", [0, -1, float("nan"), float("inf"), 2000, 1e308])
def test_bad_size_factors_are_refused(tmp_path, factor):
    with pytest.raises(InputError, match="factor"):
        prepared(Picture("a", noise), tmp_path, factor)


def test_thumbnail_is_a_small_jpeg_and_leaves_the_image_alone():
    image = noise(size=(400, 200))
    header, payload = thumbnail(image).split(",")
    small = Image.open(io.BytesIO(base64.b64decode(payload)))
    assert (header, small.format, small.size) == ("data:image/jpeg;base64", "JPEG", (160, 80))
    assert image.size == (400, 200)
