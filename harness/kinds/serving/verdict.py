"""The findings of the stage `response`."""

from __future__ import annotations

from collections.abc import Iterator

from harness.compare.judgement import Judgement
from harness.core.evidence import Evidence
from harness.core.reported import Facts
from harness.core.responses import REASONING_MARK, Defaults, Exchange, ServingEvidence
from harness.core.result import Finding, Remark
from harness.kinds.serving.accounting import cut_faults, faults, script_faults, spelling_faults, stream_faults
from harness.kinds.serving.defaults import TOKENS, as_compared

ABOUT_REASONING = ("answer_as_reasoning", "reasoning")


def judge_responses(judgement: Judgement, evidence: Evidence) -> None:
    """Those of the check's own cases, and those that were asked for to this end."""
    result, serving = judgement.result, evidence.serving
    if not (serving and evidence.candidate):
        return
    facts, stage = evidence.candidate.facts, result.stages["response"]
    found = [_default_finding(serving.defaults, facts)] if serving.defaults else []
    answered = (exchange for exchange in serving.exchanges if exchange.responses)
    found += [_finding(next(_in_exchange(one, serving, facts), None), facts) for one in answered]
    numbers = {job.index: number for number, job in enumerate(evidence.jobs)}
    for seen in evidence.observations:
        reference, candidate = seen.pair.reference, seen.pair.candidate
        if not (candidate.response and seen.pair.ran):
            continue
        is_parsed = candidate.text is None and reference.output_ids == candidate.output_ids
        text = reference.text if is_parsed else None
        fault = next(faults(candidate.response, text, serving, "tools" in seen.job.request.chat), None)
        found.append(_finding(fault, facts, number := numbers[seen.job.index]))
        if fault and result.cases[number].verdict != "error":
            case = result.cases[number]
            case.verdict, case.stage = "different", case.stage or "response"
    stage.checked, stage.differing = len(found), sum(map(bool, found))
    result.findings += filter(None, found)
    if serving.unforced:
        judgement.notes.append(Remark("unforced", {"names": ", ".join(serving.unforced)}))
    defaults = serving.defaults if facts.sampling_defaults is None else None
    if defaults and defaults.differing is None and defaults.agreeing < TOKENS:
        judgement.notes.append(Remark("defaults_unseen"))


def _in_exchange(exchange: Exchange, serving: ServingEvidence, facts: Facts) -> Iterator[Remark]:
    whole, script = exchange.responses[0], exchange.script
    if whole.error.startswith("HTTP 4"):
        return  # It does not take such a request, and says so.
    # A server at a URL does not name its parser. One answer with reasoning shows that it has one.
    is_parsed = facts.reasoning_parser or any(r.reasoning for one in serving.exchanges for r in one.responses)
    for response in exchange.responses:
        found = [Remark("response_error", {"words": response.error})] if response.error else []
        if not found:
            found += faults(response, None, serving, False)
            is_scripted = script and response.written == script.text
            if script and script.is_cut:
                found += cut_faults(response)
            elif script and is_scripted:
                found += script_faults(response, script, bool(is_parsed))
            elif response.chunk and _is_comparable(response.written):
                found += stream_faults(response, whole)
            found += spelling_faults(response, serving.pieces)
        yield from (
            Remark(one.code, {**one.facts, "asked": (exchange.name, response.chunk)}) for one in found
        )


def _is_comparable(written: str) -> bool:
    """A model with random weights writes marks anywhere. A script shows what a parser makes of real ones."""
    return not REASONING_MARK.search(written)


def _finding(fault: Remark | None, facts: Facts, case: int | None = None) -> Finding | None:
    if fault is None:
        return None
    finding = Finding("response", case=case, code=fault.code, facts={"asked": None, **fault.facts})
    named = None
    if facts.reasoning_parser and {fault.code, fault.facts.get("part")} & {*ABOUT_REASONING}:
        named = {"flag": "reasoning-parser", "name": facts.reasoning_parser}
    elif facts.tool_parser and (fault.facts.get("part") == "tool calls" or "name" in fault.facts):
        named = {"flag": "tool-call-parser", "name": facts.tool_parser}
    finding.remarks += [Remark("named_parser", named)] if named else []
    return finding


def _default_finding(defaults: Defaults, facts: Facts) -> Finding | None:
    expected = as_compared(defaults.expected)
    own = expected if facts.sampling_defaults is None else as_compared(facts.sampling_defaults)
    told = [(name, value, own[name]) for name, value in expected.items() if own[name] != value]
    seen = [(name, expected[name], None) for name in defaults.differing or ()]
    if not told and defaults.differing is None:
        return None
    return Finding("response", code="server_defaults", facts={"settings": told or seen})
