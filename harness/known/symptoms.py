"""What kinds of difference a result shows, in a form that can be compared with another run's."""

from __future__ import annotations

import math
from collections import defaultdict

from harness.core.result import IN_PROMPT, Finding, Result
from harness.core.system.files import digest
from harness.known.survey import Symptom


def leader(finding: Finding, result: Result) -> Finding:
    """The finding itself, or the one that it follows from. With other logprobs, the best token may change."""
    if finding.code != "not_others_best":
        return finding
    return next((f for f in result.findings if (f.case, f.stage) == (finding.case, "model")), finding)


def kind(finding: Finding) -> str:
    """Its code. Logprobs that differ are one kind, in a prompt or in an output."""
    return "logprobs" if finding.code == IN_PROMPT else finding.code


def content(finding: Finding) -> str:
    """For a finding with no size, what tells it from another of its kind."""
    return ascii([finding.position, [*map(list, finding.excerpts.values())] or finding.message])


def symptoms(result: Result) -> list[Symptom]:
    groups = defaultdict(list)
    for finding in result.findings:
        if leader(finding, result) is finding:
            groups[finding.stage, kind(finding), finding.known_cause].append(finding)
    found = []
    for (stage, code, cause), alike in groups.items():
        sizes = [f.size for f in alike if f.size is not None and math.isfinite(f.size)]
        unsized = [ascii(f.case) + content(f) for f in alike if f.size is None]
        shown = digest("".join(unsized).encode())[:12] if unsized else None
        found.append(Symptom(stage, code, max(sizes, default=None), shown, cause))
    return found
