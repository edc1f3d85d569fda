"""From evidence to a verdict. Nothing here reads a file, asks an engine, or makes a sentence.

A pass is earned. Every planned case must have been compared, or refused by both sides, and every guard of
the method must be satisfied. Anything else that is no difference is an error.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from harness.compare.adapters import left_out, refused_adapter
from harness.compare.blocks.verdict import excuse_routing, judge_blocks
from harness.compare.frames import frame_notes, frames_taken, with_frames
from harness.compare.guards import ROUTED_CODES, routed_noise, unexplained_noise
from harness.compare.inputs import case_prompt_finding, tokenizer_findings
from harness.compare.judgement import Judgement, leading_stage, quoted
from harness.compare.noise import Limit, choose_allowance, own_noise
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
    Finding,
    Remark,
    Result,
    Stage,
    StageSummary,
)
from harness.kinds.registry import METHODS

SHOWN_BY = {"end tokens": "stop"}
"""A setting needs no finding of its own beside one of this code, which says the same."""


def judge(evidence: Evidence) -> Judgement:
    terms, method = evidence.terms, METHODS[evidence.terms.method]
    result = Result(terms.model, dtype=terms.dtype, family=terms.family, command=terms.command)
    result.reference, result.candidate = map(without_configs, (evidence.reference, evidence.candidate))
    result.tokens, result.pictures, result.gates = {**evidence.tokens}, {**evidence.pictures}, {**terms.gates}
    judgement = Judgement(result, [] if evidence.failure is None else [quoted(evidence.failure)])

    # In the cases' order, so that no sum depends on which of them finished first.
    observed = {seen.job.index: seen for seen in sorted(evidence.observations, key=lambda s: s.job.index)}
    errors = {index: found for index, seen in observed.items() if (found := method.measure(seen))}
    if observed and method.runs_model:
        result.allowance = method.allowance(evidence, errors)
    limits, noise = {}, own_noise(evidence)
    if errors and result.allowance:
        result.figures = method.figures(evidence, errors, result.allowance)
        limits = narrowest_limits(evidence, errors, method)
    for number, job in enumerate(evidence.jobs):
        case = CaseResult(job.name, verdict="error", outcome="not compared")
        case.prompt, case.images, case.size_factor = job.prompt, job.images, job.size_factor
        result.cases.append(case)
        if seen := observed.get(job.index):
            case.noise = noise[job.index].mean if job.index in noise else None
            _judge_case(judgement, seen, evidence, errors.get(job.index), limits.get(job.index))
        else:
            judgement.case_errors[number] = Remark("not_reached")
    judge_blocks(judgement, evidence)
    excuse_routing(judgement, evidence, errors)
    if result.figures and evidence.prompts:
        _judge_prompts(judgement, evidence, evidence.prompts)
    judgement.errors += map(quoted, evidence.incidents)
    method.judge_whole(judgement, evidence, errors)
    # Where the logprobs differ, the draws would seem to as well.
    if all(finding.stage == "sampling" for finding in result.findings):
        result.findings[:0] = filter(None, [method.over_run(evidence.observations)])
    doubt = method.doubt(evidence, errors, result)
    _judge_settings(judgement, evidence)
    if doubt:
        _withdraw(judgement, doubt)
    _add_block_finding(judgement)

    _summarise_stages(result, evidence)
    method.summarise(result, evidence)
    if not judgement.errors and (shortfall := shortfall_of(result, evidence, observed, errors)):
        judgement.errors.append(shortfall)
    result.verdict = "error" if judgement.errors else "different" if result.stage else "equivalent"
    judgement.notes[:0] = [*map(quoted, evidence.notes), *_notes(evidence), *method.remarks(evidence, result)]
    return judgement


def compare_case(
    seen: Observation,
    terms: Terms,
    errors: Errors | None,
    allowance: Allowance | None,
    limit: Limit | None = None,
) -> dict[Stage, Finding | None]:
    """The stages at which a case can be compared, earliest first, each with its difference if it has one."""
    pair, method = seen.pair, METHODS[terms.method]
    if any(not (trace.ran or trace.refused) for trace in (pair.reference, pair.candidate)):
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
    judgement: Judgement, seen: Observation, evidence: Evidence, errors: Errors | None, limit: Limit | None
) -> None:
    """Fill in the result's last case."""
    result = judgement.result
    case, number, pair, terms = result.cases[-1], len(result.cases) - 1, seen.pair, evidence.terms
    for stage, finding in compare_case(seen, terms, errors, result.allowance, limit).items():
        result.stages[stage].checked += 1
        if finding:
            if finding.code == "logprobs" and result.allowance:
                finding.remarks += filter(None, [left_out(evidence, seen, result.allowance)])
            result.stages[stage].differing += 1
            finding = with_causes(finding, seen.job.request, result.reference, result.candidate)
            result.findings.append(replace(finding, case=number))
            case.stage = case.stage or stage
    if failure := METHODS[terms.method].failure(pair):
        judgement.fail_case(number, failure)
    else:
        case.outcome = "refused" if pair.refused else "compared"
        case.verdict = "different" if case.stage else "equivalent"
    if pair.refused:
        judgement.case_notes[number] = Remark("case_refused", {"words": pair.candidate.why})
    elif _is_cut(seen):
        judgement.case_notes[number] = Remark("case_cut", {"count": pair.shared})
    elif taken := frames_taken(pair):
        judgement.case_notes[number] = taken
    case.reference_text, case.candidate_text = pair.reference.text, pair.candidate.text
    case.reference_own_text = pair.reference.text if pair.both_chose else None
    case.thumbnails, case.pixel_views = seen.thumbnails, seen.pixel_views
    if errors:
        case.mean_error, case.worst_error, case.errors = errors.mean, errors.worst, errors.worsts
        case.token_ids = pair.tokens
        case.reference_top, case.candidate_top = pair.reference_rows, pair.candidate_rows


