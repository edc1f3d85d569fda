"""Runs a few of a check's cases again, to judge each block on the input that vLLM gave it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from harness.checking.plan import CheckPlan
from harness.compare.blocks import conventions
from harness.compare.blocks.errors import STEPS
from harness.compare.blocks.rule import tested
from harness.compare.noise import own_noise
from harness.compare.peers import narrowest_limits
from harness.compare.values import Errors, measure
from harness.core.blocks import BlockEvidence, Span
from harness.core.case import ON_A_CACHE
from harness.core.errors import EngineError
from harness.core.evidence import Evidence, Observation
from harness.core.job import Job, rounds
from harness.core.request import MEDIA_FIELDS
from harness.core.system.progress import Progress
from harness.core.trace import Target, Trace
from harness.engines.base import Capability, Session, Side
from harness.runtime.scratch import spool

TEXT_CASES = 3
"""Or a quarter of them, if that is more."""
TEXT_CASES_WITH_EXPERTS = 8
"""Each expert must get some tokens."""
DECODE_STEPS = 48
"""Shared among the cases, though each has a third."""
MOST_TOKENS = 2048
"""In the text cases together, unless the first is longer."""
MOST_RETRACED = 16384
"""Tokens, in the cases of a mixture of experts whose logprobs differ."""
RETRACED_WITHIN = 4
"""Times the head's own noise."""
LOGIT = 16.0
"""A large one. Its rounding is the least noise that a head is taken to have."""


@dataclass(frozen=True)
class Batch:
    jobs: Sequence[Job]
    watched: Sequence[int]
    """Their indices."""
    is_retraced: bool = False
    """It is a round of the check itself, and should give just what that gave."""


@dataclass(frozen=True)
class Tapped:
    """A case whose stream vLLM has written."""

    job: Job
    trace: Trace
    folder: Path
    name: str
    is_retraced: bool


