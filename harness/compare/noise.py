"""From the rounding noise that a model shows to the error that it is allowed. See docs/verdict.md."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from harness.compare.values import Errors
from harness.result import Allowance

FLOAT32_MEAN_FACTOR = 10
FLOAT32_WORST_FACTOR = 30
MEAN_FACTOR = 1.15
WORST_FACTOR = 4
STANDARD_ERRORS = 3.0

DEFAULTS = {"float16": (0.02, 0.3), "bfloat16": (0.12, 2.0), "quantised": (0.3, 4.0)}
"""The mean and the worst error allowed where no noise can be measured."""


@dataclass(frozen=True)
class CaseNoise:
    mean: float
    worst: float
    positions: int

    @classmethod
    def of(cls, errors: Errors) -> CaseNoise:
        return cls(errors.mean, errors.worst, len(errors))


@dataclass(frozen=True)
class Noise:
    """The error of Transformers in `dtype` against itself in float32, on the tokens that are compared."""

    dtype: str
    cases: dict[int, CaseNoise]
    """By case index. Of cases that are repeats, one stands for all."""

    @property
    def usable(self) -> bool:
        return bool(self.cases) and all(math.isfinite(c.worst) for c in self.cases.values()) and self.mean > 0

    @property
    def mean(self) -> float:
        cases = self.cases.values()
        return sum(case.mean * case.positions for case in cases) / max(
            1, sum(case.positions for case in cases)
        )

    @property
    def worst(self) -> float:
        return max(case.worst for case in self.cases.values())


def given_allowance(tolerance: float) -> Allowance:
    return Allowance(tolerance, tolerance, "tolerance", f"--tolerance {tolerance:g}, for every logprob")


def default_allowance(kind: str, layers: int, why: str) -> Allowance:
    """`kind` is a dtype or `quantised`. Rounding errors add up over layers as a random walk does."""
    mean, worst = DEFAULTS.get(kind) or (4e-5 * math.sqrt(layers), 6e-4 * math.sqrt(layers))
    return Allowance(mean, worst, "default", f"the default for {kind}, since {why}")


def measured_allowance(noise: Noise, errors: Mapping[int, Errors], both_noisy: bool) -> Allowance:
    """`both_noisy` says that the reference rounds as coarsely as the candidate, and is not the truth."""
    if noise.dtype == "float32":
        reason = f"measured: rounding Transformers' float32 otherwise moves it by {noise.mean:.2g} on average"
        mean, worst = FLOAT32_MEAN_FACTOR * noise.mean, FLOAT32_WORST_FACTOR * noise.worst
        return Allowance(mean, worst, "measured", reason, noise.mean)
    scale = math.sqrt(2) if both_noisy else 1.0
    factor = MEAN_FACTOR + STANDARD_ERRORS * _standard_error(noise, errors, scale)
    reason = (
        f"measured: Transformers in {noise.dtype} is {noise.mean:.2g} from itself in float32, on the same "
        f"tokens of {len(noise.cases)} distinct cases{', and both sides have such noise' if both_noisy else ''}"
    )
    level = scale * noise.mean
    return Allowance(factor * level, WORST_FACTOR * scale * noise.worst, "measured", reason, level)


def _standard_error(noise: Noise, errors: Mapping[int, Errors], scale: float) -> float:
    return 0.1
