"""From evidence to a result. Nothing here reads a file, asks an engine or changes the evidence.

A pass is earned. Every planned case must have been compared, or refused by both sides, and every guard of
the method must be satisfied. Anything else that is no difference is an error.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from harness.compare.adapters import left_out, only_base_differs, refused_adapter
from harness.compare.frames import frame_notes, frames_taken, with_frames
from harness.compare.guards import ROUTED_CODES, routing_doubt, unexplained_noise
from harness.compare.inputs import case_prompt_finding, tokenizer_findings
from harness.compare.noise import Limit, choose_allowance, own_noise, run_mean
from harness.compare.outputs import stop_finding
from harness.compare.peers import narrowest_limits
from harness.compare.settings.processors import with_causes
from harness.compare.settings.resolved import SETTING, differences, setting_findings, without_configs
from harness.compare.settings.setups import changes
from harness.compare.values import Errors
from harness.core.evidence import Evidence, Observation, Terms
from harness.core.result import (
    IN_PROMPT,
    STAGES,
    Allowance,
    CaseResult,
    Figures,
    Finding,
    Remark,
    Result,
    Stage,
    StageSummary,
)
from harness.kinds import METHODS
from harness.kinds.generate.closeness import closeness, gate_findings, undecided_gate
from harness.kinds.generate.decoding import decode_findings, undecided_decoding
from harness.report.terminal import ReadableResult
from harness.report.wording import in_words, sentence, side_names

KEPT_UNDER_GATE = 10
"""A gate compares hundreds of tokens at each position. The result keeps so many of them."""
SHOWN_BY = {"end tokens": "stop"}
"""A setting needs no finding of its own beside one of this code, which says the same."""


def judge(evidence: Evidence) -> Result:
    terms, method = evidence.terms, METHODS[evidence.terms.method]
    result = ReadableResult(terms.model, dtype=terms.dtype, family=terms.family, command=terms.command)
    result.reference, result.candidate = map(without_configs, (evidence.reference, evidence.candidate))
    result.tokens, result.pictures = dict(evidence.tokens), dict(evidence.pictures)
    result.errors = [] if evidence.failure is None else [evidence.failure]

    observed = {seen.job.index: seen for seen in evidence.observations}
    errors = {index: found for index, seen in observed.items() if (found := method.measure(seen))}
    if observed and method.runs_model:
        result.allowance = method.allowance(evidence, errors)
    limits, noise = {}, own_noise(evidence)
    if errors and result.allowance:
        result.figures = _figures(evidence, errors, result.allowance)
        limits = narrowest_limits(evidence, errors, method)
    for job in evidence.jobs:
        case = CaseResult(job.name, verdict="error", outcome="not compared", error="the run ended before it")
        case.prompt, case.images, case.size_factor = job.prompt, job.images, job.size_factor
        result.cases.append(case)
        if seen := observed.get(job.index):
            case.noise = noise[job.index].mean if job.index in noise else None
            _judge_case(result, seen, evidence, errors.get(job.index), limits.get(job.index))
    unprompted = (
        _judge_prompts(result, evidence)
        if result.figures and method.has_logprobs and not terms.gates
        else None
    )
    _judge_closeness(result, evidence, errors)
    # Where the logprobs differ, the draws would seem to as well.
    if not any(f.stage != "sampling" for f in result.findings) and (
        whole := method.over_run(evidence.observations)
    ):
        result.findings.insert(0, in_words(whole, result.tokens, side_names(result)))
    result.errors += evidence.incidents
    doubt = routing_doubt(evidence, errors, result)
    _judge_settings(result, evidence)
    if doubt:
        _withdraw(result, doubt)

    _summarise_stages(result, evidence)
    method.summarise(result, evidence)
    result.notes = [*evidence.notes, *map(sentence, _notes(evidence, list(observed.values()))), *result.notes]
    result.notes += map(sentence, filter(None, [unprompted, only_base_differs(evidence, result)]))
    if not result.errors and (shortfall := shortfall_of(result, evidence, observed, errors)):
        result.errors.append(sentence(shortfall))
    result.verdict = "error" if result.errors else "different" if result.stage else "equivalent"
    return result


def compare_case(
    seen: Observation,
    terms: Terms,
    errors: Errors | None,
    allowance: Allowance | None,
    limit: Limit | None = None,
) -> dict[Stage, Finding | None]:
    """The stages at which a case can be compared, earliest first, each with its difference if it has one."""
    pair, method = seen.pair, METHODS[terms.method]
    if any(not trace.ran and trace.refusal is None for trace in (pair.reference, pair.candidate)):
        return {}
    if refused := refused_adapter(seen):
        return {"model": refused}
    found: dict[Stage, Finding | None] = {"prompt": case_prompt_finding(seen, terms.placeholder_id)}
    if seen.pixels_compared:
        found["pixels"] = seen.pixel_difference
    if seen.job.raw and pair.ran:
        quirks = [Remark(quirk) for quirk in seen.job.quirks]
        found = {stage: f and replace(f, remarks=[*f.remarks, *quirks]) for stage, f in found.items()}
    if allowance and pair.ran and not method.failure(pair):
        found |= method.compare(seen, errors, allowance, limit or Limit(allowance.mean, allowance.worst))
    if found.get("sampling") and stop_finding(pair.reference, pair.candidate):
        found.pop("text", None)  # Outputs that end in different places cannot read alike.
    found = with_frames(found, pair)
    found = {s: f and replace(f, remarks=[*f.remarks, *method.causes(seen, s)]) for s, f in found.items()}
    if terms.requantised and (changed := found.get("model")):
        changed.remarks.append(Remark("requantised"))
    if not terms.overrides_tokenizer:
        found |= {stage: found.get(stage) or own for stage, own in tokenizer_findings(seen).items()}
    return found


def _judge_case(
    result: Result, seen: Observation, evidence: Evidence, errors: Errors | None, limit: Limit | None
) -> None:
    """Fill in the result's last case."""
    case, number, pair, terms = result.cases[-1], len(result.cases) - 1, seen.pair, evidence.terms
    for stage, finding in compare_case(seen, terms, errors, result.allowance, limit).items():
        result.stages[stage].checked += 1
        if finding:
            if finding.code == "logprobs" and result.allowance:
                finding.remarks += filter(None, [left_out(evidence, seen, result.allowance)])
            result.stages[stage].differing += 1
            finding = with_causes(finding, seen.job.request, result.reference, result.candidate)
            result.findings.append(in_words(replace(finding, case=number), result.tokens, side_names(result)))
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
    elif taken := frames_taken(pair):
        case.note = sentence(taken)
    case.reference_text, case.candidate_text = pair.reference.text, pair.candidate.text
    case.reference_own_text = pair.reference.text if pair.both_chose else None
    case.thumbnails, case.pixel_views = seen.thumbnails, seen.pixel_views
    if errors:
        case.mean_error, case.worst_error, case.errors = errors.mean, errors.worst, errors.worsts
        case.token_ids, case.reference_top, case.candidate_top = (
            pair.tokens,
            pair.reference_rows,
            pair.candidate_rows,
        )


