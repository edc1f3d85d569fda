"""A sample of a run's prompts, whose own tokens are checked after the cases.

They come last, because vLLM does not read its prefix cache for a request that asks for their logprobs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from harness.core.case import Schedule
from harness.core.evidence import Evidence, Observation
from harness.core.job import Job
from harness.core.request import Request, Score
from harness.engines.base import Capability, Side

TEXT_CASES = 3
POSITIONS = 64
LONGEST_TEXT = 512
LONGEST_WITH_MEDIA = 2048
"""An engine holds a row of logits for each token. So text is cut, and longer prompts with images are left."""

T = TypeVar("T")


def prompt_jobs(evidence: Evidence, reference: Side, candidate: Side) -> list[Job]:
    """Text prompts from the longest to the shortest, one that is split across steps, and one with images."""
    can = all(side.can(Capability.PROMPT_LOGPROBS) for side in (reference, candidate))
    config, placeholder = reference.checkpoint.config, evidence.terms.placeholder_id
    if evidence.terms.gates or not can or config.get("is_encoder_decoder"):
        return []
    usable = [seen for seen in evidence.observations if _is_usable(seen)]
    usable.sort(key=lambda seen: -len(seen.pair.reference.prompt_ids))
    texts = [seen for seen in usable if not seen.job.request.files]
    distinct = list(
        {(s.job.request.adapter, *s.pair.reference.prompt_ids[:LONGEST_TEXT]): s for s in texts}.values()
    )
    chosen = [*spread(distinct, TEXT_CASES), *[seen for seen in texts if seen.job.schedule == "split"][:1]]
    # vLLM looks up a logprob for each placeholder too, which must therefore be in the vocabulary.
    placeholders = {placeholder, reference.checkpoint.video_token_id}
    if placeholder is not None and placeholder < (evidence.terms.vocabulary or 0):
        short = [seen for seen in usable if len(seen.pair.reference.prompt_ids) <= LONGEST_WITH_MEDIA]
        chosen += [seen for seen in short if seen.job.request.files and not seen.job.request.videos][-1:]
        if all((token or 0) < (evidence.terms.vocabulary or 0) for token in placeholders):
            chosen += [seen for seen in short if seen.job.request.videos][-1:]
    jobs = {seen.job.index: _job(seen, placeholders) for seen in chosen}
    return [job for job in jobs.values() if job.request.scoring.prompt_positions]


def _is_usable(seen: Observation) -> bool:
    ours, theirs, request = seen.pair.reference, seen.pair.candidate, seen.job.request
    has_values = seen.pair.ran and not (request.generation.allowed_ids or request.scoring.prompt_positions)
    return has_values and ours.prompt_ids == theirs.prompt_ids and not ours.encoder_ids


def _job(seen: Observation, placeholders: set[int | None]) -> Job:
    request, ids = seen.job.request, seen.pair.reference.prompt_ids
    if not request.files:
        ids = ids[:LONGEST_TEXT]
        request = Request(prompt_ids=ids, num_logprobs=request.num_logprobs, adapter=request.adapter)
    # What a model predicts inside an image means nothing, and no user reads it.
    places = [at for at in range(1, len(ids)) if placeholders.isdisjoint(ids[at - 1 : at + 1])]
    request = replace(request, ask=Score(prompt_positions=spread(places, POSITIONS)))
    schedule: Schedule = "split" if seen.job.schedule == "split" else "batch"
    return replace(seen.job, request=request, schedule=schedule, arrival=None, sample=(0, 1))


def spread(items: Sequence[T], count: int) -> list[T]:
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(count, len(items)))]
