"""Whether rounding explains the errors of rollouts, and if not, what does. See docs/rollouts.md."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from harness.compare import noise
from harness.compare.noise import Limit
from harness.compare.values import measure
from harness.core.job import Job
from harness.core.result import Allowance, Remark
from harness.core.trace import Trace

RESOLUTION = 1e-6
"""A logprob is a difference of float32 logits, so no noise is taken as less."""
LEAST_STANDARD_ERROR = 0.1
TOKEN_SCATTER = 1.5
"""The standard deviation of one token's rounding error, over its mean."""
MOVED_CUT = math.log(2)
"""The most that a logprob changes when rounding moves a cut, such as top-p, past one token."""
FEWEST_FOR_A_CAUSE = 12


@dataclass(frozen=True, eq=False)
class Scored:
    """One rollout with the reference's logprobs."""

    job: Job
    mode: str | None
    """The logprobs_mode that the user stated."""
    positions: np.ndarray
    """Of the tokens that the model wrote."""
    stored: np.ndarray
    exact: Trace
    noisy: Trace | None = None
    """The reference again, with the rounding of the rollouts' dtype."""

    def view(self, preferred: str) -> str:
        """The form in which the reference's logprobs are compared."""
        return {"raw_logprobs": "raw", "processed_logprobs": "processed"}.get(self.mode or "", preferred)

    def is_cut(self, preferred: str) -> bool:
        return self.view(preferred) == "processed" and bool(
            self.job.request.sampling.keys() - {"temperature"}
        )

    def values(self, view: str, trace: Trace | None = None) -> np.ndarray:
        return np.array(((trace or self.exact).views or {})[view])[self.positions]

    def log_ratios(self, preferred: str) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self.values(self.view(preferred)) - self.stored

    def errors(self, preferred: str) -> np.ndarray:
        return np.nan_to_num(np.abs(self.log_ratios(preferred)), nan=np.inf, posinf=np.inf)

    def own_noise(self, preferred: str) -> np.ndarray:
        view = self.view(preferred)
        return np.maximum(RESOLUTION, np.abs(self.values(view) - self.values(view, self.noisy)))

    def top_noise(self, preferred: str) -> Limit:
        """The mean and the worst noise over the best tokens too, which is steadier than one token's."""
        assert self.noisy is not None
        request, own = self.job.request, self.own_noise(preferred)
        errors = measure(
            self.exact.logprobs, self.noisy.logprobs, request.num_logprobs, self.exact.output_ids
        )
        heat = 1 if self.view(preferred) == "raw" else min(1, request.sampling.get("temperature", 1))
        mean, worst = errors.means[self.positions].mean() / heat, errors.worsts[self.positions].max() / heat
        return Limit(float(max(mean, own.mean())), float(max(worst, own.max())))


def measured_allowance(
    sample: Sequence[Scored], kept: Sequence[Scored], view: str, dtype: str, tokens: int
) -> Allowance:
    """The mean comes from a `sample` that was chosen blindly. `tokens` counts those of the whole file."""
    totals, lengths = np.array([(one.own_noise(view).sum(), len(one.stored)) for one in sample]).T
    level, worst = float(totals.sum() / lengths.sum()), max(one.top_noise(view).worst for one in kept)
    reason = (
        f"measured: {dtype} rounding moves Transformers' logprobs of these tokens by {level:.2g} on average"
    )
    # The more tokens there are beside those that were measured, the further the furthest strays.
    worst *= max(1.0, math.log(tokens + 1) / math.log(sum(len(one.stored) for one in kept) + 1))
    if dtype == "float32":
        return Allowance(
            noise.FLOAT32_MEAN_FACTOR * level, noise.FLOAT32_WORST_FACTOR * worst, "measured", reason, level
        )
    between = math.sqrt(np.square(totals - level * lengths).sum()) / totals.sum()
    error = max(LEAST_STANDARD_ERROR, math.sqrt(2) * max(between, TOKEN_SCATTER / math.sqrt(lengths.sum())))
    factor = noise.MEAN_FACTOR + noise.STANDARD_ERRORS * error
    # A moved cut is rare and large, so the sample may hold none.
    jump = MOVED_CUT * any(one.is_cut(view) for one in kept)
    mean = factor * level + jump / float(lengths.sum())
    return Allowance(mean, noise.WORST_FACTOR * worst + jump, "measured", reason, level)


