"""The `model`, `sampling` and `text` stages, for one case."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from harness.compare.noise import Limit
from harness.compare.pairing import parting
from harness.compare.values import Errors, value_of
from harness.core.evidence import Pair
from harness.core.request import Request
from harness.core.result import Finding, Remark
from harness.core.trace import Trace, common_length

TIE = 1e-5
"""Logprobs that came from equal logits may be this far apart."""


def model_finding(pair: Pair, errors: Errors, limit: Limit, k: int) -> Finding | None:
    """Describes the case's worst position, if the case is over its limit."""
    if math.isfinite(errors.worst) and errors.worst <= limit.worst and errors.mean <= limit.mean:
        return None
    position = int(np.argmax(errors.worsts))
    token = int(errors.worst_tokens[position])
    sides = {"reference": pair.reference_rows, "candidate": pair.candidate_rows}
    rows = {side: logprobs.rows()[position] for side, logprobs in sides.items()}
    broken = [side for side, row in rows.items() if not all(map(math.isfinite, row.values()))]
    facts: dict[str, Any] = {"token": token, "sides": broken}
    # The worst error is often that of a runner-up, and not of the token that the output has there.
    facts["own"] = next((own for own in pair.tokens[position : position + 1] if own != token), None)
    # Each value comes with whether it is exact, which it is not for a token outside that side's top k.
    facts |= {side: (value_of(row, token, k), token in row) for side, row in rows.items()}
    code = "not_finite" if broken else "logprobs"
    finding = Finding("model", "", None, position, errors.worst, limit.worst, code=code, facts=facts)
    if errors.worst <= limit.worst and not broken:
        finding.remarks.append(Remark("case_mean", {"mean": errors.mean, "allowed": limit.mean}))
    return finding


def sampling_finding(pair: Pair, request: Request, limit: Limit) -> Finding | None:
    choosers = [("candidate", pair.candidate, pair.reference_rows)]
    if pair.both_chose:
        choosers.append(("reference", pair.reference, pair.candidate_rows))
    for side, trace, other_rows in choosers:
        if request.generation.allowed_ids:
            if strays := [token for token in trace.output_ids if token not in request.generation.allowed_ids]:
                return Finding("sampling", code="not_allowed", facts={"side": side, "token": strays[0]})
            continue
        # Against its own logprobs a choice is exact, so a penalty shows even under coarse rounding.
        views = [
            ("not_own_best", trace.logprobs.rows(), TIE),
            ("not_others_best", other_rows.rows()[: pair.shared], 2 * limit.worst),
        ]
        for code, rows, allowed in views:
            for position, (token, row) in enumerate(zip(trace.output_ids, rows, strict=False)):
                best = next(iter(row))
                gap = row[best] - value_of(row, token, request.num_logprobs)
                if gap > allowed:
                    facts = {"side": side, "token": token, "best": best}
                    return Finding("sampling", "", None, position, gap, allowed, code=code, facts=facts)
    return stop_finding(pair.reference, pair.candidate)


def stop_finding(reference: Trace, candidate: Trace) -> Finding | None:
    ends_alike = (reference.stop, reference.stop_at) == (candidate.stop, candidate.stop_at)
    if parting(reference, candidate) is not None or ends_alike:
        return None
    facts = {
        side: (
            trace.stop,
            trace.stop_at,
            next(iter(trace.output_ids[trace.stop_at - 1 : trace.stop_at]), None),
        )
        for side, trace in (("reference", reference), ("candidate", candidate))
    }
    return Finding("sampling", position=min(reference.stop_at, candidate.stop_at), code="stop", facts=facts)


def text_finding(reference: str, candidate: str, code: str = "text") -> Finding | None:
    """For two texts of the same ids."""
    # If an output ends inside a character, a streaming decoder holds the bytes back and others mark them.
    ours, theirs = reference.rstrip("\ufffd"), candidate.rstrip("\ufffd")
    if ours == theirs:
        return None
    at = common_length(ours, theirs)
    window = slice(max(0, at - 20), at + 20)
    return Finding("text", code=code, facts={"reference": ours[window], "candidate": theirs[window]})
