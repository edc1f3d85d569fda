"""Finding the image sizes at which a recipe changes its mind."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice, pairwise

from harness.families.shared.steps import Size

LONGEST_SIDE = 1600
"""No search goes beyond it, so that the edge suite stays affordable on a CPU."""


def changes(outcome: Callable[[Size], object], path: Iterable[Size], most: int = 1) -> list[Size]:
    """Both neighbours at each of the first `most` places along `path` where `outcome` changes."""
    steps = pairwise((size, outcome(size)) for size in path)
    pairs = ((before, after) for (before, old), (after, new) in steps if old != new)
    return [size for pair in islice(pairs, most) for size in pair]


def squares(start: int) -> list[Size]:
    return [(side, side) for side in range(start, LONGEST_SIDE)]


def widening(start: int, height: int) -> list[Size]:
    return [(width, height) for width in range(start, LONGEST_SIDE)]


def turned(sizes: Iterable[Size]) -> list[Size]:
    return [(height, width) for width, height in sizes]


def around_crop(side: int) -> list[Size]:
    """For a resize and centre crop: either side of no resize, and margins of 1, 2 and 3 pixels.

    Rounding down and rounding to even agree on a margin of 1 and part at 3. The last size has a long
    side that truncating and rounding scale differently.
    """
    margins = [(side + margin, side) for margin in (1, 2, 3)]
    scaled = changes(lambda size: round(side * size[0] / size[1]), widening(3 * side + 3, 3 * side))
    return [(side - 1, side - 1), (side, side), (side + 1, side + 1), *margins, *turned(margins), *scaled]


def distinct(sizes: Iterable[Size]) -> list[Size]:
    return list(dict.fromkeys(sizes))
