"""Reasons why agreement would prove nothing. Each one turns a pass into an error."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from harness.compare.noise import is_suspect
from harness.core.evidence import Evidence, Observation
from harness.core.result import IN_PROMPT, Allowance, Remark, Result
from harness.core.rope import drift_left_out
from harness.core.trace import Trace

Guard = Callable[[Evidence, Sequence[Observation], Allowance | None], Remark | None]
"""It is given the evidence, the distinct cases whose values were compared, and the allowance."""

FEWEST_POSITIONS = {"float32": 4, "float16": 32, "bfloat16": 32}
FLAT = 1.5
"""Logits are flat if, on average, the best token is within this many nats of a uniform guess."""
WIDEST_ALLOWANCE = 1.0
"""A mean error, in nats. A run that could not see this much proves nothing."""
WIDEST_WITH_EXPERTS = 2.0
"""A worst error, in nats. Only a changed route in the noise's own run widens it further."""
BEYOND_ROUTING = 4
"""A changed route moves some positions. It does not put most of them at this many times the noise."""
ROUTED_CODES = ("logprobs", IN_PROMPT, "not_others_best", "vector", "score", "label_score", "rollouts_mean")
RESPONSE = 1e-3
"""Another image must move some logprob by this many nats."""


def mostly_refused(evidence: Evidence, *_: object) -> Remark | None:
    everything = evidence.observations
    with_media = [seen for seen in everything if seen.job.request.files]
    if not everything:
        return Remark("no_cases")
    for code, cases in (("all_refused", everything), ("all_media_refused", with_media)):
        if cases and not any(seen.pair.ran for seen in cases):
            return Remark(code, {"words": cases[0].pair.candidate.why})
    for cases in (everything, with_media):
        if len(refused := [seen for seen in cases if seen.pair.refused]) > len(cases) / 2:
            facts = {"count": len(refused), "total": len(cases), "words": refused[0].pair.candidate.why}
            return Remark("mostly_refused", facts)
    return None


def too_few_positions(evidence: Evidence, measured: Sequence[Observation], *_: object) -> Remark | None:
    # Where only one token is allowed, its logprob is 0 whatever the model computed.
    rows = ((row, seen.job.request) for seen in measured for row in seen.pair.candidate_rows.rows())
    positions = sum(len(row) > 1 or not request.reports_masked for row, request in rows)
    dtype = evidence.terms.noisy_dtype
    if positions and dtype == "float32" and evidence.prompts:
        # A stop string ends an output early on purpose, so such a case's prompt may make up the number.
        stopped = {seen.job.index for seen in measured if seen.pair.candidate.stop == "stop string"}
        prompts = [seen.pair for seen in evidence.prompts.observations if seen.job.index in stopped]
        positions += sum(len(pair.tokens) for pair in prompts)
    return too_few(positions, evidence, "too_few_positions")


def too_few(count: int, evidence: Evidence, code: str) -> Remark | None:
    least = FEWEST_POSITIONS[dtype := evidence.terms.noisy_dtype]
    return None if count >= least else Remark(code, {"count": count, "dtype": dtype, "least": least})


def too_noisy(evidence: Evidence, _: object, allowance: Allowance | None) -> Remark | None:
    if allowance and allowance.source == "measured" and allowance.mean > WIDEST_ALLOWANCE:
        return Remark("too_noisy", {"noise": allowance.noise, "dtype": evidence.terms.noisy_dtype})
    return None


def unexplained_noise(evidence: Evidence, is_pass: bool) -> Remark | None:
    """Noise that was refuted leaves no verdict. Noise that is only suspect still allows a difference."""
    for part in filter(None, (evidence, evidence.prompts)):
        if not part.noise or not (is_pass or part.noise.repeats is False):
            continue
        room = {seen.job.index: drift_left_out(seen.length) for seen in part.observations}
        room |= {index: case.drift for index, case in part.noise.cases.items() if case.drift > 1}
        if is_suspect(part.noise, part.terms, room if part.noise.dtype == "float32" else None):
            facts = {"noise": max(c.mean for c in part.noise.cases.values()), "dtype": part.noise.dtype}
            return Remark("noise_unconfirmed" if part.noise.repeats is None else "noise_refuted", facts)
    return None


