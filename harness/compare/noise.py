"""From the rounding noise that a model shows to the error that it is allowed. See docs/verdict.md."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from harness.compare.values import Errors
from harness.core.evidence import CaseNoise, Evidence, Noise, Terms
from harness.core.result import Allowance

FLOAT32_MEAN_FACTOR = 10
FLOAT32_WORST_FACTOR = 30
MEAN_FACTOR = 1.15
WORST_FACTOR = 4
STANDARD_ERRORS = 3.0
CASE_SPREAD = (0.1, 0.25)
"""The least and the most that healthy cases of `CASE_POSITIONS` tokens are taken to scatter around the
noise. Without the upper bound, a fault in a few cases would widen its own allowance."""
CASE_POSITIONS = 32
CASES_TO_ESTIMATE = 5

CASE_SCATTER = 0.2
"""The standard deviation that is assumed for the log of a healthy case's error over its own noise."""
CHANCE = 1e-4
"""That any healthy case of a run passes its limit, at that scatter."""
FLOAT32_CASE_FACTOR = 20
CASE_WORST_FACTOR = 10

DEFAULTS = {"float16": (0.02, 0.3), "bfloat16": (0.12, 2.0), "quantised": (0.3, 4.0)}
"""The mean and the worst error allowed where no noise can be measured."""


@dataclass(frozen=True)
class Limit:
    """The errors beyond which one case differs."""

    mean: float
    worst: float


def case_limits(evidence: Evidence, errors: Mapping[int, Errors], allowance: Allowance) -> dict[int, Limit]:
    """A case differs by the run's allowance, or by its own noise, which no other case can widen."""
    is_over = run_mean(evidence, errors) > allowance.mean
    noise, limits = own_noise(evidence) if allowance.source == "measured" else {}, {}
    factor = case_factor(len({seen.job.request.key() for seen in evidence.observations}))
    for index, found in errors.items():
        widening = math.sqrt(max(1.0, CASE_POSITIONS / len(found)))
        mean, worst = factor * widening * allowance.mean, allowance.worst
        if evidence.noise and (own := noise.get(index)):
            # A short case says little of its own noise, so the run's stands in for the missing positions.
            weight = 1 / widening**2
            level = max(own.mean, weight * own.mean + (1 - weight) * (allowance.noise or 0.0))
            if evidence.noise.dtype == "float32":
                mean = FLOAT32_CASE_FACTOR * widening * level
            else:
                mean = (1 + (factor - 1) * widening) * level
                worst = min(worst, CASE_WORST_FACTOR * widening * max(own.worst, level))
        limits[index] = Limit(min(mean, allowance.mean) if is_over else mean, worst)
    return limits


def case_factor(count: int) -> float:
    """The more cases, the further the furthest strays by chance."""
    return math.exp(CASE_SCATTER * NormalDist().inv_cdf(1 - CHANCE / max(1, count)))


def own_noise(evidence: Evidence) -> dict[int, CaseNoise]:
    """By case index, for both sides together. Repeats of a case share what was measured for one."""
    if evidence.noise is None:
        return {}
    scale, measured = _scale(evidence), evidence.noise.cases
    keys = {seen.job.index: seen.job.request.key() for seen in evidence.observations}
    by_key = {keys[index]: case for index, case in measured.items() if index in keys and case.mean > 0}
    found = {index: by_key[key] for index, key in keys.items() if key in by_key}
    return {index: replace(c, mean=scale * c.mean, worst=scale * c.worst) for index, c in found.items()}


def is_suspect(noise: Noise, terms: Terms, room: Mapping[int, float] | None = None) -> bool:
    """Whether a case has more noise than its dtype gives most models, and that has not been confirmed.

    `room` has, by case index, how many times more a case's length explains.
    """
    if not noise.usable or noise.repeats is not None:
        return noise.repeats is False
    usual = default_allowance(noise.dtype, terms.layers, "").mean
    return any(case.mean > usual * (room or {}).get(index, 1.0) for index, case in noise.cases.items())


