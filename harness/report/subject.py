"""What a headline says was found, and between which sides."""

from __future__ import annotations

from harness.core.result import STAGES, Finding, Result
from harness.report.wording import place

TOKENIZER_CODES = ("tokenizer_ids", "tokenizer_text")
"""With these findings the engines agree with each other, and tokenizer.json gives something else."""


def outcome(result: Result) -> str:
    """The verdict in a word or two."""
    return "nothing new" if result.passes and result.verdict == "different" else result.verdict


def at_stage(result: Result) -> str:
    """Such as `at stage model, decoder layer 17`."""
    where = f", {place(result.location)}" if result.location else ""
    return f"{'beside a known difference ' if result.passes else ''}at stage {result.stage}{where}"


def is_about_tokenizer(result: Result) -> bool:
    """Whether, at the result's stage, only tokenizer.json differs."""
    found = [finding for finding in new_findings(result) if finding.stage == result.stage]
    return bool(found) and all(finding.code in TOKENIZER_CODES for finding in found)


def new_findings(result: Result) -> list[Finding]:
    """Those that `--known` does not list, or all of them if it lists them all."""
    return [finding for finding in result.findings if not finding.known] or result.findings


def sides(result: Result) -> str:
    """Such as `vllm 0.32.0 against transformers 5.19.0`."""
    names = [setup.label for setup in (result.candidate, result.reference) if setup]
    if not is_about_tokenizer(result):
        return " against ".join(names)
    others = {finding.stage for finding in result.findings if finding.code not in TOKENIZER_CODES}
    stage = next((stage for stage in STAGES if stage in others), None)
    between = f"differ from each other at stage {stage}" if stage else "agree with each other"
    return f"its tokenizer.json against both engines ({' and '.join(names) or 'they'} {between})"
