"""The `sampling` stage for outputs that were not plainly greedy. See docs/verdict.md."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from harness.compare.noise import Limit
from harness.core.evidence import Observation, Pair
from harness.core.result import Allowance, Finding, Remark

DECISIVE = math.log(2e5)
"""Log odds. By Ville's inequality a right sampler gives one rival these once in 200,000 runs, however long.
There are under 20 rivals."""
FEWEST_FOR_A_MEDIAN = 8
DOUBT = 0.1
"""Each of two rules is mixed with this share of the other, so that one draw's odds are at most 9."""
SETTINGS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
)
"""The rivals that leave out the setting of their name."""


def stray_finding(pair: Pair, allowance: Allowance) -> Finding | None:
    """A token that the settings rule out, by more than rounding explains."""
    margins = np.nan_to_num(pair.reference.margins or [0.0], posinf=np.inf)
    at, allowed = int(margins.argmax()), 2 * allowance.worst
    if margins[at] <= allowed:
        return None
    code = "stray" if math.isfinite(margins[at]) else "forbidden"
    return Finding(
        "sampling", "", None, at, float(margins[at]), allowed, code=code, facts={"token": pair.tokens[at]}
    )


def independent_draws(observations: Sequence[Observation]) -> tuple[int, dict[str, list[float]]]:
    """How many there were, and for each rival the log ratios of those that it applies to.

    Requests with one seed use the same random numbers at each position, so one of them counts there.
    """
    counted: dict[object, int] = {}
    pooled: dict[str, list[float]] = {}
    for seen in observations:
        request, ratios = seen.job.request, seen.pair.reference.ratios
        if ratios:
            source = request.sampling.get("seed", request.key())
            start = counted.get(source, 0)
            counted[source] = max(start, len(seen.pair.tokens))
            for name, values in ratios.items():
                pooled.setdefault(name, []).extend(values[start:])
    return sum(counted.values()), pooled


def log_odds(log_ratios: Sequence[float]) -> float:
    """For a rival. While the request's rule holds, each draw's odds average at most 1."""
    ratios = np.exp(log_ratios)
    return float(np.log(((1 - DOUBT) * ratios + DOUBT) / (1 - DOUBT + DOUBT * ratios)).sum())


def fit_finding(observations: Sequence[Observation]) -> Finding | None:
    count, pooled = independent_draws(observations)
    if (odds := max(map(log_odds, pooled.values()), default=0.0)) < DECISIVE:
        return None
    # The odds are damped, which favours a rival that overshoots. The plain likelihood picks the closest.
    rival = max(pooled, key=lambda name: sum(pooled[name]))
    facts = {"count": count, "rival": rival, "power": odds / math.log(10)}
    return Finding("sampling", size=odds, allowance=DECISIVE, code="draws", facts=facts)


def unchecked(observations: Sequence[Observation]) -> Iterator[Remark]:
    """What the run could not show about sampling."""
    ruled = [seen for seen in observations if seen.pair.ran and seen.job.request.has_rule]
    if names := sorted({name for seen in ruled for name in seen.job.request.constraints}):
        count = sum(bool(seen.job.request.constraints) for seen in ruled)
        yield Remark("constrained", {"count": count, "names": ", ".join(names)})
    if count := sum(s.pair.reference.margins is None and not s.job.request.constraints for s in ruled):
        yield Remark("rule_unchecked", {"count": count})
    if count := sum(seen.job.request.reports_masked for seen in ruled):
        yield Remark("shared_out", {"count": count})
    count, pooled = independent_draws(ruled)
    if open_ := [name for name in SETTINGS if name in pooled and abs(log_odds(pooled[name])) < DECISIVE]:
        yield Remark("few_draws", {"count": count, "names": " or ".join(open_)})


def level_finding(seen: Observation, limit: Limit) -> Finding | None:
    """Whether processed logprobs add up over the right tokens. The median passes over a cut that moved."""
    gap = _gaps(seen).get("processed", np.zeros(0))
    allowed = limit.mean / min(1, seen.job.request.sampling.get("temperature", 1))
    if len(gap) < FEWEST_FOR_A_MEDIAN or (size := float(np.median(gap))) <= allowed:
        return None
    return Finding("model", size=size, allowance=allowed, code="processed_level")


def mode_remark(seen: Observation, allowance: Allowance) -> Remark | None:
    """For a case whose logprobs differ: whether the candidate's are of another form than was expected."""
    request, gaps = seen.job.request, {name: gap.mean() for name, gap in _gaps(seen).items()}
    expected, other = ("processed", "raw") if request.reports_processed else ("raw", "processed")
    allowed = allowance.mean / min(1, request.sampling.get("temperature", 1))
    fits = gaps and gaps[expected] > 0 and gaps[other] <= min(allowed, gaps[expected] / 2)
    return Remark(f"reports_{other}") if fits else None


def _gaps(seen: Observation) -> dict[str, np.ndarray]:
    """From the candidate's logprob of each of its tokens to the reference's, in each form."""
    candidate, views = seen.pair.candidate, seen.pair.reference.views or {}
    theirs = np.array(
        [row.get(t, np.nan) for row, t in zip(candidate.logprobs.rows(), candidate.output_ids, strict=True)]
    )
    with np.errstate(invalid="ignore"):
        return {name: np.abs(theirs - values) for name, values in views.items()}
