"""The pictures of a pixel difference."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from harness.cases.assets import IMAGE_ASSETS
from harness.families.qwen2_vl import Patcher
from harness.media.pictures import pixel_views, unpatched

QWEN = {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}


def levels(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("L"))


@pytest.mark.parametrize("sizes", [[(161, 184)], [(488, 183), (60, 300)], [(30, 900)]], ids=str)
def test_qwens_patches_are_put_together_as_the_image(sizes):
    images = [IMAGE_ASSETS[0].pil_image.convert("RGB").resize(size) for size in sizes]
    apart = [Patcher().pixels(image) for image in images]
    for side in unpatched([[np.concatenate(apart)], apart], QWEN, sizes):
        for image, (frame, _) in zip(images, side, strict=True):
            red = np.asarray(image.resize(frame.shape[:0:-1]))[..., 0]
            assert np.corrcoef(red.ravel(), frame[0].ravel())[0, 1] > 0.999


def test_other_tensors_are_left_as_they_are():
    sides = [[np.zeros((8, 768))], [np.zeros((8, 768))]]
    assert unpatched(sides, QWEN, [(32, 32)]) is sides
    assert unpatched(sides, {}, [(32, 32)]) is sides


@pytest.mark.parametrize("change", [0.25, np.nan])
def test_one_pixel_that_differs_in_a_large_image_is_white_on_black(change):
    ours = np.zeros((3, 1000, 1000), np.float32)
    theirs = ours.copy()
    theirs[1, 500, 250] = change
    seen = levels(pixel_views([ours], [theirs], np.nan_to_num(change, nan=np.inf))["difference"])
    assert np.unravel_index(seen.argmax(), seen.shape) == (100, 50)
    assert (seen.max() > 200, np.median(seen)) == (True, 0)
