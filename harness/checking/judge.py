"""From evidence to a result. Nothing here reads a file, asks an engine or changes the evidence.

A pass is earned. Every planned case must have been compared, or refused by both sides, and every guard of
the method must be satisfied. Anything else that is no difference is an error.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from harness.compare.inputs import case_prompt_finding
from harness.compare.noise import choose_allowance
from harness.compare.setups import changes
from harness.compare.values import Errors
from harness.core.evidence import Evidence, Observation, Terms
from harness.core.result import STAGES, Allowance, CaseResult, Figures, Finding, Remark, Result, Stage
from harness.methods import METHODS
from harness.report.terminal import ReadableResult
from harness.report.wording import in_words, sentence


def judge(evidence: Evidence) -> Result:
    terms, method = evidence.terms, METHODS[evidence.terms.method]
    result = ReadableResult(terms.model, dtype=terms.dtype, family=terms.family, command=terms.command)
    result.reference, result.candidate = evidence.reference, evidence.candidate
    result.tokens, result.pictures = dict(evidence.tokens), dict(evidence.pictures)
    result.errors = [] if evidence.failure is None else [evidence.failure]

    observed = {seen.job.index: seen for seen in evidence.observations}
    errors = {index: found for index, seen in observed.items() if (found := method.measure(seen))}
    mean = mean_error([(observed[index], found) for index, found in errors.items()])
    if observed and method.runs_model:
        result.allowance = choose_allowance(evidence, errors)
    if errors and result.allowance:
        result.figures = _figures(list(errors.values()), mean, result.allowance)
    mean_is_over = result.allowance is not None and mean > result.allowance.mean
    for job in evidence.jobs:
        case = CaseResult(job.name, verdict="error", outcome="not compared", error="the run ended before it")
        case.prompt, case.images, case.size_factor = job.prompt, job.images, job.size_factor
        result.cases.append(case)
        if seen := observed.get(job.index):
            _judge_case(result, seen, terms, errors.get(job.index), mean_is_over)
    result.errors += evidence.incidents

    _summarise_stages(result, evidence)
    result.notes = [*evidence.notes, *map(sentence, _notes(evidence, list(observed.values())))]
    if result.reference and result.candidate and (result.reference.recorded or result.candidate.recorded):
        changed = changes(result.reference, result.candidate)
        result.changes = [sentence(Remark("change", {"name": n, "old": a, "new": b})) for n, a, b in changed]
    if not result.errors and (shortfall := _shortfall(result, evidence, observed, errors)):
        result.errors.append(sentence(shortfall))
    result.verdict = "error" if result.errors else "different" if result.stage else "equivalent"
    return result


def compare_case(
    seen: Observation, terms: Terms, errors: Errors | None, allowance: Allowance | None, mean_is_over: bool
) -> dict[Stage, Finding | None]:
    """The stages at which a case can be compared, earliest first, each with its difference if it has one."""
    pair, method = seen.pair, METHODS[terms.method]
    if any(not trace.ran and trace.refusal is None for trace in (pair.reference, pair.candidate)):
        return {}
    found: dict[Stage, Finding | None] = {"prompt": case_prompt_finding(seen, terms.placeholder_id)}
    if seen.pixels_compared:
        found["pixels"] = seen.pixel_difference
    if seen.job.raw and pair.ran:
        quirks = [Remark(quirk) for quirk in seen.job.quirks]
        found = {stage: f and replace(f, remarks=[*f.remarks, *quirks]) for stage, f in found.items()}
    if allowance and pair.ran and not method.failure(pair):
        found |= method.compare(seen, errors, allowance, mean_is_over)
    return found


def mean_error(measured: Sequence[tuple[Observation, Errors]]) -> float:
    """A case that is repeated counts once, as it does in the noise."""
    by_request: dict[str, list[np.ndarray]] = {}
    for seen, errors in measured:
        by_request.setdefault(seen.job.request.key(), []).append(errors.means)
    total = sum(np.mean([means.sum() for means in repeats]) for repeats in by_request.values())
    positions = sum(np.mean([len(means) for means in repeats]) for repeats in by_request.values())
    return float(total / positions) if positions else 0.0


def _judge_case(
    result: Result, seen: Observation, terms: Terms, errors: Errors | None, mean_is_over: bool
) -> None:
    """Fill in the result's last case."""
    case, number, pair = result.cases[-1], len(result.cases) - 1, seen.pair
    for stage, finding in compare_case(seen, terms, errors, result.allowance, mean_is_over).items():
        result.stages[stage].checked += 1
        if finding:
            result.stages[stage].differing += 1
            result.findings.append(in_words(replace(finding, case=number), result.tokens))
            case.stage = case.stage or stage
    if failure := METHODS[terms.method].failure(pair):
        case.error = sentence(failure)
        result.errors.append(f"{case.name}: {case.error}")
    else:
        case.outcome, case.error = "refused" if pair.refused else "compared", None
        case.verdict = "different" if case.stage else "equivalent"
    if pair.refused:
        case.note = sentence(Remark("case_refused", {"words": pair.candidate.refusal}))
    elif _is_cut(seen):
        case.note = sentence(Remark("case_cut", {"count": pair.shared}))
    case.reference_text, case.candidate_text = pair.reference.text, pair.candidate.text
    case.thumbnails, case.pixel_views = seen.thumbnails, seen.pixel_views
    if errors:
        case.mean_error, case.worst_error, case.errors = errors.mean, errors.worst, errors.worsts
        case.token_ids, case.reference_top, case.candidate_top = (
            pair.tokens,
            pair.reference_rows,
            pair.candidate_rows,
        )