@dataclass(frozen=True)
class BlockRun:
    plan: CheckPlan
    session: Callable[[Side], Session]
    progress: Progress

    def gather(self, evidence: Evidence) -> BlockEvidence | None:
        plan, terms = self.plan, evidence.terms
        errors = {s.job.index: found for s in evidence.observations if (found := plan.method.measure(s))}
        if not errors or not (terms.judges_blocks or terms.gates or terms.quantised):
            return None
        facts = evidence.candidate.facts if evidence.candidate else None
        if not (facts and plan.candidate.can(Capability.BLOCKS)):
            return BlockEvidence(unseen="blocks_not_shown")
        if plan.reference != plan.float32_reference:
            return BlockEvidence(unseen="blocks_need_reference")
        candidate, is_compiled = plan.candidate, bool(facts.compiled or facts.cuda_graphs)
        if is_compiled:
            if candidate.engine.preset.patched:
                return BlockEvidence(unseen="blocks_compiled")
            grown = self.session(candidate).grown_arguments()
            candidate = replace(
                candidate, engine_args={**grown, **candidate.engine_args, "enforce_eager": True}
            )
            self.session(candidate).prepare(plan.jobs)
        alike = [
            seen for seen in evidence.observations if seen.job.index in errors and _can_be_followed(seen)
        ]
        batches = list(self._sample(alike, evidence, errors))
        if terms.has_experts and terms.judges_blocks and not (is_compiled or self._drafts):
            batches += _differing_rounds(plan, alike, evidence, errors)
        with spool() as folder:
            self.progress.show("Running some cases again, block by block")
            cases = [case for batch in batches for case in self._tap(candidate, batch, folder)]
            return replace(self._follow_all(cases, evidence), on_eager_twin=is_compiled)

    @property
    def _drafts(self) -> bool:
        """The rows of rejected drafts cannot be told from the others, so only prefill can be followed."""
        return any(
            name.startswith("spec") and value for name, value in self.plan.candidate.engine_args.items()
        )

    def _sample(
        self, alike: Sequence[Observation], evidence: Evidence, errors: Mapping[int, Errors]
    ) -> Iterator[Batch]:
        """The text cases that lie furthest from their noise, and the shortest case of each medium."""
        noise = own_noise(evidence)

        def rank(seen: Observation) -> tuple[bool, float]:
            own = noise[seen.job.index].mean if seen.job.index in noise else 1.0
            return not seen.job.request.generates, -errors[seen.job.index].mean / own

        ranked = sorted({seen.job.request.key(): seen for seen in alike}.values(), key=rank)
        light = [seen for seen in ranked if not (seen.job.arrival and seen.length > MOST_TOKENS // 4)]
        ranked = light or ranked
        texts = [seen for seen in ranked if not seen.job.request.files]
        firsts = list({seen.job.request.adapter: seen for seen in texts[::-1]}.values())
        count = max(TEXT_CASES_WITH_EXPERTS if evidence.terms.has_experts else TEXT_CASES, len(texts) // 4)
        chosen: list[Job] = []
        room = MOST_TOKENS
        for seen in sorted(texts, key=lambda seen: not any(seen is first for first in firsts)):
            if len(chosen) < max(count, len(firsts)) and (seen.length <= room or not chosen):
                chosen.append(seen.job)
                room -= seen.length
        with_media = [[seen for seen in ranked if getattr(seen.job.request, name)] for name in MEDIA_FIELDS]
        alone = [
            min(some, key=lambda s: (len(s.job.request.files), s.length)).job for some in with_media if some
        ]
        steps = max(DECODE_STEPS // 3, DECODE_STEPS // max(1, len(chosen) + len(alone)))
        steps = 1 if self._drafts else steps
        together = [[job] for job in chosen] if any(job.request.pools for job in chosen) else [chosen]
        for jobs in filter(None, [*together, *([job] for job in alone)]):
            yield Batch([_shortened(job, steps) for job in jobs], [job.index for job in jobs])

    def _tap(self, candidate: Side, batch: Batch, folder: Path) -> Iterator[Tapped]:
        own = Path(mkdtemp(dir=folder))
        watched = [at for at, job in enumerate(batch.jobs) if job.index in batch.watched]
        # With several requests or media, the engines' towers may take them in other orders.
        media = [name for name in MEDIA_FIELDS if getattr(batch.jobs[0].request, name)]
        how = {"schedule": batch.jobs[0].schedule, "watched": watched, "uncached": not batch.is_retraced}
        how["towers"] = len(batch.jobs) == 1 and len(media) < 2
        found = self.session(candidate).blocks(batch.jobs, folder=str(own), **how)
        for item in sorted(found, key=lambda item: item["at"]):
            job, trace = batch.jobs[item["at"]], Trace.from_json(item["trace"])
            if not trace.ran:
                raise EngineError(f"vLLM ran {job.name} once, and not a second time: {trace.why}")
            yield Tapped(job, trace, own, item["name"], batch.is_retraced)

    def _follow_all(self, cases: Sequence[Tapped], evidence: Evidence) -> BlockEvidence:
        terms, found = evidence.terms, self._follow(cases, evidence)
        first = tested(found.spans, terms)
        if scales := conventions.stream_scales(first):
            rescaled = self._follow(cases, evidence, scales=scales)
            again = tested(rescaled.spans, terms)
            if conventions.fits_better(first, again, scales):
                found, first = rescaled, again
            else:
                scales = {}
        if terms.judges_blocks and (suspects := conventions.suspects(first)):
            joined = self._follow(cases, evidence, suspects, scales)
            return replace(found, spans=conventions.cleared(first, tested(joined.spans, terms)))
        return found

    def _follow(
        self,
        cases: Sequence[Tapped],
        evidence: Evidence,
        skipped: Sequence[str] = (),
        scales: Mapping[str, float] | None = None,
    ) -> BlockEvidence:
        plan, folders = self.plan, [mkdtemp(dir=case.folder) for case in cases]
        marks = [plan.family.placeholder_id(), plan.family.checkpoint.video_token_id]
        passes: list[list[dict[str, Any]]] = []
        for side in filter(None, (plan.low_precision_reference, plan.reference)):
            passes.append([])
            for case, own_folder in zip(cases, folders, strict=True):
                self.progress.show(f"Following vLLM's blocks in {side.dtype}", len(passes[-1]), len(cases))
                [found] = self.session(side).blocks(
                    [case.job],
                    targets=[Target.of(case.trace)],
                    placeholders=marks,
                    folder=str(case.folder),
                    name=case.name,
                    own_folder=own_folder,
                    is_rounded=side != plan.reference,
                    skipped=list(skipped),
                    scales=scales or {},
                )
                if "failure" in found:
                    return BlockEvidence(unseen="blocks_failed", words=found["failure"])
                passes[-1].append(found)
        observed = {seen.job.index: seen for seen in evidence.observations}
        retraced = [
            case.job.index
            for case, rounded, exact in zip(cases, passes[0], passes[-1], strict=True)
            if case.is_retraced
            and _is_retraced(observed[case.job.index], rounded, exact, plan.candidate.dtype)
        ]
        left_over = dict.fromkeys(block for found in passes[-1] for block in found["left_over"])
        return BlockEvidence(_merged(cases, passes[-1]), list(left_over), retraced=retraced)


def _can_be_followed(seen: Observation) -> bool:
    if seen.job.request.pools and seen.job.request.pooling.by_cosine:
        return False  # It is two texts, which a runner may take in either order.
    reference, candidate = seen.pair.reference, seen.pair.candidate
    is_same = (reference.prompt_ids, reference.encoder_ids) == (candidate.prompt_ids, candidate.encoder_ids)
    return is_same and not (seen.pixel_difference or seen.job.request.scoring.prompt_positions)


def _shortened(job: Job, steps: int) -> Job:
    request = job.request
    tokens = max(min(steps, request.max_tokens), request.sampling.get("min_tokens", 0))
    return replace(job, request=request.generating(max_tokens=tokens), schedule="batch")


def _differing_rounds(
    plan: CheckPlan, alike: Sequence[Observation], evidence: Evidence, errors: Mapping[int, Errors]
) -> Iterator[Batch]:
    """Routes depend on rounding, and rounding on the batch. So such a case runs again in its own round."""
    limits, room, wanted = narrowest_limits(evidence, errors, plan.method), MOST_RETRACED, set()
    for seen in alike:
        own, limit = errors[seen.job.index], limits[seen.job.index]
        is_over = own.mean > limit.mean or own.worst > limit.worst
        can_be_retraced = seen.job.schedule not in ON_A_CACHE and not seen.job.request.pools
        if is_over and can_be_retraced and seen.length <= room:
            wanted.add(seen.job.index)
            room -= seen.length
    for jobs in rounds(plan.jobs):
        if watched := [job.index for job in jobs if job.index in wanted]:
            yield Batch(jobs, watched, is_retraced=True)


def _is_retraced(seen: Observation, rounded: dict[str, Any], exact: dict[str, Any], dtype: str) -> bool:
    """Whether the logprobs that were first compared are those that the followed stream leads to."""
    spans = [Span(**span) for span in exact["spans"] if span["end"].startswith("decoder/")]
    noisy, followed = (Trace.from_json(found["trace"]) for found in (rounded, exact))
    is_whole = any(span.routes for span in spans) and all(span.is_fine for span in spans if span.routes)
    if not is_whole or exact["left_over"] or followed.output_ids != seen.pair.tokens:
        return False
    count, tokens = seen.job.request.num_logprobs, seen.pair.tokens
    noise = max(measure(followed.logprobs, noisy.logprobs, count, tokens).worst, LOGIT * STEPS[dtype] / 2)
    return (
        measure(followed.logprobs, seen.pair.candidate_rows, count, tokens).worst <= RETRACED_WITHIN * noise
    )


def _merged(cases: Sequence[Tapped], followed: Sequence[dict[str, Any]]) -> list[Span]:
    """Each span with the rows of all cases. Those of a tower come first."""
    pieces: dict[tuple[str, ...], list[Span]] = defaultdict(list)
    for case, found in zip(cases, followed, strict=True):
        for span in found["spans"]:
            with np.load(span["columns"]) as file:
                columns = dict(file)
            is_decoded = case.job.request.generates and span["end"].startswith(("decoder", "head"))
            columns["decode"] = is_decoded * np.maximum(
                0, columns["position"] + 1 - len(case.trace.prompt_ids)
            )
            columns["case"] = np.full(len(columns["error"]), case.job.index)
            pieces[tuple(span["blocks"])].append(Span(**{**span, "columns": columns}))
    merged = []
    for some in pieces.values():
        names = [name for name in some[0].columns if all(name in span.columns for span in some)]
        joined = {name: np.concatenate([span.columns[name] for span in some]) for name in names}
        merged.append(replace(some[0], columns=joined))
    order = ("vision", "projector", "embedding")
    return sorted(merged, key=lambda span: (*order, part := span.blocks[0].partition("/")[0]).index(part))
