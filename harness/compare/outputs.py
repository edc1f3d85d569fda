"""The `model`, `sampling` and `text` stages, for one case."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from harness.compare.pairing import Pair, common_length, parting
from harness.compare.values import Errors, value_of
from harness.result import Allowance, Finding
from harness.trace import Request, Trace

TokenText = Callable[[int], str]
TIE = 1e-5
"""Logprobs that came from equal logits may be this far apart."""


def model_finding(pair: Pair, errors: Errors, allowance: Allowance, k: int, token_text: TokenText) -> Finding:
    """Describes the case's worst position. Whether the case differs is decided over the whole run."""
    position = int(np.argmax(errors.worsts))
    token = int(errors.worst_tokens[position])
    rows = {
        "reference": pair.reference_rows.rows()[position],
        "candidate": pair.candidate_rows.rows()[position],
    }
    broken = [side for side, row in rows.items() if not all(map(math.isfinite, row.values()))]
    if broken:
        message = f"token {position}: the {' and the '.join(broken)} gave NaN or infinity"
    else:
        digits = min(7, max(2, 1 - math.floor(math.log10(errors.worst or 1))))
        ours, theirs = (
            f"{'' if token in row else 'at most '}{value_of(row, token, k):.{digits}f}"
            for row in rows.values()
        )
        message = f"token {position} {token_text(token)!r}: {theirs} against {ours}"
    return Finding("model", message, position=position, size=errors.worst, allowance=allowance.worst)


def sampling_finding(
    pair: Pair, request: Request, allowance: Allowance, token_text: TokenText
) -> Finding | None:
    choosers = [("candidate", pair.candidate, pair.candidate_rows, pair.reference_rows)]
    if pair.both_chose:
        choosers.append(("reference", pair.reference, pair.reference_rows, pair.candidate_rows))
    for side, trace, _, other_rows in choosers:
        if request.allowed_ids:
            if strays := [token for token in trace.output_ids if token not in request.allowed_ids]:
                return Finding(
                    "sampling", f"the {side} chose {token_text(strays[0])!r}, which was not allowed"
                )
            continue
        # Against its own logprobs a choice is exact, so a penalty shows even under coarse rounding.
        views = [
            ("its own", trace.logprobs.rows(), TIE),
            ("the other side's", other_rows.rows()[: pair.shared], 2 * allowance.worst),
        ]
        for whose, rows, allowed in views:
            for position, (token, row) in enumerate(zip(trace.output_ids, rows, strict=False)):
                best = next(iter(row))
                gap = row[best] - value_of(row, token, request.num_logprobs)
                if gap > allowed:
                    message = (
                        f"token {position}: the {side} chose {token_text(token)!r}, which is {gap:.3g} nats "
                        f"below {whose} best, {token_text(best)!r}"
                    )
                    return Finding("sampling", message, position=position, size=gap, allowance=allowed)
    return _stop_finding(pair.reference, pair.candidate)


def _stop_finding(reference: Trace, candidate: Trace) -> Finding | None:
    if parting(reference, candidate) is not None:
        return None
    if (reference.stop, reference.stop_at) == (candidate.stop, candidate.stop_at):
        return None

    def ending(trace: Trace) -> str:
        return (
            "would go on"
            if trace.stop == "unfinished"
            else f"stops after {trace.stop_at} tokens ({trace.stop})"
        )

    message = f"the candidate {ending(candidate)}, and the reference {ending(reference)}"
    return Finding("sampling", message, position=min(reference.stop_at, candidate.stop_at))


def has_text(pair: Pair) -> bool:
    """Texts can be compared only for the same ids."""
    texts = (pair.reference.text, pair.candidate.text)
    return None not in texts and pair.reference.output_ids == pair.candidate.output_ids


def text_finding(pair: Pair, sanitize: Callable[[str], str]) -> Finding | None:
    # If an output ends inside a character, a streaming decoder holds the bytes back and others mark them.
    ours, theirs = (sanitize(trace.text or "").rstrip("\ufffd") for trace in (pair.reference, pair.candidate))
    if ours == theirs:
        return None
    at = common_length(ours, theirs)
    window = slice(max(0, at - 20), at + 20)
    message = f"the same ids read {theirs[window]!r} in the candidate and {ours[window]!r} in the reference"
    return Finding("text", message)