def _is_cut(seen: Observation) -> bool:
    """Whether the outputs part, and nothing after that could be compared."""
    pair = seen.pair
    return pair.both_chose and len(pair.tokens) < min(
        len(pair.reference.output_ids), len(pair.candidate.output_ids)
    )


def _figures(measured: list[Errors], mean: float, allowance: Allowance) -> Figures:
    worsts = np.concatenate([errors.worsts for errors in measured])
    return Figures(
        positions=len(worsts),
        over=int((worsts > allowance.worst).sum()),
        mean=mean,
        p99=float(np.quantile(worsts, 0.99, method="higher")),
        worst=float(worsts.max()),
        top1_agreement=float(np.concatenate([errors.agreements for errors in measured]).mean()),
        kl=float(np.concatenate([errors.divergences for errors in measured]).mean()),
        detectable=allowance.mean,
    )


def _summarise_stages(result: Result, evidence: Evidence) -> None:
    unseen = "they could not be seen" if evidence.terms.shows_pixels else "a server does not show them"
    result.stages["pixels"].detail = (
        unseen if any(job.request.files for job in evidence.jobs) else "no images"
    )
    for summary in result.stages.values():
        if summary.checked:
            summary.status = "differs" if summary.differing else "same"
            summary.detail = f"{summary.differing or summary.checked} of {summary.checked} cases"
    result.stage = next((stage for stage in STAGES if result.stages[stage].differing), None)


def _notes(evidence: Evidence, observations: Sequence[Observation]) -> Iterator[Remark]:
    if refused := sum(seen.pair.refused for seen in observations):
        yield Remark("some_refused", {"count": refused})
    if cut := sum(map(_is_cut, observations)):
        yield Remark("some_cut", {"count": cut})
    if unseen := sum(
        s.pair.reference.from_front_end or s.pair.candidate.from_front_end for s in observations
    ):
        yield Remark("front_end_pixels", {"count": unseen})
    candidate = evidence.candidate
    wants_split = any(job.schedule == "split" for job in evidence.jobs)
    if wants_split and candidate and not candidate.settings.get("splits prefills"):
        yield Remark("not_split")
    if candidate and candidate == evidence.reference:
        yield Remark("same_engine")


def _shortfall(
    result: Result, evidence: Evidence, observed: Mapping[int, Observation], errors: Mapping[int, Errors]
) -> Remark | None:
    """Why a run with no engine failure still has no verdict."""
    if missing := [case.name for case in result.cases if case.outcome == "not compared"]:
        return Remark("cases_missing", {"count": len(missing), "name": missing[0]})
    if result.stage:
        return None
    distinct = list({observed[index].job.request.key(): observed[index] for index in errors}.values())
    objections = (
        guard(evidence, distinct, result.allowance) for guard in METHODS[evidence.terms.method].guards
    )
    return next(filter(None, objections), None)
