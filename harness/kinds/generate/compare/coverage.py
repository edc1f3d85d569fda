"""How far a run drove the candidate, and which of its features never ran."""

from __future__ import annotations

from dataclasses import replace

from harness.core.evidence import Evidence
from harness.core.result import Coverage, Remark

SHOWN_BY = {
    "prefix caching": "cached_tokens",
    "chunked prefill": "split_prefills",
    "speculative decoding": "accepted_drafts",
}


def coverage_of(evidence: Evidence) -> Coverage | None:
    ran = [seen for seen in evidence.observations if seen.pair.ran]
    if not (ran and evidence.candidate):
        return None
    counts, facts = evidence.coverage or Coverage(), evidence.candidate.facts
    are_on = (facts.prefix_caching, facts.splits_prefills, facts.speculates)
    features = [name for name, is_on in zip(SHOWN_BY, are_on, strict=True) if is_on]
    prompts = [len(seen.pair.candidate.prompt_ids) for seen in ran]
    outputs = [0 if seen.job.request.scoring.prompt_positions else len(seen.pair.tokens) for seen in ran]
    return replace(
        counts,
        longest_prompt=max(prompts),
        longest_sequence=max(map(sum, zip(prompts, outputs, strict=True))),
        context=evidence.terms.context,
        features=features,
        not_run=[name for name in features if getattr(counts, SHOWN_BY[name]) == 0],
    )


def idle_feature(evidence: Evidence, coverage: Coverage | None) -> Remark | None:
    if evidence.terms.is_under_load and coverage and coverage.not_run:
        return Remark("idle_feature", {"name": coverage.not_run[0]})
    return None
