"""Rotary embeddings for a smaller head and a shorter context."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from harness.tiny.shared.tokenizer import CONTEXT
from harness.tiny.shrinking.classes import Config

THRESHOLD = 64
"""The length at which a scaled rope changes its behaviour. A prompt of two lines passes it."""
_ORIGINAL = "original_max_position_embeddings"


def shrink_rope(rope: Mapping[str, Any], head_size: int, fraction: float) -> Config:
    """`rope` may hold one set of parameters for each kind of layer. `fraction` of a head is rotated."""
    small: Config = {
        name: shrink_rope(value, head_size, fraction) if isinstance(value, dict) else value
        for name, value in rope.items()
    }
    if small.get("partial_rotary_factor"):
        fraction = small["partial_rotary_factor"] = whole_fraction(small["partial_rotary_factor"])
    pairs = int(head_size * fraction) // 2
    if _ORIGINAL in small:
        small[_ORIGINAL] = THRESHOLD
    if "max_position_embeddings" in small:
        small["max_position_embeddings"] = CONTEXT
    if small.get("rope_type", small.get("type")) == "yarn":
        # vLLM takes the longest context to be the original one times the factor.
        small.update({_ORIGINAL: THRESHOLD, "factor": CONTEXT / THRESHOLD})
    for name in small.keys() & {"short_factor", "long_factor"}:
        small[name] = [small[name][at * len(small[name]) // pairs] for at in range(pairs)]
    if sections := small.get("mrope_section"):
        rest = [max(1, section * pairs // sum(sections)) for section in sections[1:]]
        small["mrope_section"] = [pairs - sum(rest), *rest]
    return small


def whole_fraction(fraction: float) -> float:
    """The nearest quarter, which gives a small head a whole number of pairs to rotate."""
    return max(1, round(4 * fraction)) / 4
