"""What every view of a difference leads with: its worst findings, and what each side would write."""

from __future__ import annotations

import math

from harness.compare.pairing import common_length
from harness.core.result import IN_PROMPT, CaseResult, Finding, Result

BEFORE, SHOWN = 24, 64
"""Characters of an output: before the two sides part, and in all."""


def leading_findings(result: Result) -> list[Finding]:
    """Those of the earliest stage that differs, worst first."""
    findings = [finding for finding in result.findings if finding.stage == result.stage]
    return sorted(findings, key=lambda finding: (finding.code == IN_PROMPT, -_size(finding)))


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
    ours, theirs = (text.rstrip("\ufffd") for text in (case.reference_own_text, case.candidate_text))
    parting = common_length(ours, theirs)
    start = 0 if ours == theirs else max(0, parting - BEFORE)

    def cut(text: str) -> tuple[str, str]:
        shown = "..." * (start > 0) + text[start : start + SHOWN] + "..." * (len(text) > start + SHOWN)
        shared = len(shown) if ours == theirs else parting - start + 3 * (start > 0)
        return shown[:shared], shown[shared:]

    if ours == theirs:
        return {f"{names[0]} would write the same:": cut(ours)}
    return {f"{names[0]} would write:": cut(ours), f"{names[1]} wrote:": cut(theirs)}
