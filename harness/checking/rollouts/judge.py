"""From the evidence on rollouts to a result. Nothing here reads a file or asks an engine."""

from __future__ import annotations

import math

import numpy as np

from harness.checking.rollouts.execute import RolloutEvidence
from harness.compare import guards
from harness.compare.noise import Limit, default_allowance
from harness.compare.settings.resolved import without_configs
from harness.core.result import Allowance, CaseResult, Figures, Finding, Remark, Result, StageSummary
from harness.core.trace import Logprobs
from harness.kinds.rollouts import compare
from harness.kinds.rollouts.compare import Scored
from harness.report.terminal import ReadableResult
from harness.report.wording import in_words, sentence, side_names


def judge_rollouts(evidence: RolloutEvidence) -> Result:
    terms, view, kept = evidence.terms, evidence.view, evidence.kept
    result = ReadableResult(terms.model, dtype=terms.dtype, family=terms.family, command=terms.command)
    result.reference, result.candidate = map(without_configs, (evidence.reference, evidence.candidate))
    result.notes, result.errors, result.tokens = (
        list(evidence.notes),
        list(evidence.failures),
        dict(evidence.tokens),
    )
    if evidence.scored != evidence.count:
        result.errors.append(
            sentence(Remark("rollouts_missing", {"count": evidence.scored, "total": evidence.count}))
        )
    if not kept:
        return result

    tally, allowance = evidence.tallies[view], _allowance(evidence)
    forms = sorted(
        {one.view(view) for one in kept if one.job.request.sampling not in ({}, {"temperature": 1.0})}
    )
    result.allowance, result.rollouts = allowance, tally.figures(evidence.count, " and ".join(forms) or "raw")
    p99, k3 = tally.error_quantile(0.99), result.rollouts.k3
    result.figures = Figures(
        tally.tokens, tally.over(allowance.worst), tally.mean, p99, tally.worst, math.nan, k3, allowance.mean
    )
    differing = []
    for one in kept:
        limit = compare.own_limit(one, view, allowance, terms.dtype, evidence.count)
        if _judge_one(result, one, view, limit):
            differing.append(one)
    if tally.mean > allowance.mean:
        whole = Finding("model", size=tally.mean, allowance=allowance.mean, code="rollouts_mean")
        result.findings.insert(0, in_words(whole, {}))
        for number, one in enumerate(kept):
            if not differing and one.errors(view).mean() > allowance.mean:
                result.cases[number].verdict, result.cases[number].stage = "different", "model"
    causes = list(compare.causes(differing or kept, view, allowance)) if result.findings else []
    for finding in result.findings:
        finding.remarks += causes
        finding.causes += map(sentence, causes)

    if doubt := _doubt(evidence, result, is_explained=any(cause.code != "stale_weights" for cause in causes)):
        result.errors.append(sentence(doubt))
        result.findings = []
        for case in result.cases:
            case.verdict, case.stage, case.error = "error", None, "the run has no verdict"
    result.stages = {stage: StageSummary(detail="a rollout does not show it") for stage in result.stages}
    result.stage = "model" if result.findings else None
    count = sum(case.stage is not None for case in result.cases)
    # Only the kept rollouts are judged one by one, so a count of those that differ is out of these.
    status = (
        StageSummary("differs", len(kept), count) if result.stage else StageSummary("same", evidence.scored)
    )
    result.stages["model"] = StageSummary(detail="no verdict") if doubt else status
    result.notes += map(sentence, _notes(evidence, result, differing))
    result.verdict = "error" if result.errors else "different" if result.stage else "equivalent"
    return result


def _allowance(evidence: RolloutEvidence) -> Allowance:
    terms, view, kept = evidence.terms, evidence.view, evidence.kept
    if (given := terms.tolerance) is not None:
        return Allowance(given, given, "tolerance", f"--tolerance {given:g}, for every logprob")
    if evidence.sample and all(one.noisy for one in kept):
        found = compare.measured_allowance(
            evidence.sample, kept, view, terms.dtype, evidence.tallies[view].tokens
        )
        if math.isfinite(found.mean + found.worst):
            return found
    return default_allowance(
        "quantised" if terms.quantised else terms.noisy_dtype, terms.layers, evidence.unmeasured
    )


