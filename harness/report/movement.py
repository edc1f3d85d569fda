"""How a verdict and its error moved from one check to the next."""

from __future__ import annotations

from collections.abc import Sequence

from harness.core.result import Result
from harness.report.subject import at_stage, outcome
from harness.report.wording import place


def movement(earlier: Sequence[Result], result: Result) -> str:
    """The error is compared with the last one that was measured, which may be from before a failed check."""
    was, now = _verdict(earlier[-1]), _verdict(result)
    words = f"Since the last check: still {now}" if was == now else f"Since the last check: {was} -> {now}"
    if not result.figures:
        return words
    before = next((f"{one.figures.mean:.2g} -> " for one in reversed(earlier) if one.figures), "")
    return f"{words}; mean error {before}{result.figures.mean:.2g}{'' if result.pooling else ' nats'}"


def _verdict(result: Result) -> str:
    if result.verdict != "different":
        return result.verdict.upper()
    where = f", {place(result.location)}" if result.location else ""
    return f"{outcome(result).upper()} {at_stage(result)}{where}"
