"""What is particular to comparing a model with an adapter."""

from __future__ import annotations

import math
from collections.abc import Sequence

from harness.compare.guards import RESPONSE
from harness.compare.values import Errors, measure
from harness.core.evidence import Evidence, Observation
from harness.core.job import rounds
from harness.core.result import Allowance, Finding, Remark, Result

MARGIN = 2
"""An adapter must move the logprobs by this many times what is allowed, so that leaving it out would show."""


def refused_adapter(seen: Observation) -> Finding | None:
    """The prompts are not at fault, so it belongs to the `model` stage."""
    sides = {"candidate": seen.pair.candidate, "reference": seen.pair.reference}
    refusing = [side for side, trace in sides.items() if trace.refused]
    if len(refusing) != 1 or not sides[refusing[0]].about_adapter:
        return None
    facts = {"side": refusing[0], "words": sides[refusing[0]].why}
    return Finding("model", code="adapter_refused", facts=facts)


def idle_adapter(
    evidence: Evidence, measured: Sequence[Observation], allowance: Allowance | None
) -> Remark | None:
    """A guard. Each adapter that some case ran with must have shown its effect."""
    used = {job.request.adapter for job in evidence.jobs}
    for number, name in enumerate(evidence.terms.adapters):
        probed = [
            (seen, _effect(evidence, seen))
            for seen in measured
            if seen.job.request.adapter == number and seen.job.index in evidence.adapter_probes
        ]
        if number not in used or not allowance:
            continue
        if not probed:
            return Remark("adapter_not_probed", {"name": name})
        allowed = (allowance.mean, allowance.worst)
        if allowance.source == "gate":  # The candidate must then be nearer to the adapter than to the base.
            allowed = (max(RESPONSE, *(_own_error(seen).mean for seen, _ in probed)), math.inf)
        mean = sum(effect.means.sum() for _, effect in probed) / sum(len(effect) for _, effect in probed)
        worst = max(effect.worst for _, effect in probed)
        if mean <= MARGIN * allowed[0] and worst <= MARGIN * allowed[1]:
            return Remark("idle_adapter", {"name": name, "effect": mean, "allowed": allowed[0]})
    return None


def left_out(evidence: Evidence, seen: Observation, allowance: Allowance) -> Remark | None:
    """For a case that differs: whether the candidate computed the base model alone."""
    if seen.job.index not in evidence.adapter_probes or seen.job.request.reports_masked:
        return None
    _, without = evidence.adapter_probes[seen.job.index]
    error = measure(without, seen.pair.candidate_rows, seen.job.request.num_logprobs)
    is_clear = _effect(evidence, seen).mean > MARGIN * allowance.mean
    return Remark("adapter_left_out") if is_clear and error.mean <= allowance.mean else None


def got_an_adapter(evidence: Evidence, result: Result) -> list[Finding]:
    """The findings of requests with no adapter, in a batch whose adapters fill all of vLLM's slots.

    An adapter of the head stays in its slot, so after one any such request counts. None, if the base model
    also differs elsewhere.
    """
    slots = result.candidate.arguments.get("engine", {}).get("max_loras", 1) if result.candidate else 1
    crowded, earlier = set[int](), set[int | None]()
    for jobs in rounds(evidence.jobs) if isinstance(slots, int) else ():
        own = {job.request.adapter for job in jobs if job.schedule == "batch"} - {None}
        if len(own | earlier) >= slots:
            crowded.update(job.index for job in jobs)
        earlier |= own if evidence.terms.adapts_head else set()
    found = [
        (finding, evidence.jobs[finding.case])
        for finding in result.findings
        if finding.case is not None and finding.code == "logprobs"
    ]
    base = [(finding, job) for finding, job in found if job.request.adapter is None]
    return [finding for finding, _ in base] if all(job.index in crowded for _, job in base) else []


def only_base_differs(evidence: Evidence, result: Result) -> Remark | None:
    differing = [job for job, case in zip(evidence.jobs, result.cases, strict=True) if case.stage]
    are_base = differing and all(job.request.adapter is None for job in differing)
    return Remark("only_base") if are_base and result.stage == "model" else None


def _effect(evidence: Evidence, seen: Observation) -> Errors:
    adapted, without = evidence.adapter_probes[seen.job.index]
    return measure(without, adapted, seen.job.request.num_logprobs)


def _own_error(seen: Observation) -> Errors:
    return measure(seen.pair.reference_rows, seen.pair.candidate_rows, seen.job.request.num_logprobs)
