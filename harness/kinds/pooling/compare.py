"""The `model` stage for pooling models: how far apart two outputs are, and how far they may be."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from harness.compare.noise import Limit, own_noise, run_mean
from harness.compare.values import Errors
from harness.core.evidence import Evidence, Observation
from harness.core.request import Request
from harness.core.result import Allowance, Finding, Remark
from harness.core.trace import Trace

LEAST_PROBABILITY = 1e-30
LEAST_NOISE = 2.0**-23
"""The outputs themselves are float32 numbers."""
FLOAT32_FACTORS = (10, 20, 30)
"""Times the noise: for a run's mean, for one case's mean, and for one row against the noisiest row."""
VECTOR_FACTORS = (1.5, 3, 10)
SCORE_FACTORS = (1.5, 8, 10)
SCATTER = {True: 1.0, False: 6.0}
"""In 16 bits, the run's factor grows by this over the root of the number of cases. A vector's error is an
average over its many numbers, and a score's is one draw."""
DEFAULTS = {"float32": 1e-4, "float16": 0.005, "bfloat16": 0.04, "quantised": 0.15}
"""The mean error allowed where no noise can be measured. Scores get `SCORE_SCALE` times as much."""
SCORE_SCALE = 4
WIDEST_ALLOWANCE = 0.25
RESPONSE = 1e-3
"""Different inputs must move the output by at least this, and by twice the allowance."""


def is_vector(request: Request) -> bool:
    return request.pooling.task.endswith("embed")


def compared_form(request: Request, values: np.ndarray) -> np.ndarray:
    """Probabilities crowd towards 0 and 1, where they would hide a fault, so their logs are compared."""
    values = values.astype(np.float64)
    return np.log(np.maximum(values, LEAST_PROBABILITY)) if request.pooling.probabilities else values


def row_errors(request: Request, reference: np.ndarray, candidate: np.ndarray) -> Errors:
    """For vectors, the distance over the reference's length. For scores, the largest difference."""
    count = len(reference)
    if reference.shape != candidate.shape:
        return Errors(*np.tile([[math.inf], [math.inf], [0], [0], [math.nan]], max(1, count)))
    with np.errstate(invalid="ignore", divide="ignore"):
        ours, theirs = compared_form(request, reference), compared_form(request, candidate)
        gaps = np.abs(ours - theirs)
        if is_vector(request):
            errors = np.linalg.norm(gaps, axis=1) / np.maximum(np.linalg.norm(ours, axis=1), 1e-30)
        else:
            errors = gaps.max(axis=1)
    errors[~(np.isfinite(reference) & np.isfinite(candidate)).all(axis=1)] = math.inf
    same_best = np.argmax(reference, axis=1) == np.argmax(candidate, axis=1)
    return Errors(errors, errors, np.argmax(gaps, axis=1), same_best, np.full(count, math.nan))


