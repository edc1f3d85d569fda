"""What only several outputs of the candidate together can show."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from harness.core.evidence import Evidence, Observation
from harness.core.job import fans
from harness.core.result import Finding
from harness.core.trace import common_length

CHANCE = 1e-6
"""That independent samples of a run are taken for alike."""


def variant_findings(evidence: Evidence) -> Iterator[Finding]:
    """With `VLLM_BATCH_INVARIANT`, a request gives the same bits in whatever company it runs."""
    if not (evidence.candidate and evidence.candidate.facts.batch_invariant):
        return
    firsts: dict[str, Observation] = {}
    for seen in (seen for seen in evidence.observations if seen.pair.ran):
        first = firsts.setdefault(seen.job.request.key(), seen)
        one, other = first.pair.candidate.logprobs.rows(), seen.pair.candidate.logprobs.rows()
        if first is not seen and (at := common_length(one, other)) < min(len(one), len(other)):
            gaps = [abs(one[at][token] - other[at][token]) for token in one[at].keys() & other[at].keys()]
            facts = {"names": (first.job.name, seen.job.name), "gap": max(gaps, default=math.inf)}
            yield Finding("model", position=at, code="not_invariant", facts=facts)
            return


def twin_finding(observations: Sequence[Observation]) -> Finding | None:
    """Two samples of one request that begin with a text too unlikely to be drawn twice."""
    by_index = {
        seen.job.index: seen for seen in observations if "processed" in (seen.pair.reference.views or ())
    }
    groups = [
        [by_index[job.index] for job in fan.samples.values()]
        for fan in fans([seen.job for seen in by_index.values() if seen.job.request.samples])
    ]
    count = sum(math.comb(len(group), 2) for group in groups)
    for group in groups:
        # In order, the two that share the most stand side by side.
        for one, other in pairwise(sorted(group, key=lambda seen: seen.pair.tokens)):
            shared = common_length(one.pair.tokens, other.pair.tokens)
            logprobs = np.array((one.pair.reference.views or {})["processed"][:shared])
            # A token on the edge of a cut is ruled out by rounding alone, and says nothing.
            if (chance := float(logprobs[np.isfinite(logprobs)].sum())) < math.log(CHANCE / count):
                names = (one.job.name, other.job.name)
                facts = {"names": names, "count": shared, "power": chance / math.log(10)}
                return Finding("sampling", code="samples_alike", facts=facts)
    return None