def routed_noise(evidence: Evidence, _: object, allowance: Allowance | None) -> Remark | None:
    if _routes_coarsely(evidence) and allowance and allowance.worst > WIDEST_WITH_EXPERTS:
        return Remark("routed_noise", {"dtype": evidence.terms.noisy_dtype, "allowed": allowance.worst})
    return None


def routing_doubt(evidence: Evidence, typical: float, result: Result) -> Remark | None:
    """Unlike a guard, this takes back differences: those that a changed route could explain."""
    routed = [finding for finding in result.findings if finding.code in ROUTED_CODES]
    if not (_routes_coarsely(evidence) and routed and result.allowance):
        return None
    if any(f.stage in ("prompt", "pixels") or not math.isfinite(f.size or 0) for f in result.findings):
        return None
    if typical > BEYOND_ROUTING * (result.allowance.noise or result.allowance.mean):
        return None
    worst = max(finding.size or 0 for finding in routed)
    return Remark("routing", {"dtype": evidence.terms.noisy_dtype, "worst": worst})


def _routes_coarsely(evidence: Evidence) -> bool:
    terms = evidence.terms
    return (
        terms.has_experts and terms.noisy_dtype != "float32" and terms.tolerance is None and not terms.gates
    )


def flat_logits(evidence: Evidence, measured: Sequence[Observation], *_: object) -> Remark | None:
    sizes = [setup.facts.vocabulary for setup in (evidence.reference, evidence.candidate) if setup]
    vocabulary = next(filter(None, sizes), evidence.terms.vocabulary)
    if not vocabulary or not measured:
        return None
    best = float(np.concatenate([seen.pair.reference_rows.values[:, 0] for seen in measured]).mean())
    uniform = -math.log(vocabulary)
    return Remark("flat", {"best": best, "uniform": uniform}) if best - uniform < FLAT else None


def blind_to_media(evidence: Evidence, *_: object) -> Remark | None:
    ran = [seen.job.request for seen in evidence.observations if seen.pair.ran and seen.job.request.files]
    if not evidence.terms.probes_media:
        return None
    if any(request.videos for request in ran):
        probe = evidence.video_probe
        if blind := video_blindness(probe) if probe else Remark("not_probed"):
            return blind
    if not any(request.images or request.audio for request in ran):
        return None
    if evidence.media_probe is None:
        return Remark("not_probed")
    return blindness(*evidence.media_probe, has_images=any(request.images for request in ran))


def blindness(one: Trace, other: Trace, has_images: bool) -> Remark | None:
    """For two traces of one prompt with different images or clips."""
    facts = {"medium": "image" if has_images else "audio", "response": RESPONSE}
    return None if responds(one, other) else Remark("blind", facts)


def video_blindness(probe: Sequence[Trace]) -> Remark | None:
    """For a trace of a video, and then one for each part of it that was changed."""
    if stopped := next((trace for trace in probe if not trace.ran), None):
        return Remark("video_not_probed", {"words": stopped.why})
    moved = [responds(probe[0], other) for other in probe[1:]]
    if all(moved):
        return None
    if not any(moved):
        return Remark("blind", {"medium": "video", "response": RESPONSE})
    return Remark("half_blind", {"half": "later" if moved[0] else "earlier", "response": RESPONSE})


def responds(one: Trace, other: Trace) -> bool:
    """Whether the logprobs of the first output token differ."""
    if not (one.logprobs and other.logprobs):
        return False
    ours, theirs = one.logprobs.rows()[0], other.logprobs.rows()[0]
    moved = any(abs(ours[token] - theirs[token]) > RESPONSE for token in ours.keys() & theirs.keys())
    return moved or next(iter(ours)) not in theirs
