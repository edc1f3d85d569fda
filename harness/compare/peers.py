"""Which cases may share an allowance. A long or a noisy case must not widen what the others are allowed.

So a run is judged as a whole, and again without such cases. Each case gets the narrowest of its limits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import median_low
from typing import Protocol

from harness.compare.noise import CASE_POSITIONS, Limit, own_noise
from harness.compare.values import Errors
from harness.core.evidence import CaseNoise, Evidence, Observation
from harness.core.result import Allowance

SHORT = 256
"""Cases of up to this many tokens are alike in length. From there, each doubling is a class of its own."""
NOISY_MEAN = 2.5
NOISY_WORST = 4.0
"""A case stands out if its noise is so many times that of the middle case."""


class Rule(Protocol):
    """The part of a method that says how much error is allowed."""

    def allowance(self, evidence: Evidence, errors: Mapping[int, Errors]) -> Allowance: ...

    def limits(
        self, evidence: Evidence, errors: Mapping[int, Errors], allowance: Allowance
    ) -> dict[int, Limit]: ...


def narrowest_limits(evidence: Evidence, errors: Mapping[int, Errors], rule: Rule) -> dict[int, Limit]:
    limits = rule.limits(evidence, errors, rule.allowance(evidence, errors))
    for peers in _peer_groups(evidence, errors):
        part, own = _only(evidence, peers), {index: errors[index] for index in peers}
        for index, limit in rule.limits(part, own, rule.allowance(part, own)).items():
            limits[index] = Limit(min(limit.mean, limits[index].mean), min(limit.worst, limits[index].worst))
    return limits


def length_class(seen: Observation) -> int:
    """0 for a short case."""
    return math.ceil(math.log2(max(SHORT, seen.length) / SHORT))


def _peer_groups(evidence: Evidence, errors: Mapping[int, Errors]) -> Iterator[frozenset[int]]:
    """The cases up to each length, with and without those whose noise stands out."""
    if not (evidence.noise and evidence.noise.usable):
        return
    classes = {s.job.index: length_class(s) for s in evidence.observations if s.job.index in errors}
    noise, groups = own_noise(evidence), set()
    for longest in set(classes.values()):
        group = frozenset(index for index, own in classes.items() if own <= longest)
        groups |= {group, group - _standing_out({index: noise[index] for index in group & noise.keys()})}
    yield from groups - {frozenset(errors)}


def _standing_out(noise: Mapping[int, CaseNoise]) -> set[int]:
    if not noise:
        return set()
    mean, worst = median_low(c.mean for c in noise.values()), median_low(c.worst for c in noise.values())
    # The noise of a few positions is high or low by chance, and then says nothing of the case.
    widening = math.sqrt(max(1.0, CASE_POSITIONS / median_low(c.positions for c in noise.values())))
    mean, worst = NOISY_MEAN * widening * mean, NOISY_WORST * widening * worst
    return {index for index, own in noise.items() if own.mean > mean or own.worst > worst}


def _only(evidence: Evidence, peers: frozenset[int]) -> Evidence:
    assert evidence.noise
    measured = {index: case for index, case in evidence.noise.cases.items() if index in peers}
    if not measured:  # A recording may hold the noise of its longest cases alone.
        index, quietest = min(evidence.noise.cases.items(), key=lambda item: item[1].mean or math.inf)
        measured = {index: quietest}
    observations = [seen for seen in evidence.observations if seen.job.index in peers]
    return replace(evidence, observations=observations, noise=replace(evidence.noise, cases=measured))
