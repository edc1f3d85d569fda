"""What every view of a difference leads with: its worst findings, and what each side would write."""

from __future__ import annotations

import math

from harness.core.result import IN_PROMPT, STAGES, CaseResult, Finding, Result, Stage
from harness.core.trace import common_length
from harness.report.subject import TOKENIZER_CODES

BEFORE, SHOWN = 24, 64
"""Characters of an output: before the two sides part, and in all."""


def leading_findings(result: Result, stage: Stage | None = None) -> list[Finding]:
    """Those of a stage, by default the result's. The worst come first, but those that are known come last."""
    findings = [finding for finding in result.findings if finding.stage == (stage or result.stage)]
    later = (IN_PROMPT, *TOKENIZER_CODES)
    return sorted(findings, key=lambda f: (f.known, bool(f.known_cause), f.code in later, -_size(f)))


def shown_findings(result: Result, stage: Stage, count: int) -> list[Finding]:
    """For a summary: up to `count` of a stage's findings, and the worst of those that are known.

    A stage inherits a difference from those before it, and its findings would then only distract.
    """
    earlier = [f for f in result.findings if f.stage in STAGES[: STAGES.index(stage)]]
    inherits = not all(f.known or f.known_cause or f.code in TOKENIZER_CODES for f in earlier)
    if stage != result.stage and inherits:
        return []
    found = [
        f for f in leading_findings(result, stage) if f.code != "not_others_best" or stage == result.stage
    ]
    known = [finding for finding in found if finding.known or finding.known_cause]
    return [*[f for f in found if not (f.known or f.known_cause)][:count], *known[:1]]


def _size(finding: Finding) -> float:
    """JSON has no infinity. There, a finding that was measured and has no size is the worst."""
    if finding.size is None:
        return 0.0 if finding.allowance is None else math.inf
    return math.inf if math.isnan(finding.size) else finding.size


def outputs(case: CaseResult, names: tuple[str, str]) -> dict[str, tuple[str, str]]:
    """Under a label for each side, what it writes by itself: the part that both share, and the rest."""
    if case.reference_own_text is None or case.candidate_text is None or case.stage == "text":
        return {}
    # If an output ends inside a character, a streaming decoder holds the bytes back and others mark them.
    reference, candidate = case.reference_own_text.rstrip("\ufffd"), case.candidate_text.rstrip("\ufffd")
    parting = common_length(reference, candidate)
    start = 0 if reference == candidate else max(0, parting - BEFORE)

    def cut(text: str) -> tuple[str, str]:
        shown = "..." * (start > 0) + text[start : start + SHOWN] + "..." * (len(text) > start + SHOWN)
        shared = len(shown) if reference == candidate else parting - start + 3 * (start > 0)
        return shown[:shared], shown[shared:]

    if reference == candidate:
        return {f"{names[0]} would write the same:": cut(reference)}
    return {f"{names[0]} would write:": cut(reference), f"{names[1]} wrote:": cut(candidate)}
