"""Tells a fault from a point at which two engines only divide their work differently.

A fault spoils the span that it is in. The next begins from vLLM's own values, and is sound again. But if
vLLM's tensor at a point means something else, as when it adds a bias later, the spans on both sides of that
point differ. They are then run again as one, and are cleared if that one agrees.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from harness.compare.blocks.errors import ROUNDED_CONSTANT
from harness.compare.blocks.rule import LEVEL, Tested
from harness.core.blocks import Span

NEARLY = 0.85
"""The share of its limit at which a span counts against the point that it shares with one that differs."""
GROSS = 8.0
"""Times the noise. A smaller error between layers is never put down to a convention, since a fault in every
layer would then be judged only end to end."""


def suspects(tested: Sequence[Tested]) -> list[str]:
    found = []
    for before in tested:
        for after in (one for one in tested if one.span.start == before.span.end):
            least, most = sorted(_severity(one) for one in (before, after))
            may_be = before.span.end.endswith("middle") or before.level > GROSS
            if may_be and least > NEARLY and 1 < most < math.inf:
                found.append(before.span.end)
    return list(dict.fromkeys(found))


def stream_scales(tested: Sequence[Tested]) -> dict[str, float]:
    """For each joint, the factor that is worth trying if the first difference is a scale of the whole stream.

    Norms undo such a scale. A converted checkpoint may have one, and vLLM gives DeepSeek one in float16.
    """
    ends = [one.span.end for one in tested]
    for at, one in enumerate(tested):
        if one.differs and one.span.end.startswith("decoder"):
            columns = one.errors.columns
            ratio = float(np.median(columns["ratio"]))
            left = np.square(columns["error"]) - np.square((columns["ratio"] - 1) * columns["whole"])
            is_scale = ratio > 0 and np.median(left / np.square(ratio * one.errors.noise)) < LEVEL**2
            is_whole = abs(ratio - 1) > ROUNDED_CONSTANT * one.errors.step
            return {end: ratio for end in ends[at:] if end.startswith("decoder") and is_scale and is_whole}
    return {}


def fits_better(first: Sequence[Tested], rescaled: Sequence[Tested], scales: Mapping[str, float]) -> bool:
    """Whether the later blocks have that scale too. One that is most of the stream can fake it alone."""
    later = set(list(scales)[1:])

    def lean(tested: Sequence[Tested]) -> float:
        return sum(
            abs(float(np.median(one.span.columns["scale"]))) for one in tested if one.span.end in later
        )

    return bool(rescaled) and lean(rescaled) < lean(first)


def cleared(first: Sequence[Tested], joined: Sequence[Tested]) -> list[Span]:
    """The first run's spans, with those that agree once they are joined replaced by the joined one."""
    spans = [one.span for one in first]
    as_before = [span.blocks for span in spans]
    for one in (one for one in joined if one.span.blocks not in as_before):
        inside = [span for span in spans if set(span.blocks) <= set(one.span.blocks)]
        agrees = one.errors.is_measured and (not one.differs if one.span.is_fine else one.level <= LEVEL)
        if agrees and len(inside) > 1:
            at = spans.index(inside[0])
            spans = [*spans[:at], one.span, *(span for span in spans[at:] if span not in inside)]
    return spans


def _severity(one: Tested) -> float:
    return max((test.severity for test in one.tests if test.test != "epsilon"), default=0.0)
