"""Lines up two engines' logprobs so that each position has the same context on both sides."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from harness.core.evidence import Pair
from harness.core.trace import Logprobs, Trace, common_length


def scored_pair(reference: Trace, candidate: Trace) -> Pair:
    """The reference has scored the candidate's tokens."""
    tokens = candidate.output_ids
    return Pair(reference, candidate, tokens, reference.logprobs, candidate.logprobs, len(tokens))


def among_allowed(pair: Pair, temperature: float = 1.0) -> Pair:
    """For a candidate whose logprobs are shared out among the tokens that a grammar or a cut allows.

    Not all of those are known, and rounding may move a cut past a token. So both sides' rows are shared out
    among the tokens that both have. A `temperature` is undone, which gives errors the scale of raw ones.
    """

    def shared_out(row: dict[int, float], other: dict[int, float]) -> dict[int, float]:
        kept = {token: temperature * value for token, value in row.items() if token in other} or row
        total = np.logaddexp.reduce(list(kept.values()))
        return {token: float(value - total) for token, value in kept.items()}

    both = list(zip(pair.reference_rows.rows(), pair.candidate_rows.rows(), strict=False))
    with np.errstate(invalid="ignore"):
        ours, theirs = [shared_out(a, b) for a, b in both], [shared_out(b, a) for a, b in both]
    return replace(pair, reference_rows=Logprobs.from_rows(ours), candidate_rows=Logprobs.from_rows(theirs))


def parting(reference: Trace, candidate: Trace) -> int | None:
    """The first position at which two outputs hold different tokens."""
    shared = common_length(reference.output_ids, candidate.output_ids)
    return shared if shared < min(len(reference.output_ids), len(candidate.output_ids)) else None


def generated_pair(
    reference: Trace, candidate: Trace, by_reference: Trace | None = None, by_candidate: Trace | None = None
) -> Pair:
    """Both sides generated. Past where they part, one side's scores of the other's tokens take over.

    Up to there, each side's rows are those of its real decode steps.
    """
    parted = parting(reference, candidate)
    shared = min(len(reference.output_ids), len(candidate.output_ids)) if parted is None else parted + 1
    tokens = reference.output_ids[:shared]
    ours, theirs = reference.logprobs.rows()[:shared], candidate.logprobs.rows()[:shared]
    if by_candidate and len(by_candidate.logprobs) == len(reference.output_ids):
        tokens, ours = reference.output_ids, reference.logprobs.rows()
        theirs += by_candidate.logprobs.rows()[shared:]
    elif by_reference and len(by_reference.logprobs) == len(candidate.output_ids):
        tokens, theirs = candidate.output_ids, candidate.logprobs.rows()
        ours += by_reference.logprobs.rows()[shared:]
    scorers = (trace for trace in (by_reference, by_candidate) if trace and not trace.ran)
    unscored = next((trace.why for trace in scorers), None)
    rows = Logprobs.from_rows(ours), Logprobs.from_rows(theirs)
    return Pair(reference, candidate, tokens, *rows, shared, both_chose=True, unscored=unscored)
