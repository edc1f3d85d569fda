"""Has Transformers score every rollout, and keeps whole only a sample and the worst."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from harness.core.errors import EngineError, describe_failure
from harness.core.evidence import CutShort, Evidence
from harness.core.job import BATCH_SIZE, Job
from harness.core.request import Request, Score
from harness.core.result import Setup
from harness.core.system.progress import Progress
from harness.core.system.signals import undisturbed
from harness.core.trace import Target
from harness.engines.base import Capability, Session, Side
from harness.kinds.rollouts.compare import Scored
from harness.kinds.rollouts.evidence import RolloutEvidence
from harness.kinds.rollouts.files import Rollout
from harness.kinds.rollouts.plan import RolloutPlan, rollouts_of
from harness.media.image import picture_preparer

SAMPLE = 24
FAILURES_KEPT = 20


def gather(plan: RolloutPlan, session_of: Callable[[Side], Session], progress: Progress) -> Evidence:
    """Raises CutShort on Ctrl-C."""
    candidate = Setup("rollouts", dtype=plan.terms.dtype, model=Path(plan.options.rollouts or "").name)
    evidence = RolloutEvidence(plan.terms, [], candidate=candidate, notes=list(plan.notes), count=plan.count)
    chosen = set(np.random.default_rng(0).choice(plan.count, min(SAMPLE, plan.count), replace=False).tolist())
    try:
        progress.show("Starting Transformers")
        session = session_of(plan.reference)
        evidence.reference = session.setup()
        # The plan has seen that every row fits, unless it left some out.
        fitted = plan.reference.checkpoint if plan.options.skip_bad_rows else None
        numbered = enumerate(rollout for rollout in rollouts_of(plan.options, fitted) if rollout.tokens)
        while batch := list(islice(numbered, BATCH_SIZE)):
            fresh = []
            try:
                for one in _score(plan, session, dict(batch), evidence):
                    fresh.append(one)
                    progress.show("Scoring the rollouts", evidence.scored + len(fresh), plan.count)
            finally:
                with undisturbed():
                    evidence.add(fresh, chosen)
        evidence.incidents += session.incidents
        _measure_noise(plan, session_of, progress, evidence)
    except (EngineError, OSError, MemoryError) as error:
        evidence.failure = describe_failure(error)
    except KeyboardInterrupt:
        raise CutShort(evidence) from None
    finally:
        evidence.close()
        shown = {token for one in evidence.kept for token in one.exact.output_ids}
        evidence.tokens = {token: plan.reference.checkpoint.token_text(token) for token in shown}
    return evidence


def _score(
    plan: RolloutPlan, session: Session, batch: dict[int, Rollout], evidence: RolloutEvidence
) -> Iterator[Scored]:
    prepare = picture_preparer(plan.options.raw_images, plan.folder)
    jobs, targets = [], []
    for index, rollout in batch.items():
        images = [str(prepare(picture, 1.0)[0]) for picture in rollout.images]
        request = Request(prompt_ids=rollout.prompt_ids, images=images, ask=Score(drawn_by=rollout.sampling))
        names = [picture.name for picture in rollout.images]
        jobs.append(
            Job(index, rollout.name, request, prompt=f"{len(rollout.prompt_ids)} token ids", images=names)
        )
        pairs = zip(rollout.tokens, rollout.logprobs, strict=True)
        reported = [[] if value is None else [(token, value)] for token, value in pairs]
        targets.append(Target(rollout.tokens, [[]] * len(reported), reported))
    for job, trace in session.score(jobs, targets, None):
        rollout = batch[job.index]
        if trace.views:
            positions = [at for at, value in enumerate(rollout.logprobs) if value is not None]
            stored = np.array([rollout.logprobs[at] for at in positions])
            yield Scored(job, rollout.logprobs_mode, np.array(positions), stored, trace)
        elif len(evidence.incidents) < FAILURES_KEPT:
            evidence.incidents.append(f"{job.name} was not compared: {trace.why}")


def _measure_noise(
    plan: RolloutPlan, session_of: Callable[[Side], Session], progress: Progress, evidence: RolloutEvidence
) -> None:
    if plan.terms.tolerance is not None:
        return
    if plan.reference.dtype != "float32" or not plan.reference.can(Capability.NOISE):
        evidence.unmeasured = "the reference cannot run in both float32 and the rollouts' dtype"
        return
    kept, dtype = {one.job.index: one for one in evidence.kept}, plan.terms.dtype
    session = session_of(replace(plan.reference, dtype=dtype))
    targets = []
    for one in kept.values():
        stored = dict(zip(one.positions.tolist(), one.stored.tolist(), strict=True))
        tokens, best = one.exact.output_ids, one.exact.logprobs.ids[:, : one.job.request.num_logprobs]
        reported = [[(token, stored[at])] if at in stored else [] for at, token in enumerate(tokens)]
        targets.append(Target(tokens, best.tolist(), reported))
    jobs = [one.job for one in kept.values()]
    for done, (job, trace) in enumerate(session.score(jobs, targets, None, perturbed=dtype == "float32")):
        progress.show("Measuring the rounding noise", done, len(jobs))
        if not trace.views:
            raise EngineError(f"Transformers in {dtype} broke on {job.name}: {trace.why}")
        kept[job.index] = replace(kept[job.index], noisy=trace)
    evidence.sample, evidence.worst[evidence.view] = (
        [kept[one.job.index] for one in some] for some in (evidence.sample, evidence.worst[evidence.view])
    )
    evidence.unmeasured = f"Transformers in {dtype} gave no noise that could be used"