def _judge_prompts(result: Result, evidence: Evidence) -> Remark | None:
    """The prompts' own tokens are judged apart, so that neither they nor the outputs dilute the other."""
    if (prompts := evidence.prompts) is None:
        return None if evidence.failure else Remark("no_prompts")
    method, numbers = METHODS[prompts.terms.method], {job.index: at for at, job in enumerate(evidence.jobs)}
    errors = {seen.job.index: found for seen in prompts.observations if (found := method.measure(seen))}
    allowance = choose_allowance(prompts, errors)
    limits, refusal = narrowest_limits(prompts, errors, method), None
    if errors:
        result.prompt_allowance, result.prompt_figures = allowance, _figures(prompts, errors, allowance)
    for seen in prompts.observations:
        index, number = seen.job.index, numbers[seen.job.index]
        case = result.cases[number]
        if failure := method.failure(seen.pair):
            case.verdict, case.error = "error", f"asked for its prompt's logprobs, {sentence(failure)}"
            result.errors.append(f"{case.name}: {case.error}")
        elif index not in errors:
            refusal = seen.pair.candidate.refusal or seen.pair.reference.refusal
        elif finding := method.compare(seen, errors[index], allowance, limits[index])["model"]:
            if any(known.case == number and known.stage == "model" for known in result.findings):
                continue
            place = seen.job.request.prompt_positions[finding.position or 0]
            worded = in_words(
                replace(finding, case=number, position=place), result.tokens, side_names(result)
            )
            result.findings.append(replace(worded, code=IN_PROMPT, message=f"prompt {worded.message}"))
            result.stages["model"].differing += 1
            case.verdict, case.stage = "different", min("model", case.stage or "model", key=STAGES.index)
    return Remark("prompts_refused", {"words": refusal}) if refusal else None


def _judge_closeness(result: Result, evidence: Evidence, errors: Mapping[int, Errors]) -> None:
    """With no gate, the figures are given where another checkpoint or a quantisation may be the cause."""
    terms, result.gates = evidence.terms, dict(evidence.terms.gates)
    may_be_meant = (terms.requantised or terms.other_checkpoint) and result.stages["model"].differing
    if errors and METHODS[terms.method].has_logprobs and (terms.gates or may_be_meant):
        result.closeness = closeness(evidence, errors)
        for case in result.cases if terms.gates else ():
            case.reference_top = case.reference_top.best(KEPT_UNDER_GATE, case.token_ids)
            case.candidate_top = case.candidate_top.best(KEPT_UNDER_GATE, case.token_ids)
        failed = list(gate_findings(result.closeness, terms.gates))
        failed = failed or list(decode_findings(evidence, errors))
        result.findings += [in_words(finding, result.tokens) for finding in failed]


