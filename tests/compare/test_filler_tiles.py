"""An image with fewer tiles than its batch is filled up with zeros, which normalising may turn to black."""

import numpy as np
import pytest

from harness.compare.inputs import pixel_finding

PHOTO, OTHER = np.random.default_rng(0).normal(size=(2, 3, 4, 4)).astype(np.float32)
BLACK, WHITE, ZEROS = (np.full((3, 4, 4), value, np.float32) for value in (-1, 1, 0))


def finding(images, their_images):
    reference = np.array([[*tiles, *[ZEROS] * (3 - len(tiles))] for tiles in images])
    candidate = [np.array([*tiles, *[BLACK] * (3 - len(tiles))]) for tiles in their_images]
    found = [
        pixel_finding(*sides, ["float32"]) for sides in (([reference], candidate), (candidate, [reference]))
    ]
    [code] = {one and one.code for one in found}
    return code


@pytest.mark.parametrize("first", [[PHOTO], [BLACK], [PHOTO, BLACK], [WHITE, WHITE], [BLACK, PHOTO]])
@pytest.mark.parametrize("second", [[OTHER] * 3, [BLACK] * 3, [WHITE] * 3, [BLACK, OTHER, BLACK]])
def test_filler_is_no_difference(first, second):
    assert finding([first, second], [first, second]) is None


@pytest.mark.parametrize("theirs", [[PHOTO + 0.01, OTHER], [PHOTO, BLACK], [OTHER, PHOTO]])
def test_a_wrong_tile_beside_filler_is_put_down_to_its_values(theirs):
    assert finding([[PHOTO, OTHER], [PHOTO] * 3], [theirs, [PHOTO] * 3]) == "pixel_values"


def test_an_extra_tile_that_is_not_plain_is_a_difference():
    assert finding([[PHOTO]], [[PHOTO, OTHER]]) == "pixel_shapes"
