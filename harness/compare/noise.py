"""From the rounding noise that a model shows to the error that it is allowed. See docs/verdict.md."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from harness.compare.values import Errors
from harness.core.evidence import Evidence, Noise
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

DEFAULTS = {"float16": (0.02, 0.3), "bfloat16": (0.12, 2.0), "quantised": (0.3, 4.0)}
"""The mean and the worst error allowed where no noise can be measured."""


def choose_allowance(evidence: Evidence, errors: Mapping[int, Errors]) -> Allowance:
    """`errors` are the run's own, by case index."""
    terms, noise = evidence.terms, evidence.noise
    if (given := terms.tolerance) is not None:
        return Allowance(given, given, "tolerance", f"--tolerance {given:g}, for every logprob")
    if terms.quantised:
        return default_allowance("quantised", terms.layers, "quantisation is meant to change the values")
    if noise is None:
        return default_allowance(terms.noisy_dtype, terms.layers, evidence.unmeasured)
    if not noise.usable:
        why = f"Transformers in {terms.noisy_dtype} gave no noise that could be used"
        return default_allowance(terms.noisy_dtype, terms.layers, why)
    return measured_allowance(noise, errors, both_noisy=terms.reference_dtype == terms.dtype)


def default_allowance(kind: str, layers: int, why: str) -> Allowance:
    """`kind` is a dtype or `quantised`. Rounding errors add up over layers as a random walk does."""
    mean, worst = DEFAULTS.get(kind) or (4e-5 * math.sqrt(layers), 6e-4 * math.sqrt(layers))
    return Allowance(mean, worst, "default", f"the default for {kind}, since {why}")


def measured_allowance(noise: Noise, errors: Mapping[int, Errors], both_noisy: bool) -> Allowance:
    """`both_noisy` says that the reference rounds as coarsely as the candidate, and is not in float32."""
    if noise.dtype == "float32":
        reason = f"measured: float32 rounding moves Transformers' logprobs by {noise.mean:.2g} on average"
        mean, worst = FLOAT32_MEAN_FACTOR * noise.mean, FLOAT32_WORST_FACTOR * noise.worst
        return Allowance(mean, worst, "measured", reason, noise.mean)
    scale = math.sqrt(2) if both_noisy else 1.0
    factor = MEAN_FACTOR + STANDARD_ERRORS * _standard_error(noise, errors, scale)
    reason = (
        f"measured: Transformers in {noise.dtype} is {noise.mean:.2g} from itself in float32, on the same "
        f"tokens of {len(noise.cases)} distinct "
        f"cases{', and both sides have such noise' if both_noisy else ''}"
    )
    level = scale * noise.mean
    return Allowance(factor * level, WORST_FACTOR * scale * noise.worst, "measured", reason, level)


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