def _judge_settings(result: Result, evidence: Evidence) -> None:
    """Versions and arguments are named only against a recording, since the user has not just typed those."""
    found, reference, candidate = differences(evidence), evidence.reference, evidence.candidate
    changed = [(one.name, one.reference, one.candidate) for one in found]
    if reference and candidate and (reference.recorded or candidate.recorded):
        changed = changes(reference, candidate) + changed
    result.changes = [sentence(Remark("change", {"name": n, "old": a, "new": b})) for n, a, b in changed]
    findings = setting_findings(evidence, found, METHODS[evidence.terms.method].runs_model)
    codes = {finding.code for finding in result.findings}
    unshown = (finding for finding in findings if SHOWN_BY.get(finding.facts["name"]) not in codes)
    result.findings += [in_words(finding, result.tokens, side_names(result)) for finding in unshown]


def _withdraw(result: Result, doubt: Remark) -> None:
    """Take back the differences in logprobs. Unless another kind remains, there is then no verdict."""
    doubted = {finding.case for finding in result.findings if finding.code in ROUTED_CODES}
    result.findings = [finding for finding in result.findings if finding.code not in ROUTED_CODES]
    for number, case in enumerate(result.cases):
        if number in doubted and case.verdict == "different":
            case.stage = next((finding.stage for finding in result.findings if finding.case == number), None)
            if case.stage is None:
                case.verdict, case.error = "error", "its difference may come from routing"
    result.stages["model"] = StageSummary(detail="no verdict")
    result.stages["sampling"].differing = sum(
        f.stage == "sampling" and f.code != SETTING for f in result.findings
    )
    (result.notes if result.findings else result.errors).append(sentence(doubt))


def _is_cut(seen: Observation) -> bool:
    """Whether the outputs part, and nothing after that could be compared."""
    pair = seen.pair
    return pair.both_chose and len(pair.tokens) < min(
        len(pair.reference.output_ids), len(pair.candidate.output_ids)
    )


def _figures(evidence: Evidence, by_case: Mapping[int, Errors], allowance: Allowance) -> Figures:
    measured = list(by_case.values())
    worsts = np.concatenate([errors.worsts for errors in measured])
    return Figures(
        positions=len(worsts),
        over=int((worsts > allowance.worst).sum()),
        mean=run_mean(evidence, by_case),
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
    if any(finding.code == "stop" for finding in result.findings):
        result.stages["text"].detail = "the outputs end in different places"
    for summary in result.stages.values():
        if summary.checked:
            summary.status = "differs" if summary.differing else "same"
            summary.detail = f"{summary.differing or summary.checked} of {summary.checked} cases"
    for finding in result.findings:
        if finding.case is None and finding.stage and not result.stages[finding.stage].differing:
            summary = result.stages[finding.stage]
            if finding.code != SETTING:
                summary.status, summary.detail = "differs", f"over all {summary.checked} cases"
            elif summary.status != "differs":
                summary.status, summary.detail = "differs", "in a setting, though no case showed it"
    result.stage = next((stage for stage in STAGES if result.stages[stage].status == "differs"), None)


def _notes(evidence: Evidence, observations: Sequence[Observation]) -> Iterator[Remark]:
    yield from METHODS[evidence.terms.method].remarks(observations)
    yield from frame_notes(observations)
    if len(evidence.video_probe or ()) == 2:
        yield Remark("one_frame")
    if refused := sum(seen.pair.refused for seen in observations):
        yield Remark("some_refused", {"count": refused})
    as_ids = [
        s for s in observations if s.job.request.prompt_ids and s.job.request.generates and s.pair.tokens
    ]
    if broken := sum(None in (seen.pair.reference.text, seen.pair.candidate.text) for seen in as_ids):
        yield Remark("inside_character", {"count": broken})
    if cut := sum(map(_is_cut, observations)):
        yield Remark("some_cut", {"count": cut})
    if unseen := sum(
        s.pair.reference.from_front_end or s.pair.candidate.from_front_end for s in observations
    ):
        yield Remark("front_end_pixels", {"count": unseen})
    if evidence.terms.overrides_tokenizer and any(map(tokenizer_findings, observations)):
        yield Remark("tokenizer_overridden")
    if evidence.terms.gates and not any(job.request.generates for job in evidence.jobs):
        yield Remark("no_decoding")
    candidate = evidence.candidate
    wants_split = any(job.schedule == "split" for job in evidence.jobs)
    if wants_split and candidate and not candidate.settings.get("splits prefills"):
        yield Remark("not_split")
    if candidate and candidate.settings.get("implementation") == "transformers":
        yield Remark("transformers_back_end")
    if candidate and candidate == evidence.reference:
        yield Remark("same_engine")


def shortfall_of(
    result: Result, evidence: Evidence, observed: Mapping[int, Observation], errors: Mapping[int, Errors]
) -> Remark | None:
    """Why a run with no engine failure still has no verdict."""
    if missing := [case.name for case in result.cases if case.outcome == "not compared"]:
        return Remark("cases_missing", {"count": len(missing), "name": missing[0]})
    if result.stage:
        return unexplained_noise(evidence, is_pass=False)
    distinct = list({observed[index].job.request.key(): observed[index] for index in errors}.values())
    objections = (
        guard(evidence, distinct, result.allowance) for guard in METHODS[evidence.terms.method].guards
    )
    objection = next(filter(None, objections), None) or unexplained_noise(evidence, is_pass=True)
    return objection or undecided_gate(result.closeness, result.gates) or undecided_decoding(evidence, errors)
