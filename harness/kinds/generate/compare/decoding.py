"""Under a gate, decode steps are judged by themselves too. See docs/verdict.md.

A given answer and an output's first token come from prefill. They would dilute a fault that shows only in
decode steps, and a perplexity rests on nothing else.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from harness.compare.values import Errors
from harness.core.evidence import Evidence
from harness.core.result import Closeness, Estimate, Finding, Remark
from harness.kinds.generate.compare.closeness import BLOCK, FEWEST_BLOCKS, GATED, distinct, figures_of, holds

FEWEST_STEPS = BLOCK * FEWEST_BLOCKS
"""Fewer have no range."""
PERPLEXITY = "max_perplexity_ratio"
OVER_PREFILL = 2.0
"""A model's own output is other text than the answers, so its KL may be this many times theirs."""
ROUNDING = 1e-6


@dataclass(frozen=True)
class _Excess:
    """A gate that the decode steps' figure is past."""

    gate: str
    figure: str
    estimate: Estimate
    allowed: float

    @property
    def is_sure(self) -> bool:
        return not any(holds(self.gate, end, self.allowed) for end in (self.estimate.low, self.estimate.high))

    @property
    def facts(self) -> dict[str, object]:
        return {"figure": self.figure, "gate": self.gate.replace("_", "-"), "allowed": self.allowed}


def decode_findings(evidence: Evidence, errors: Mapping[int, Errors]) -> Iterator[Finding]:
    for excess in _excesses(evidence, errors):
        if excess.is_sure:
            code = "decode_loss" if excess.gate == PERPLEXITY else "decode_gate"
            facts = {**excess.facts, "limit": evidence.terms.gates[excess.gate]}
            yield Finding(
                "model", size=excess.estimate.value, allowance=excess.allowed, code=code, facts=facts
            )


def undecided_decoding(evidence: Evidence, errors: Mapping[int, Errors]) -> Remark | None:
    if not (evidence.terms.gates and any(job.request.generates for job in evidence.jobs)):
        return None
    if (count := _steps(evidence, errors)[0].positions) < FEWEST_STEPS:
        return Remark("few_decode_steps", {"count": count, "least": FEWEST_STEPS})
    if excess := next(_excesses(evidence, errors), None):
        return Remark("decode_undecided", {**excess.facts, "value": excess.estimate.value})
    return None


def _excesses(evidence: Evidence, errors: Mapping[int, Errors]) -> Iterator[_Excess]:
    decode, first, answers = _steps(evidence, errors)
    for gate, limit in evidence.terms.gates.items():
        figure, allowed = GATED[gate], limit
        if gate == PERPLEXITY:
            if not answers.kl:
                continue  # The gate itself cannot be applied.
            # On text that the reference would write, the log of a perplexity ratio is the KL.
            in_prefill = max(answers.kl.value, first.kl.value if first.kl else 0.0)
            figure, allowed = "kl", math.log(limit) + OVER_PREFILL * in_prefill + ROUNDING
        if (estimate := getattr(decode, figure)) and not holds(gate, estimate.value, allowed):
            yield _Excess(gate, figure, estimate, allowed)


def _steps(evidence: Evidence, errors: Mapping[int, Errors]) -> list[Closeness]:
    """The figures of the candidate's decode steps, of its outputs' first tokens, and of the given answers."""
    decoded, first, given = [], [], []
    for seen in distinct(seen for seen in evidence.observations if seen.job.index in errors):
        pair, found = seen.pair, errors[seen.job.index]
        if not seen.job.request.generates:
            given.append((found, slice(None)))
            continue
        # Past where two outputs part, the candidate may have scored the other's as a prompt.
        is_own = pair.tokens == pair.candidate.output_ids[: len(pair.tokens)]
        decoded.append((found, slice(1, None if is_own else pair.shared)))
        first.append((found, slice(1)))
    return [figures_of(part) for part in (decoded, first, given)]
