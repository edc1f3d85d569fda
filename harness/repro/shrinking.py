"""Two searches for the least that still works. Each is told that what it starts from works."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from harness.cases.load import BLOCK

T = TypeVar("T")
EXACT_UP_TO = 32
"""A larger count is found to within this part of itself."""


def fewest(items: Sequence[T], works: Callable[[list[T]], bool]) -> list[T]:
    """Leaves out halves, then quarters and so on, until no single item can go."""
    kept = list(items)
    if not kept or works([]):
        return []
    size = len(kept)
    while size > 1:
        size = math.ceil(min(size, len(kept)) / 2)
        end = len(kept)
        while end > 0:
            rest = kept[: max(0, end - size)] + kept[end:]
            kept, end = rest if rest and works(rest) else kept, end - size
    return kept


def least(count: int, works: Callable[[int], bool], lowest: int = 1) -> int:
    """Small counts are tried first, since those trials are the quickest."""
    if count <= lowest or works(lowest):
        return min(count, lowest)
    fails = lowest
    for rest in (count % BLOCK, count % BLOCK + BLOCK):  # A fault of the KV cache may recur in each block.
        if fails < rest < count:
            fails, count = (fails, rest) if works(rest) else (rest, count)
    while count - fails > max(1, count // EXACT_UP_TO):
        middle = min(count - 1, max(fails + 1, round(math.sqrt(max(1, fails) * count))))
        fails, count = (fails, middle) if works(middle) else (middle, count)
    return count
