"""Quotes two prompts that differ as text."""

from __future__ import annotations

from dataclasses import replace

from harness.core.result import Finding
from harness.core.trace import around_difference
from harness.report.wording import aligned

IN_MESSAGE, KEPT = 24, 600
"""Characters before and after the difference. The difference itself may have twice as many."""


def with_prompts(finding: Finding, names: tuple[str, str]) -> Finding:
    """For a finding that is in words already."""
    if not (texts := finding.facts.get("texts")):
        return finding
    if texts[0] == texts[1]:
        return replace(finding, prompts={"both": (_without_middle(texts[0], KEPT), "", "")})
    parts = dict(zip(names, around_difference(*texts), strict=True))
    lines = aligned(
        {f"{name} reads:": repr("{}[{}]{}".format(*_cut(*own, IN_MESSAGE))) for name, own in parts.items()}
    )
    prompts = {name: _cut(*own, KEPT) for name, own in parts.items()}
    return replace(finding, message="\n".join([finding.message, *lines]), prompts=prompts)


def _cut(before: str, inside: str, after: str, kept: int) -> tuple[str, str, str]:
    return (
        "..." * (len(before) > kept) + before[-kept:],
        _without_middle(inside, kept),
        after[:kept] + "..." * (len(after) > kept),
    )


def _without_middle(text: str, kept: int) -> str:
    return text if len(text) <= 2 * kept else f"{text[:kept]}...{text[-kept:]}"
