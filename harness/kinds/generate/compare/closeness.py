"""How close a candidate is that is meant to differ, and the gates on that. See docs/verdict.md."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from harness.compare.noise import CASES_TO_ESTIMATE
from harness.compare.values import Errors
from harness.core.evidence import Evidence, Observation
from harness.core.job import Job
from harness.core.result import Closeness, Estimate, Finding, Remark

BLOCK = 8
"""Neighbouring positions err together, so a run of this many counts as one draw."""
FEWEST_BLOCKS = 4
SKEW = 1.6
"""A sample that happens to miss the few large divergences also looks steadier than it is."""
GATED = {"max_kl": "kl", "min_top1": "top1_agreement", "max_perplexity_ratio": "perplexity_ratio"}
"""By each gate's option, the figure that it judges."""

Series = Sequence[np.ndarray]
"""For each case, a value at each position."""


def closeness(evidence: Evidence, errors: Mapping[int, Errors]) -> Closeness:
    measured = distinct(seen for seen in evidence.observations if seen.job.index in errors)
    own = [seen for seen in measured if not _is_added(seen.job)]
    result = figures_of([(errors[seen.job.index], slice(None)) for seen in own])
    result.top_k = min((seen.job.request.num_logprobs for seen in own), default=0)
    # On its own greedy output, even a ruined model has the lower perplexity.
    given = [seen for seen in measured if seen.job.request.scoring.answer is not None]
    result.perplexity_text = "answers"
    if not given and evidence.prompts:
        given, result.perplexity_text = distinct(evidence.prompts.observations), "prompts"
    if losses := [loss for seen in given if len(loss := _added_loss(seen))]:
        mean, margin = _mean(losses)
        with np.errstate(over="ignore", invalid="ignore"):
            result.perplexity_ratio = Estimate(*np.exp([mean, mean - margin, mean + margin]).tolist())
        result.perplexity_tokens = sum(map(len, losses))
    return result


def figures_of(errors: Sequence[tuple[Errors, slice]]) -> Closeness:
    """The KL and the top-1 agreement at some positions of each case."""
    divergences = [each.divergences[part] for each, part in errors if len(each.divergences[part])]
    if not divergences:
        return Closeness()
    agreements = [each.agreements[part] for each, part in errors if len(each.agreements[part])]
    return Closeness(sum(map(len, divergences)), kl=_positive(divergences), top1_agreement=_share(agreements))


def gate_findings(found: Closeness, gates: Mapping[str, float]) -> Iterator[Finding]:
    for gate, limit in gates.items():
        if (estimate := getattr(found, GATED[gate])) and not holds(gate, estimate.value, limit):
            facts = {"figure": GATED[gate], "gate": gate.replace("_", "-"), "limit": limit}
            finding = Finding("model", size=estimate.value, allowance=limit, code="gate", facts=facts)
            if holds(gate, estimate.low, limit) or holds(gate, estimate.high, limit):
                finding.remarks.append(Remark("near_gate"))
            yield finding


def undecided_gate(found: Closeness | None, gates: Mapping[str, float]) -> Remark | None:
    """A gate is passed only if all of its figure's range passes."""
    for gate, limit in gates.items():
        estimate = getattr(found, GATED[gate], None)
        facts = {"figure": GATED[gate], "gate": gate.replace("_", "-"), "limit": limit}
        if estimate is None:
            return Remark("gate_unmeasured", facts)
        if not (holds(gate, estimate.low, limit) and holds(gate, estimate.high, limit)):
            return Remark("gate_undecided", {**facts, **vars(estimate)})
    return None


def holds(gate: str, value: float, limit: float) -> bool:
    return value >= limit if gate.startswith("min") else value <= limit


def _is_added(job: Job) -> bool:
    """What a gate adds to a user's own cases, for a perplexity or to decode, must dilute nothing."""
    return job.is_added and (not job.request.generates or "ignore_eos" in job.request.sampling)


def distinct(observations: Iterable[Observation]) -> list[Observation]:
    return list({seen.job.request.key(): seen for seen in observations if seen.pair.ran}.values())


def _added_loss(seen: Observation) -> np.ndarray:
    pair = seen.pair
    rows = zip(pair.tokens, pair.reference_rows.rows(), pair.candidate_rows.rows(), strict=False)
    return np.array([ours[t] - theirs[t] for t, ours, theirs in rows if t in ours and t in theirs])


def _mean(series: Series) -> tuple[float, float]:
    """The mean over all positions, and half of the width of its 95% range."""
    blocks = [values[at : at + BLOCK] for values in series for at in range(0, len(values), BLOCK)]
    values = np.concatenate(series)
    with np.errstate(invalid="ignore"):
        mean = float(values.mean())
    if len(values) < BLOCK * FEWEST_BLOCKS or not math.isfinite(mean):
        return mean, math.inf

    def margin(groups: Series) -> float:
        residuals, count = np.array([(group - mean).sum() for group in groups]), len(groups)
        student = 1.96 + 2.4 / (count - 1.8)  # Within 8% of the quantile of t, from 4 groups on.
        return student * math.sqrt(np.square(residuals).sum() * count / (count - 1)) / len(values)

    return mean, max(margin(blocks), margin(series) if len(series) >= CASES_TO_ESTIMATE else 0.0)


def _positive(series: Series) -> Estimate:
    """A few positions carry most of a divergence, so its range reaches further up than down."""
    mean, margin = _mean(series)
    if not math.isfinite(margin):
        return Estimate(mean, 0.0, math.inf)
    factor = math.exp(margin / mean) if mean else 1.0
    return Estimate(mean, mean / factor, mean * factor**SKEW)


def _share(series: Series) -> Estimate:
    """Wilson's range, which has a width even where all positions agree."""
    share, margin = _mean(series)
    if not math.isfinite(margin):
        return Estimate(share, 0.0, 1.0)
    squared, count = 1.96**2, float(sum(map(len, series)))
    if margin:
        count = min(count, squared * share * (1 - share) / margin**2)
    centre = (share + squared / (2 * count)) / (1 + squared / count)
    half = math.sqrt(squared * (share * (1 - share) + squared / (4 * count)) / count) / (1 + squared / count)
    return Estimate(share, max(0.0, centre - half), min(1.0, centre + half))
