"""Whether rounding explains how far a span of vLLM lies from the same span in float32."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import Any

import numpy as np

from harness.compare.blocks.errors import ROUNDED_CONSTANT, TRUNCATION, Lean, SpanErrors
from harness.core.blocks import Span
from harness.core.evidence import Terms

LEVEL = 1.7
"""The middle token's error may be this many times its noise, and more in a small group."""
LEVEL_SCATTER = 2.0
WORST = 16.0
"""The same for any one token."""
STANDARD_ERRORS = 5.0
FEWEST_PEERS = 3
ABOVE_ONE = 0.25
BELOW_PEERS = 0.75
"""In steps: how far a block may lean upwards where its peers shrink, and how much more it may shrink."""


@dataclass(frozen=True)
class Excess:
    """One test of a span. It fails if its `severity` is over 1."""

    test: str
    """`level`, `worst`, `tie`, `epsilon`, or the name of a direction."""
    size: float
    allowed: float
    facts: dict[str, Any] = field(default_factory=dict)
    explains: bool | None = None
    """For a direction: whether only noise is left once it is taken out."""

    @property
    def severity(self) -> float:
        return abs(self.size) / self.allowed if math.isfinite(self.size) else math.inf


@dataclass(frozen=True)
class Tested:
    errors: SpanErrors
    tests: list[Excess]

    @property
    def span(self) -> Span:
        return self.errors.span

    @property
    def level(self) -> float:
        return float(np.median(self.errors.errors / self.errors.noise))

    @property
    def differs(self) -> bool:
        return self.span.is_fine and any(test.severity > 1 for test in self.tests)

    @property
    def cause(self) -> Excess:
        """Of the failed tests, the one that says most. A direction counts only if it leaves little else."""
        failed = sorted((test for test in self.tests if test.severity > 1), key=lambda test: -test.severity)
        large = [test for test in failed if test.test in ("level", "worst")]
        is_whole = not any(test.test == "level" and "group" not in test.facts for test in large)
        telling = [t for t in failed if t.test == "epsilon" or (t.explains and (is_whole or not t.facts))]
        # A test of all tokens says more than one of some, and one of many more than one of a single token.
        ranked = sorted(telling or large, key=lambda test: (test.test == "worst", "group" in test.facts))
        return next(
            iter(ranked), failed[0] if failed[0].explains is None else replace(failed[0], test="bias")
        )


def tested(spans: Sequence[Span], terms: Terms) -> list[Tested]:
    measured = [SpanErrors(span, terms.dtype) for span in spans]
    leans: dict[tuple[Any, ...], list[float]] = defaultdict(list)
    for errors in measured:
        for way in errors.ways:
            leans[_kind(errors.span), way] += [lean.candidate for lean in [errors.lean(way)] if lean]
    return [
        Tested(errors, [*_tests(errors, leans), *_epsilons(errors.span, terms)] if errors.is_measured else [])
        for errors in measured
    ]


def _kind(span: Span) -> tuple[Any, ...]:
    """Equal for spans that run on the same kernels."""
    return span.routes, *(tuple(block.split("/")[::2]) for block in span.blocks)


def _tests(errors: SpanErrors, leans: Mapping[tuple[Any, ...], list[float]]) -> Iterator[Excess]:
    for facts, rows in errors.groups():
        level = LEVEL * (1 + LEVEL_SCATTER / math.sqrt(rows.sum()))
        yield Excess("level", float(np.median((errors.errors / errors.noise)[rows])), level, facts)
        # Rounding has no direction, so over many values even a small error that has one stands out.
        for way in errors.ways:
            if (lean := errors.lean(way, rows)) and (not way.endswith("gelu") or _is_whole_rival(lean)):
                own = lean.candidate
                allowed = _most_lean(way, lean, leans[_kind(errors.span), way], errors.step, not facts)
                left = np.median((errors.without(way, own) / errors.noise)[rows])
                explains = bool(left <= level)
                yield Excess(way, own, allowed, facts, explains)
    if errors.span.routes == "unseen":
        return  # A token that went to another expert would look like a fault.
    worsts = np.where(errors.is_matched, errors.errors / errors.usual, 0)
    yield Excess("worst", float(worsts.max()), WORST, errors.worst_token(worsts))
    if (ties := errors.columns.get("tie")) is not None:
        yield Excess("tie", float(ties.max()), 1.0, errors.worst_token(ties))


def _is_whole_rival(lean: Lean) -> bool:
    """An engine has the other formula or it has not. Any other amount is of a kernel's own approximation."""
    return abs(lean.candidate - 1) < 0.3 + 3 * lean.spread


def _most_lean(way: str, lean: Lean, peers: list[float], step: float, is_whole: bool) -> float:
    """In the candidate's direction. What Transformers' own rounding shows, as of a constant, is allowed too.

    Kernels that truncate shrink every block of a kind alike, so a block is also set against its peers.
    """
    chance, middle = STANDARD_ERRORS * lean.spread, median_low(peers or [0.0])
    if way.endswith("gelu"):
        return 0.5 + max(0.0, lean.rounded) + chance if lean.candidate > 0 else math.inf
    if lean.candidate <= 0:
        step *= 2 if way == "sharpness" else 1  # Queries and keys both shrink.
        shrunk = [-peer for peer in peers if peer <= ROUNDED_CONSTANT * step]
        usual = max(0.0, median_low(shrunk)) if len(shrunk) >= FEWEST_PEERS else math.inf
        return min(TRUNCATION * step, usual + BELOW_PEERS * step) + max(0.0, -lean.rounded) + chance
    # A few like tokens, such as an image's, may all grow a little where the whole block shrinks.
    least = (ABOVE_ONE if is_whole and way != "sharpness" else ROUNDED_CONSTANT) * step
    return max(least, ROUNDED_CONSTANT * step + min(0.0, middle)) + max(0.0, lean.rounded) + chance


def _epsilons(span: Span, terms: Terms) -> Iterator[Excess]:
    """Not between two checkpoints, since rescaled weights call for another epsilon."""
    if len(span.epsilons) == 2 and all(span.epsilons) and not terms.other_checkpoint:
        reference, candidate = span.epsilons
        if not any(math.isclose(one, other, rel_tol=0.01) for one in reference for other in candidate):
            ratio = max(reference[0] / candidate[0], candidate[0] / reference[0])
            yield Excess("epsilon", ratio, 1.0, {"reference": reference[0], "candidate": candidate[0]})