def run_mean(evidence: Evidence, errors: Mapping[int, Errors]) -> float:
    """A case that is repeated counts once, as it does in the noise."""
    by_request: dict[str, list[np.ndarray]] = {}
    for seen in evidence.observations:
        if seen.job.index in errors:
            by_request.setdefault(seen.job.request.key(), []).append(errors[seen.job.index].means)
    total = sum(np.mean([means.sum() for means in repeats]) for repeats in by_request.values())
    positions = sum(np.mean([len(means) for means in repeats]) for repeats in by_request.values())
    return float(total / positions) if positions else 0.0


def choose_allowance(evidence: Evidence, errors: Mapping[int, Errors]) -> Allowance:
    """`errors` are the run's own, by case index."""
    terms, noise = evidence.terms, evidence.noise
    if terms.gates:
        return Allowance(math.inf, math.inf, "gate", "a gate decides, so a logprob need only be a number")
    if (given := terms.tolerance) is not None:
        return Allowance(given, given, "tolerance", f"--tolerance {given:g}, for every logprob")
    kind = "quantised" if terms.quantised else terms.noisy_dtype
    if noise is None:
        return default_allowance(kind, terms.layers, evidence.unmeasured)
    if not noise.usable:
        why = f"Transformers in {terms.noisy_dtype} gave no noise that could be used"
        return default_allowance(kind, terms.layers, why)
    in_prompts = any(job.request.scoring.prompt_positions for job in evidence.jobs)
    return measured_allowance(noise, errors, _scale(evidence) > 1, in_prompts)


def _scale(evidence: Evidence) -> float:
    terms = evidence.terms
    return math.sqrt(2) if terms.reference_dtype == terms.dtype != "float32" else 1.0


def default_allowance(kind: str, layers: int, why: str) -> Allowance:
    """`kind` is a dtype or `quantised`. Rounding errors add up over layers as a random walk does."""
    mean, worst = DEFAULTS.get(kind) or (4e-5 * math.sqrt(layers), 6e-4 * math.sqrt(layers))
    return Allowance(mean, worst, "default", f"the default for {kind}, since {why}")


def measured_allowance(
    noise: Noise, errors: Mapping[int, Errors], both_noisy: bool, in_prompts: bool = False
) -> Allowance:
    """`both_noisy` says that the reference rounds as coarsely as the candidate, and is not in float32."""
    if noise.dtype == "float32":
        reason = f"measured: float32 rounding moves Transformers' logprobs by {noise.mean:.2g} on average"
        mean, worst = FLOAT32_MEAN_FACTOR * noise.mean, FLOAT32_WORST_FACTOR * noise.worst
        return Allowance(mean, worst, "measured", reason, noise.mean)
    scale = math.sqrt(2) if both_noisy else 1.0
    error, worst_factor = _standard_error(noise, errors, scale), WORST_FACTOR
    if in_prompts:
        # Prompts share their template's tokens, so together they may say no more than one case does.
        error, worst_factor = max(error, CASE_SPREAD[1]), CASE_WORST_FACTOR
    factor = MEAN_FACTOR + STANDARD_ERRORS * error
    reason = (
        f"measured: Transformers in {noise.dtype} is {noise.mean:.2g} from itself in float32, on the same "
        f"tokens of {len(noise.cases)} distinct cases{', and both sides have such noise' * both_noisy}"
    )
    level = scale * noise.mean
    return Allowance(factor * level, worst_factor * scale * noise.worst, "measured", reason, level)


def _standard_error(noise: Noise, errors: Mapping[int, Errors], scale: float) -> float:
    """Of the ratio of the candidate's error to the noise. Cases are independent, and positions are not."""
    shared = [index for index in noise.cases if index in errors]
    positions = np.array([noise.cases[index].positions for index in shared])
    levels = scale * positions * [noise.cases[index].mean for index in shared]
    if not levels.sum():
        return CASE_SPREAD[1]
    # Short cases scatter more, and a run in which one case carries most of the noise has in effect fewer.
    unit = math.sqrt(max(1.0, CASE_POSITIONS / positions.mean()) * np.square(levels).sum()) / levels.sum()
    least, most = (spread * unit for spread in CASE_SPREAD)
    totals = positions * [errors[index].mean for index in shared]
    if len(shared) < CASES_TO_ESTIMATE or not np.isfinite(totals).all():
        return float(most)
    residuals = totals - totals.sum() / levels.sum() * levels
    observed = math.sqrt(np.square(residuals).sum() * len(shared) / (len(shared) - 1)) / levels.sum()
    return float(np.clip(observed, least, most))
