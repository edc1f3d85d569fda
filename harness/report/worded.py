"""Puts a judgement into words."""

from __future__ import annotations

from harness.checking.judge import judge
from harness.compare.ends import end_token_remarks
from harness.core.evidence import Evidence
from harness.core.result import Result
from harness.report.prompts import with_prompts
from harness.report.terminal import ReadableResult
from harness.report.wording import in_words, sentence, side_names


def result_of(evidence: Evidence) -> Result:
    judgement = judge(evidence)
    result = ReadableResult(**vars(judgement.result))
    names = side_names(result)
    for finding in result.findings:
        finding.remarks += end_token_remarks(finding, evidence)
    result.findings = [
        with_prompts(in_words(found, result.tokens, names), names) for found in result.findings
    ]
    result.errors, result.notes, result.changes = (
        [*map(sentence, remarks)] for remarks in (judgement.errors, judgement.notes, judgement.changes)
    )
    for number, why in judgement.case_errors.items():
        result.cases[number].error = sentence(why)
    for number, note in judgement.case_notes.items():
        result.cases[number].note = sentence(note)
    return result
