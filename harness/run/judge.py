"""From what was observed to findings, figures and a verdict."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from harness.compare.noise import Noise, default_allowance, given_allowance, measured_allowance
from harness.compare.outputs import has_text, model_finding, sampling_finding, text_finding
from harness.result import STAGES, Allowance, CaseResult, Figures, Finding, Result, Stage, StageSummary
from harness.run.gather import Observation
from harness.run.sides import Sides


def choose_allowance(sides: Sides, noise: Noise | None, observations: Sequence[Observation]) -> Allowance:
    layers, dtype = sides.family.checkpoint.layers, sides.noisy_dtype
    if sides.options.tolerance is not None:
        return given_allowance(sides.options.tolerance)
    if sides.quantised:
        return default_allowance("quantised", layers, "quantisation is meant to change the values")
    if noise is None or not noise.usable:
        why = sides.unmeasured or f"Transformers in {dtype} gave no noise that could be used"
        return default_allowance(dtype, layers, why)
    errors = {seen.job.index: seen.errors for seen in observations if seen.errors}
    return measured_allowance(noise, errors, both_noisy=sides.reference_dtype == sides.dtype)


def mean_error(observations: Sequence[Observation]) -> float:
    """A case that is repeated counts once, as it does in the noise."""
    by_request: dict[str, list[np.ndarray]] = {}
    for seen in observations:
        if seen.errors:
            by_request.setdefault(seen.job.request.key(), []).append(seen.errors.means)
    total = sum(np.mean([means.sum() for means in repeats]) for repeats in by_request.values())
    positions = sum(np.mean([len(means) for means in repeats]) for repeats in by_request.values())
    return float(total / positions) if positions else 0.0


def case_findings(
    seen: Observation, sides: Sides, allowance: Allowance | None, mean_is_over: bool
) -> tuple[list[Stage], list[Finding]]:
    """The stages at which the case was compared, and its differences there, earliest first."""
    found: dict[Stage, Finding | None] = {}
    if allowance is not None and seen.pair.ran and not seen.failure:
        found = _allowance_findings(seen, sides, allowance, mean_is_over)
        if has_text(seen.pair):
            own = sides.options.sanitizer or str
            found["text"] = text_finding(seen.pair, lambda output: own(sides.family.sanitize(output)))
    return [*seen.inputs.checked, *found], [*seen.inputs.findings, *filter(None, found.values())]


def _allowance_findings(
    seen: Observation, sides: Sides, allowance: Allowance, mean_is_over: bool
) -> dict[Stage, Finding | None]:
    """The stages that apply to the case and use an allowance, each with its difference if it has one."""
    pair, request, text = seen.pair, seen.job.request, sides.family.checkpoint.token_text
    found: dict[Stage, Finding | None] = {}
    if errors := seen.errors:
        is_over = errors.worst > allowance.worst or (mean_is_over and errors.mean > allowance.mean)
        found["model"] = (
            model_finding(pair, errors, allowance, request.num_logprobs, text) if is_over else None
        )
    if request.answer is None:
        found["sampling"] = sampling_finding(pair, request, allowance, text)
    return found


def judge(result: Result, observations: Sequence[Observation], sides: Sides) -> None:
    """Fill in the result's cases, stages, findings and figures. Its allowance must be set."""
    allowance, by_index = result.allowance, {seen.job.index: seen for seen in observations}
    mean = mean_error(observations)
    for number, job in enumerate(sides.jobs):
        case = CaseResult(job.name, prompt=job.prompt, images=job.images, size_factor=job.size_factor)
        result.cases.append(case)
        if (seen := by_index.get(job.index)) is None:
            case.error = "the run ended before it"
            continue
        checked, findings = case_findings(
            seen, sides, allowance, allowance is not None and mean > allowance.mean
        )
        for stage in checked:
            result.stages[stage].checked += 1
        for finding in findings:
            finding.case = number
            result.stages[finding.stage].differing += 1
        result.findings += findings
        _describe(case, seen, findings)
        if seen.failure:
            result.errors.append(f"{job.name}: {seen.failure}")
    for summary in result.stages.values():
        _summarise(summary)
    result.stage = next((stage for stage in STAGES if result.stages[stage].differing), None)
    measured = [seen.errors for seen in observations if seen.errors]
    if measured and allowance:
        worsts, agreements, divergences = (
            np.concatenate([getattr(errors, name) for errors in measured])
            for name in ("worsts", "agreements", "divergences")
        )
        result.figures = Figures(
            positions=len(worsts),
            over=int((worsts > allowance.worst).sum()),
            mean=mean,
            p99=float(np.quantile(worsts, 0.99, method="higher")),
            worst=float(worsts.max()),
            top1_agreement=float(agreements.mean()),
            kl=float(divergences.mean()),
            detectable=allowance.mean,
        )


def _describe(case: CaseResult, seen: Observation, findings: list[Finding]) -> None:
    pair = seen.pair
    case.verdict = "error" if seen.failure else "different" if findings else "equivalent"
    case.stage = findings[0].stage if findings else None
    case.error = seen.failure
    case.reference_text, case.candidate_text = pair.reference.text, pair.candidate.text
    if pair.reference.refusal and pair.candidate.refusal:
        case.note = f"Both sides refuse it: {pair.candidate.refusal}"
    elif pair.both_chose and len(pair.tokens) < min(
        len(pair.reference.output_ids), len(pair.candidate.output_ids)
    ):
        case.note = (
            f"Neither side can score the other's tokens, so only the first {pair.shared} were compared."
        )
    if seen.errors:
        case.mean_error, case.worst_error, case.errors = (
            seen.errors.mean,
            seen.errors.worst,
            seen.errors.worsts,
        )
        case.token_ids, case.reference_top, case.candidate_top = (
            pair.tokens,
            pair.reference_rows,
            pair.candidate_rows,
        )


def _summarise(summary: StageSummary) -> None:
    if summary.checked:
        summary.status = "differs" if summary.differing else "same"
        summary.detail = f"{summary.differing or summary.checked} of {summary.checked} cases"