def own_limit(one: Scored, view: str, allowance: Allowance, dtype: str, count: int) -> Limit:
    """As for any case, so that many healthy rollouts cannot hide one that is not."""
    widening = math.sqrt(max(1.0, noise.CASE_POSITIONS / len(one.stored)))
    if one.noisy is None or allowance.source != "measured":
        return Limit(noise.case_factor(count) * widening * allowance.mean, allowance.worst)
    level = max(one.top_noise(view).mean, allowance.noise or 0.0)
    factor = noise.FLOAT32_CASE_FACTOR if dtype == "float32" else noise.case_factor(count)
    jumps = 2 * MOVED_CUT * (dtype != "float32" and one.is_cut(view))
    return Limit(factor * widening * level + jumps / len(one.stored), allowance.worst)


def causes(differing: Sequence[Scored], view: str, allowance: Allowance) -> Iterator[Remark]:
    """Each is tried on the rollouts that differ, and named only if it takes most of their excess away."""
    usable = [one for one in differing if np.isfinite(one.errors(view)).all()]
    if sum(len(one.stored) for one in usable) < FEWEST_FOR_A_CAUSE:
        return
    ratios = np.concatenate([one.log_ratios(view) for one in usable])
    # No cause can take the rounding away, and in 16 bits that may be half of the error.
    error, rounding = float(np.abs(ratios).mean()), allowance.noise or 0.0

    def explains(gaps: Sequence[np.ndarray]) -> dict[str, float] | None:
        pooled = np.abs(np.concatenate([[], *gaps]))
        left = float(pooled.mean()) if len(pooled) >= FEWEST_FOR_A_CAUSE else math.inf
        is_gone = left < min(error, (error + rounding) / 2) and left <= max(2 * allowance.mean, error / 5)
        return {"error": error, "left": left} if is_gone else None

    head, tail = slice(None, -1), slice(1, None)
    for code, ours, theirs in (("late", head, tail), ("early", tail, head)):
        for form in (None, "raw"):
            if facts := explains(
                [one.values(form or one.view(view))[ours] - one.stored[theirs] for one in usable]
            ):
                yield from (Remark(f"stored_{code}"), Remark("error_left", facts))
                return
    fits = {
        form: facts
        for form in ("raw", "tempered", "processed")
        if (facts := explains([one.values(form) - one.stored for one in usable]))
    }
    if fits:
        form = min(fits, key=lambda form: fits[form]["left"])
        yield from (Remark(f"stored_{form}"), Remark("error_left", fits[form]))
        return
    long = [one for one in usable if len(one.stored) >= 8]
    heats = np.array([one.exact.fitted_temperature or 1.0 for one in long])
    if (facts := explains([one.values("fitted") - one.stored for one in long])) and (
        np.mean(np.abs(heats / np.median(heats) - 1) < 0.1) >= 0.7
    ):
        yield Remark("stored_temperature", {"temperature": float(np.median(heats))})
        yield Remark("error_left", facts)
    elif (
        ratios.max() <= allowance.worst and np.clip(ratios, 0, None).mean() < error / 10 and ratios.min() > -1
    ):
        yield Remark("stored_renormalised")
    elif _is_spread(usable, view, allowance):
        yield Remark("stale_weights")


def _is_spread(rollouts: Sequence[Scored], view: str, allowance: Allowance) -> bool:
    """Whether they follow the reference, and stray from it both ways, early as well as late."""
    stored = np.concatenate([one.stored for one in rollouts])
    ratios = np.concatenate([one.log_ratios(view) for one in rollouts])
    quarters = zip(
        *(np.array_split(one.errors(view), 4) for one in rollouts if len(one.stored) >= 4), strict=True
    )
    means = [np.concatenate(quarter).mean() for quarter in quarters]
    is_everywhere = bool(means) and min(means) > max(allowance.noise or 0.0, max(means) / 5)
    follows = (
        stored.std() > 0 and (stored + ratios).std() > 0 and np.corrcoef(stored, stored + ratios)[0, 1] > 0.3
    )
    return bool(is_everywhere and follows and 0.1 < np.mean(ratios > 0) < 0.9)
