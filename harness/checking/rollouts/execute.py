"""Has Transformers score every rollout, and keeps whole only a sample and the worst."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from harness.checking.execute import Executor, describe_failure
from harness.checking.rollouts.plan import RolloutPlan, rollouts_of
from harness.compare.noise import CASE_POSITIONS
from harness.core.errors import EngineError
from harness.core.evidence import Terms
from harness.core.job import BATCH_SIZE, Job
from harness.core.result import Setup
from harness.core.signals import undisturbed
from harness.core.trace import Request, Target
from harness.engines.base import Capability, Session
from harness.kinds.rollouts.compare import Scored
from harness.kinds.rollouts.files import Rollout
from harness.kinds.rollouts.tally import Tally
from harness.media.image import picture_preparer

VIEWS = ("tempered", "processed")
"""Where the user does not say, the stored logprobs may be of either form."""
SAMPLE = 24
WORST = 6
FAILURES_KEPT = 20


@dataclass
class RolloutEvidence:
    terms: Terms
    count: int
    notes: list[str]
    candidate: Setup
    reference: Setup | None = None
    scored: int = 0
    tallies: dict[str, Tally] = field(default_factory=lambda: {view: Tally() for view in VIEWS})
    sample: list[Scored] = field(default_factory=list)
    """Chosen with no regard to their errors."""
    worst: list[Scored] = field(default_factory=list)
    unmeasured: str = "the run ended before the noise was measured"
    failures: list[str] = field(default_factory=list)
    tokens: dict[int, str] = field(default_factory=dict)
    interrupted: bool = False

    @property
    def view(self) -> str:
        return min(VIEWS, key=lambda view: self.tallies[view].mean)

    @property
    def kept(self) -> list[Scored]:
        return sorted(
            {one.job.index: one for one in (*self.worst, *self.sample)}.values(),
            key=lambda one: one.job.index,
        )


def gather(plan: RolloutPlan, executor: Executor) -> RolloutEvidence:
    name = Path(plan.options.rollouts or "").name
    candidate = Setup("rollouts", dtype=plan.terms.dtype, model=name)
    evidence = RolloutEvidence(plan.terms, plan.count, list(plan.notes), candidate)
    chosen = set(np.random.default_rng(0).choice(plan.count, min(SAMPLE, plan.count), replace=False).tolist())
    worst: dict[str, list[Scored]] = {view: [] for view in VIEWS}
    try:
        executor.progress.show("Starting Transformers")
        session = executor.session(plan.reference)
        evidence.reference = session.setup()
        numbered = enumerate(rollout for rollout in rollouts_of(plan.options) if rollout.tokens)
        while batch := list(islice(numbered, BATCH_SIZE)):
            fresh = []
            try:
                for one in _score(plan, session, dict(batch), evidence):
                    fresh.append(one)
                    executor.progress.show("Scoring the rollouts", evidence.scored + len(fresh), plan.count)
            finally:
                with undisturbed():
                    _add(evidence, fresh, chosen, worst)
        evidence.failures += session.incidents
        _measure_noise(plan, executor, evidence)
    except (EngineError, OSError, MemoryError) as error:
        evidence.failures.insert(0, describe_failure(error))
    except KeyboardInterrupt:
        evidence.interrupted = True
    shown = {token for one in evidence.kept for token in one.exact.output_ids}
    evidence.tokens = {token: plan.reference.checkpoint.token_text(token) for token in shown}
    return evidence


def _add(
    evidence: RolloutEvidence, fresh: list[Scored], chosen: set[int], worst: dict[str, list[Scored]]
) -> None:
    for view, tally in evidence.tallies.items():
        for one in fresh:
            tally.add(one.log_ratios(view), one.positions)
        worst[view] = _worst([*worst[view], *fresh], view)
    evidence.scored += len(fresh)
    evidence.sample += [one for one in fresh if one.job.index in chosen]
    evidence.worst = worst[evidence.view]


def _score(
    plan: RolloutPlan, session: Session, batch: dict[int, Rollout], evidence: RolloutEvidence
) -> Iterator[Scored]:
    prepare = picture_preparer(plan.options.raw_images, plan.folder)
    jobs, targets = [], []
    for index, rollout in batch.items():
        images = [str(prepare(picture, 1.0)[0]) for picture in rollout.images]
        request = Request(
            prompt_ids=rollout.prompt_ids, images=images, sampling=rollout.sampling, is_rollout=True
        )
        jobs.append(Job(index, rollout.name, request, images=[picture.name for picture in rollout.images]))
        pairs = zip(rollout.tokens, rollout.logprobs, strict=True)
        reported = [[] if value is None else [(token, value)] for token, value in pairs]
        targets.append(Target(rollout.tokens, [[]] * len(reported), reported))
    for job, trace in session.score(jobs, targets, None):
        rollout = batch[job.index]
        if trace.views:
            positions = [at for at, value in enumerate(rollout.logprobs) if value is not None]
            stored = np.array([rollout.logprobs[at] for at in positions])
            yield Scored(job, rollout.logprobs_mode, np.array(positions), stored, trace)
        elif len(evidence.failures) < FAILURES_KEPT:
            evidence.failures.append(
                f"{job.name} was not compared: {trace.failure or trace.refusal or trace.skipped}"
            )


def _worst(rollouts: list[Scored], view: str) -> list[Scored]:
    """By one token, and by the mean, which says less of a short rollout."""

    def weighted(one: Scored) -> float:
        return one.errors(view).mean() * min(CASE_POSITIONS, len(one.stored)) ** 0.5

    by_token = heapq.nlargest(WORST, rollouts, key=lambda one: one.errors(view).max())
    return list(dict.fromkeys([*by_token, *heapq.nlargest(WORST, rollouts, key=weighted)]))


def _measure_noise(plan: RolloutPlan, executor: Executor, evidence: RolloutEvidence) -> None:
    if plan.terms.tolerance is not None:
        return
    if plan.reference.dtype != "float32" or not plan.reference.can(Capability.NOISE):
        evidence.unmeasured = "the reference cannot run in both float32 and the rollouts' dtype"
        return
    kept, dtype = {one.job.index: one for one in evidence.kept}, plan.terms.dtype
    session = executor.session(replace(plan.reference, dtype=dtype))
    targets = []
    for one in kept.values():
        stored = dict(zip(one.positions.tolist(), one.stored.tolist(), strict=True))
        tokens, best = one.exact.output_ids, one.exact.logprobs.ids[:, : one.job.request.num_logprobs]
        reported = [[(token, stored[at])] if at in stored else [] for at, token in enumerate(tokens)]
        targets.append(Target(tokens, best.tolist(), reported))
    jobs = [one.job for one in kept.values()]
    for done, (job, trace) in enumerate(session.score(jobs, targets, None, perturbed=dtype == "float32")):
        executor.progress.show("Measuring the rounding noise", done, len(jobs))
        if not trace.views:
            raise EngineError(
                f"Transformers in {dtype} broke on {job.name}: {trace.failure or trace.refusal}"
            )
        kept[job.index] = replace(kept[job.index], noisy=trace)
    evidence.sample, evidence.worst = (
        [kept[one.job.index] for one in some] for some in (evidence.sample, evidence.worst)
    )
    evidence.unmeasured = f"Transformers in {dtype} gave no noise that could be used"