def _judge_prompts(judgement: Judgement, evidence: Evidence, prompts: Evidence) -> None:
    """The prompts' own tokens are judged apart, so that neither they nor the outputs dilute the other."""
    result = judgement.result
    method, numbers = METHODS[prompts.terms.method], {job.index: at for at, job in enumerate(evidence.jobs)}
    errors = {seen.job.index: found for seen in prompts.observations if (found := method.measure(seen))}
    allowance = choose_allowance(prompts, errors)
    limits, refusal = narrowest_limits(prompts, errors, method), None
    if errors:
        result.prompt_allowance, result.prompt_figures = allowance, method.figures(prompts, errors, allowance)
    for seen in prompts.observations:
        index, number = seen.job.index, numbers[seen.job.index]
        case = result.cases[number]
        if failure := method.failure(seen.pair):
            judgement.fail_case(number, Remark("asked_for_prompt", {"why": failure}))
        elif index not in errors:
            refusal = seen.pair.candidate.why or seen.pair.reference.why
        elif finding := method.compare(seen, errors[index], allowance, limits[index])["model"]:
            if any(known.case == number and known.stage == "model" for known in result.findings):
                continue
            place = seen.job.request.scoring.prompt_positions[finding.position or 0]
            facts = {**finding.facts, "as_in_output": finding.code}
            result.findings.append(replace(finding, case=number, position=place, code=IN_PROMPT, facts=facts))
            result.stages["model"].differing += 1
            case.verdict, case.stage = "different", min("model", case.stage or "model", key=STAGES.index)
    if refusal:
        judgement.notes.append(Remark("prompts_refused", {"words": refusal}))
    excuse_routing(judgement, evidence, errors, in_prompts=True)


def _add_block_finding(judgement: Judgement) -> None:
    """Where the logprobs differ too, it is one fault, and the block is its cause."""
    result, block = judgement.result, judgement.block_finding
    shown = [finding for finding in result.findings if finding.stage == "model" and finding.code != SETTING]
    if block is None:
        return
    for finding in shown:
        finding.remarks += [
            r for r in (Remark("from_block", block.facts), *block.remarks) if r not in finding.remarks
        ]
    if not shown:
        result.findings.insert(0, block)


def _judge_settings(judgement: Judgement, evidence: Evidence) -> None:
    """Versions and arguments are named only against a recording, since the user has not just typed those."""
    found, reference, candidate = differences(evidence), evidence.reference, evidence.candidate
    changed = [(one.name, one.reference, one.candidate) for one in found]
    if reference and candidate and (reference.recorded or candidate.recorded):
        changed = changes(reference, candidate) + changed
    judgement.changes = [Remark("change", {"name": n, "old": a, "new": b}) for n, a, b in changed]
    findings = setting_findings(evidence, found, METHODS[evidence.terms.method].runs_model)
    codes = {finding.code for finding in judgement.result.findings}
    judgement.result.findings += [one for one in findings if SHOWN_BY.get(one.facts["name"]) not in codes]


def _withdraw(judgement: Judgement, doubt: Remark) -> None:
    """Take back the differences in logprobs. Unless another kind remains, there is then no verdict."""
    result = judgement.result
    result.findings = [finding for finding in result.findings if finding.code not in ROUTED_CODES]
    for number, case in enumerate(result.cases):
        if case.verdict == "different":
            case.stage = next((finding.stage for finding in result.findings if finding.case == number), None)
            if case.stage is None:
                case.verdict, judgement.case_errors[number] = "error", Remark("may_be_routing")
    if judgement.block_finding:
        result.stages["model"].differing = 0
    else:
        result.stages["model"] = StageSummary(detail="no verdict")
        (judgement.notes if result.findings else judgement.errors).append(doubt)
    result.stages["sampling"].differing = sum(
        f.stage == "sampling" and f.code != SETTING for f in result.findings
    )


def _is_cut(seen: Observation) -> bool:
    """Whether the outputs part, and nothing after that could be compared."""
    pair = seen.pair
    return pair.both_chose and len(pair.tokens) < min(
        len(pair.reference.output_ids), len(pair.candidate.output_ids)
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
    result.stage = leading_stage(result.findings)
    if result.stage != "model":
        result.location = None


def _notes(evidence: Evidence) -> Iterator[Remark]:
    observations = evidence.observations
    yield from frame_notes(observations)
    if len(evidence.video_probe or ()) == 2:
        yield Remark("one_frame")
    if refused := sum(seen.pair.refused for seen in observations):
        yield Remark("some_refused", {"count": refused})
    if cut := sum(map(_is_cut, observations)):
        yield Remark("some_cut", {"count": cut})
    if unseen := sum(
        s.pair.reference.from_front_end or s.pair.candidate.from_front_end for s in observations
    ):
        yield Remark("front_end_pixels", {"count": unseen})
    if evidence.terms.overrides_tokenizer and any(map(tokenizer_findings, observations)):
        yield Remark("tokenizer_overridden")
    candidate = evidence.candidate
    wants_split = any(job.schedule == "split" for job in evidence.jobs)
    if wants_split and candidate and not candidate.facts.splits_prefills:
        yield Remark("not_split")
    if candidate and candidate.facts.implementation == "transformers":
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
    method = METHODS[evidence.terms.method]
    is_routed = result.blocks and result.blocks.routes_matched
    guards = [guard for guard in method.guards if not (is_routed and guard is routed_noise)]
    objection = next(filter(None, (guard(evidence, distinct, result.allowance) for guard in guards)), None)
    return (
        objection or unexplained_noise(evidence, is_pass=True) or method.undecided(evidence, errors, result)
    )
