"""How the judge sees rollouts: a few are cases, and the figures are those of the whole file."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from harness.compare import guards
from harness.compare.judgement import Judgement
from harness.compare.noise import Limit, choose_allowance
from harness.compare.outputs import model_finding
from harness.compare.values import Errors, measure
from harness.core.evidence import Evidence, Observation
from harness.core.result import Allowance, Figures, Finding, Remark, Result, Stage, StageSummary
from harness.kinds.base import Method
from harness.kinds.rollouts import compare
from harness.kinds.rollouts.evidence import RolloutEvidence, SeenRollout


def _of_rollouts(evidence: Evidence) -> RolloutEvidence:
    assert isinstance(evidence, RolloutEvidence)
    return evidence


def _too_few_tokens(evidence: Evidence, *_: object) -> Remark | None:
    return guards.too_few(_of_rollouts(evidence).tally.tokens, evidence, "too_few_tokens")


def _flat_logits(evidence: Evidence, measured: Sequence[Observation], *_: object) -> Remark | None:
    best = [replace(s, pair=replace(s.pair, reference_rows=s.pair.reference.logprobs)) for s in measured]
    return guards.flat_logits(evidence, best)


class Rollouts(Method):
    name = "rollouts"
    guards = (_too_few_tokens, guards.routed_noise, guards.too_noisy, _flat_logits)

    def measure(self, seen: Observation) -> Errors:
        return measure(seen.pair.reference_rows, seen.pair.candidate_rows, 1)

    def allowance(self, evidence: Evidence, errors: Mapping[int, Errors]) -> Allowance:
        own, terms = _of_rollouts(evidence), evidence.terms
        if terms.tolerance is None and own.sample and all(one.noisy for one in own.kept):
            found = compare.measured_allowance(own.sample, own.kept, own.view, terms.dtype, own.tally.tokens)
            if math.isfinite(found.mean + found.worst):
                return found
        return choose_allowance(evidence, errors)

    def limits(
        self, evidence: Evidence, errors: Mapping[int, Errors], allowance: Allowance
    ) -> dict[int, Limit]:
        own, dtype = _of_rollouts(evidence), evidence.terms.dtype
        return {
            one.job.index: compare.own_limit(one, own.view, allowance, dtype, own.count) for one in own.kept
        }

    def figures(self, evidence: Evidence, errors: Mapping[int, Errors], allowance: Allowance) -> Figures:
        tally = _of_rollouts(evidence).tally
        found = Figures(tally.tokens, tally.over(allowance.worst), tally.mean, tally.error_quantile(0.99))
        return replace(found, worst=tally.worst, kl=tally.figures(0, "").k3, detectable=allowance.mean)

    def compare(
        self, seen: Observation, errors: Errors | None, allowance: Allowance, limit: Limit
    ) -> dict[Stage, Finding | None]:
        assert errors
        assert isinstance(seen, SeenRollout)
        found = model_finding(seen.pair, errors, limit, 1)
        return {"model": found and replace(found, position=seen.positions[found.position or 0])}

    def judge_whole(self, judgement: Judgement, evidence: Evidence, errors: Mapping[int, Errors]) -> None:
        own, result = _of_rollouts(evidence), judgement.result
        if own.scored != own.count:
            judgement.errors.append(Remark("rollouts_missing", {"count": own.scored, "total": own.count}))
        if not (allowance := result.allowance):
            return
        differing = [one for one, case in zip(own.kept, result.cases, strict=True) if case.stage]
        if own.tally.mean > allowance.mean:
            whole = Finding("model", size=own.tally.mean, allowance=allowance.mean, code="rollouts_mean")
            result.findings.insert(0, whole)
            for case in () if differing else result.cases:
                if (case.mean_error or 0) > allowance.mean:
                    case.verdict, case.stage = "different", "model"
        causes = list(compare.causes(differing or own.kept, own.view, allowance)) if result.findings else []
        for finding in result.findings:
            finding.remarks += causes
        in_sample = sum(one in differing for one in own.sample)
        if differing and in_sample < len(own.sample) / 2:
            judgement.notes.append(Remark("some_rollouts", {"count": in_sample, "total": len(own.sample)}))

    def doubt(self, evidence: Evidence, errors: Mapping[int, Errors], result: Result) -> Remark | None:
        """A cause that takes the error away shows that it is not routing."""
        causes = {remark.code for finding in result.findings for remark in finding.remarks}
        if causes - {"stale_weights", "case_mean"}:
            return None
        return guards.routing_doubt(evidence, _of_rollouts(evidence).tally.mean, result)

    def summarise(self, result: Result, evidence: Evidence) -> None:
        if not (own := _of_rollouts(evidence)).kept:
            return
        drawn = (one for one in own.kept if one.job.request.sampling not in ({}, {"temperature": 1.0}))
        forms = " and ".join(sorted({one.view(own.view) for one in drawn}))
        result.rollouts = own.tally.figures(own.count, forms or "raw")
        for one, case in zip(own.kept, result.cases, strict=True):
            case.noise = float(one.own_noise(own.view).mean()) if one.noisy else None
        model = result.stages["model"]
        if model.status == "same":
            model = StageSummary("same", own.scored)
        elif model.status == "differs":  # Only those that are kept are judged one by one.
            model = StageSummary("differs", len(own.kept), sum(bool(case.stage) for case in result.cases))
        result.stages = {stage: StageSummary(detail="a rollout does not show it") for stage in result.stages}
        result.stages["model"] = model

    def remarks(self, evidence: Evidence, result: Result) -> Iterator[Remark]:
        own = _of_rollouts(evidence)
        if result and result.allowance and result.allowance.source == "measured":
            yield Remark("rounding_explains", {"dtype": evidence.terms.dtype})
        if any(one.is_cut(own.view) for one in own.kept):
            yield Remark("renormalised")
        raw = (one for one in own.kept if one.mode == "raw_logprobs")
        if any(one.job.request.sampling.get("temperature", 1) != 1 for one in raw):
            yield Remark("compared_raw")
        if len(own.kept) < own.scored:
            yield Remark("rollouts_shown", {"count": len(own.kept), "total": own.scored})
