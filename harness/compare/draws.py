"""The `sampling` stage for outputs that were not plainly greedy. See docs/sampling.md."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from harness.core.evidence import Observation, Pair
from harness.core.result import Allowance, Finding, Remark

DECISIVE = math.log(2e5)
"""Log odds. By Ville's inequality a right sampler gives one rival these once in 200,000 runs, however long.
There are under 20 rivals."""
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


def run_odds(observations: Sequence[Observation]) -> tuple[int, dict[str, float]]:
    """How many independent draws there were, and the log odds that they give each rival.

    Requests with one seed use the same random numbers at each position, so one of them counts there.
    """
    counted: dict[object, int] = {}
    totals: dict[str, float] = {}
    for seen in observations:
        request, odds = seen.job.request, seen.pair.reference.odds
        if odds:
            source = request.sampling.get("seed", request.key())
            start = counted.get(source, 0)
            counted[source] = max(start, len(seen.pair.tokens))
            totals |= {name: totals.get(name, 0) + sum(values[start:]) for name, values in odds.items()}
    return sum(counted.values()), totals


def fit_finding(observations: Sequence[Observation]) -> Finding | None:
    count, totals = run_odds(observations)
    rival, odds = max(totals.items(), key=lambda item: item[1], default=("", 0.0))
    if odds < DECISIVE:
        return None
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
    count, totals = run_odds(ruled)
    if open_ := [name for name in SETTINGS if name in totals and abs(totals[name]) < DECISIVE]:
        yield Remark("few_draws", {"count": count, "names": " or ".join(open_)})


def mode_remark(seen: Observation, allowance: Allowance) -> Remark | None:
    """For a case whose logprobs differ: whether the candidate's are of another form than was expected."""
    pair, request = seen.pair, seen.job.request
    theirs = np.array(
        [row.get(t, np.nan) for row, t in zip(pair.candidate_rows.rows(), pair.tokens, strict=True)]
    )
    if not (views := pair.reference.views):
        return None
    expected, other = ("processed", "raw") if request.reports_processed else ("raw", "processed")
    with np.errstate(invalid="ignore"):
        gaps = {name: float(np.mean(np.abs(theirs - views[name]))) for name in (expected, other)}
    allowed = allowance.mean / min(1, request.sampling.get("temperature") or 1)
    return (
        Remark(f"reports_{other}")
        if gaps[other] <= min(allowed, gaps[expected] / 2) and gaps[expected]
        else None
    )