def cosines(reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    ours, theirs = reference.astype(np.float64), candidate.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        return (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)


def pooled_allowance(evidence: Evidence, errors: Mapping[int, Errors]) -> Allowance:
    terms, noise = evidence.terms, evidence.noise
    if (given := terms.tolerance) is not None:
        return Allowance(given, given, "tolerance", f"--tolerance {given:g}, for every output")
    if noise is None or not noise.cases or not math.isfinite(noise.worst):
        kind = "quantised" if terms.quantised else terms.noisy_dtype
        why = f"Transformers in {kind} gave no noise that could be used" if noise else evidence.unmeasured
        mean = DEFAULTS[kind] * (1 if _has_only_vectors(evidence) else SCORE_SCALE)
        return Allowance(mean, 10 * mean, "default", f"the default for {kind}, since {why}")
    scale = math.sqrt(2) if terms.reference_dtype == terms.dtype != "float32" else 1.0
    level, (factor, _, worst_factor) = scale * max(noise.mean, LEAST_NOISE), _factors(evidence)
    if noise.dtype != "float32":
        # A long case has most of the rows, so a run may have in effect fewer cases than it seems to.
        shares = np.array([case.positions * case.mean for case in noise.cases.values()]) + LEAST_NOISE
        factor += SCATTER[_has_only_vectors(evidence)] * float(np.linalg.norm(shares) / shares.sum())
    reason = f"measured: {noise.dtype} rounding moves the reference's outputs by {noise.mean:.2g} on average"
    worst = worst_factor * scale * max(noise.worst, LEAST_NOISE)
    return Allowance(factor * level, worst, "measured", reason, level)


def pooled_limits(evidence: Evidence, errors: Mapping[int, Errors], allowance: Allowance) -> dict[int, Limit]:
    """A case differs by its own noise, or by the run's allowance if the run as a whole is over that."""
    if allowance.noise is None:
        return dict.fromkeys(errors, Limit(allowance.mean, allowance.worst))
    own, factor = own_noise(evidence), _factors(evidence)[1]
    most = allowance.mean if run_mean(evidence, errors) > allowance.mean else math.inf
    levels = {index: max(allowance.noise, own[index].mean if index in own else 0.0) for index in errors}
    return {index: Limit(min(most, factor * level), allowance.worst) for index, level in levels.items()}


def _has_only_vectors(evidence: Evidence) -> bool:
    return all(is_vector(job.request) for job in evidence.jobs)


def _factors(evidence: Evidence) -> tuple[float, float, float]:
    if evidence.noise and evidence.noise.dtype == "float32":
        return FLOAT32_FACTORS
    return VECTOR_FACTORS if _has_only_vectors(evidence) else SCORE_FACTORS


def pooled_finding(
    request: Request, reference: np.ndarray, candidate: np.ndarray, errors: Errors, limit: Limit
) -> Finding | None:
    """Describes the case's worst row, if the case is over its limit."""
    if errors.worst <= limit.worst and errors.mean <= limit.mean:
        return None
    allowed = limit.worst if errors.worst > limit.worst and len(errors) > 1 else limit.mean
    finding = Finding("model", size=errors.worst, allowance=allowed)
    if reference.shape != candidate.shape:
        shapes = {"reference": [reference.shape], "candidate": [candidate.shape]}
        return replace(finding, code="pooled_shape", facts=shapes)
    row = int(np.argmax(errors.worsts))
    ours, theirs = reference[row], candidate[row]
    finding.position = row if request.pooling.task.startswith("token") else None
    finding.facts = {"place": finding.position}
    if broken := [
        side for side, v in (("reference", ours), ("candidate", theirs)) if not np.isfinite(v).all()
    ]:
        finding.code, finding.facts["sides"] = "pooled_not_finite", broken
    elif is_vector(request):
        cosine = float(cosines(ours[None], theirs[None])[0])
        lengths = {"reference": float(np.linalg.norm(ours)), "candidate": float(np.linalg.norm(theirs))}
        finding.code, finding.facts = "vector", {**finding.facts, **lengths, "cosine": cosine}
        if math.sqrt(max(0.0, 2 - 2 * cosine)) <= min(allowed, 0.1 * errors.worst):
            finding.remarks.append(Remark("only_length"))
    else:
        label = int(errors.worst_tokens[row])
        values = {"reference": float(ours[label]), "candidate": float(theirs[label]), "label": label}
        finding.code, finding.facts = "score" if len(ours) == 1 else "label_score", finding.facts | values
    return finding


def too_noisy(evidence: Evidence, _: object, allowance: Allowance | None) -> Remark | None:
    widest = WIDEST_ALLOWANCE * (1 if _has_only_vectors(evidence) else SCORE_SCALE)
    if allowance and allowance.source == "measured" and allowance.mean > widest:
        return Remark("pooled_too_noisy", {"noise": allowance.noise, "dtype": evidence.terms.noisy_dtype})
    return None


def ignores_input(
    evidence: Evidence, measured: Sequence[Observation], allowance: Allowance | None
) -> Remark | None:
    """A model that gives every input the same output would agree with any engine that does so too."""
    if not measured:
        return Remark("no_cases")
    traces = [(seen.job.request, seen.pair.reference) for seen in measured]
    if evidence.media_probe:
        traces += [(measured[0].job.request, trace) for trace in evidence.media_probe]
    elif len({(request.prompt, request.pooling.document) for request, _ in traces}) < 2:
        # A recording showed it when it was made.
        return Remark("input_not_probed") if evidence.terms.probes_media else None
    is_measured = allowance is not None and allowance.source != "tolerance"
    return unresponsive(traces, 2 * allowance.mean if allowance and is_measured else 0.0)


def unresponsive(traces: Sequence[tuple[Request, Trace]], least: float = 0.0) -> Remark | None:
    """Each output is set against the first that was asked for in the same way."""
    firsts: dict[object, np.ndarray] = {}
    response = 0.0
    for request, trace in traces:
        if trace.pooled is not None:
            values = trace.pooled.values.mean(axis=0, keepdims=True)
            form = request.pooling.given("task", "use_activation", "dimensions").items()
            first = firsts.setdefault((*form, values.shape), values)
            response = max(response, row_errors(request, first, values).worst)
    needed = max(RESPONSE, least)
    return None if response > needed else Remark("ignores_input", {"response": response, "needed": needed})
