"""The place of a difference, as judging block by block has already found it."""

from __future__ import annotations

import math

from harness.core.result import Location, Point, Result
from harness.diagnose.locate import Placement, describe
from harness.report.wording import place


def by_blocks(result: Result) -> Placement | None:
    if not (result.blocks and result.blocks.differing and result.location):
        return None
    table = result.blocks.table
    points = [
        Point(place(row.location or Location()), row.location, row.error, row.noise or math.nan)
        for row in table
    ]
    summary = (
        f"The first difference is at {describe(result.location)}: it differs on the very input that vLLM "
        "gave it, and the blocks before it do not."
    )
    first = next(at for at, row in enumerate(table) if row.differs)
    return Placement(summary, points, first, result.location)


def is_within(inner: Location | None, outer: Location | None) -> bool:
    if inner is None or outer is None:
        return False
    return all(
        wide in (None, own) for own, wide in zip(vars(inner).values(), vars(outer).values(), strict=True)
    )