def _judge_one(result: Result, one: Scored, view: str, limit: Limit) -> bool:
    """Add it to the result's cases, and say whether it differs."""
    errors, ours = one.errors(view), one.values(one.view(view))
    tokens = [one.exact.output_ids[at] for at in one.positions]
    case = CaseResult(one.job.name, verdict="equivalent", outcome="compared", images=one.job.images)
    case.prompt, case.token_ids, case.errors = f"{len(one.exact.prompt_ids)} token ids", tokens, errors
    case.mean_error, case.worst_error = float(errors.mean()), float(errors.max())
    case.noise = float(one.own_noise(view).mean()) if one.noisy else None
    case.reference_top, case.candidate_top = (
        Logprobs(np.array(tokens)[:, None], v[:, None]) for v in (ours, one.stored)
    )
    result.cases.append(case)
    if case.mean_error <= limit.mean and case.worst_error <= limit.worst:
        return False
    case.verdict, case.stage, at = "different", "model", int(errors.argmax())
    values = {"reference": float(ours[at]), "candidate": float(one.stored[at])}
    broken = [side for side, value in values.items() if not math.isfinite(value)]
    facts = {"token": tokens[at], "sides": broken, **{side: (value, True) for side, value in values.items()}}
    finding = Finding(
        "model", "", len(result.cases) - 1, int(one.positions[at]), case.worst_error, limit.worst
    )
    finding.code, finding.facts = "not_finite" if broken else "logprobs", facts
    if case.worst_error <= limit.worst:
        finding.remarks.append(Remark("case_mean", {"mean": case.mean_error, "allowed": limit.mean}))
    result.findings.append(in_words(finding, result.tokens, side_names(result)))
    return True


def _doubt(evidence: RolloutEvidence, result: Result, is_explained: bool) -> Remark | None:
    """The guards of any check, for rollouts."""
    terms, allowance, figures = evidence.terms, result.allowance, result.figures
    assert allowance is not None
    assert figures is not None
    dtype = terms.noisy_dtype
    routes = terms.has_experts and dtype != "float32" and terms.tolerance is None
    if result.findings:
        is_gross = figures.mean > guards.BEYOND_ROUTING * (allowance.noise or allowance.mean)
        if routes and not (is_gross or is_explained) and math.isfinite(figures.worst):
            return Remark("routing", {"dtype": dtype, "worst": figures.worst})
        return None
    if figures.positions < (least := guards.FEWEST_POSITIONS[dtype]):
        return Remark("too_few_tokens", {"count": figures.positions, "dtype": dtype, "least": least})
    if routes and allowance.worst > guards.WIDEST_WITH_EXPERTS:
        return Remark("routed_noise", {"dtype": dtype, "allowed": allowance.worst})
    if allowance.source == "measured" and allowance.mean > guards.WIDEST_ALLOWANCE:
        return Remark("too_noisy", {"noise": allowance.noise, "dtype": dtype})
    best = float(np.concatenate([one.exact.logprobs.values[:, 0] for one in evidence.kept]).mean())
    if terms.vocabulary and best + math.log(terms.vocabulary) < guards.FLAT:
        return Remark("flat", {"best": best, "uniform": -math.log(terms.vocabulary)})
    return None


def _notes(evidence: RolloutEvidence, result: Result, differing: list[Scored]) -> list[Remark]:
    notes = []
    if (
        not result.findings
        and not result.errors
        and result.allowance
        and result.allowance.source == "measured"
    ):
        notes.append(Remark("rounding_explains", {"dtype": evidence.terms.dtype}))
    if any(one.is_cut(evidence.view) for one in evidence.kept):
        notes.append(Remark("renormalised"))
    if any(
        one.mode == "raw_logprobs" and one.job.request.sampling.get("temperature", 1) != 1
        for one in evidence.kept
    ):
        notes.append(Remark("compared_raw"))
    if len(evidence.kept) < evidence.scored:
        notes.append(Remark("rollouts_shown", {"count": len(evidence.kept), "total": evidence.scored}))
    in_sample = sum(one in differing for one in evidence.sample)
    if differing and in_sample < len(evidence.sample) / 2:
        notes.append(Remark("some_rollouts", {"count": in_sample, "total": len(evidence.sample)}))
    return notes
