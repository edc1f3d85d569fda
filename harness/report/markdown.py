"""Results as Markdown, for bug reports and job summaries. Foreign text goes only inside code fences."""

from __future__ import annotations

import re
from dataclasses import replace

from harness.core.result import Explanation, Result
from harness.report.subject import is_about_tokenizer
from harness.report.terminal import one_line, printable, render
from harness.report.wording import UNCONFIRMED


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def bug_report(result: Result, explanation: Explanation) -> str:
    found = render(replace(result, explanation=None, command="", notes=[]))
    setups = [
        f"{side}: {setup.label} on {setup.device}; {', '.join(f'{k} {v}' for k, v in setup.packages.items())}"
        for side, setup in (("reference", result.reference), ("candidate", result.candidate))
        if setup
    ]
    body = [found, *map(one_line, [explanation.summary, *(f"- {e}" for e in explanation.evidence), *setups])]
    title = f"### The engines differ at the `{result.stage}` stage"
    if is_about_tokenizer(result):
        title = f"### Both engines depart from the checkpoint's tokenizer.json at the `{result.stage}` stage"
    how = UNCONFIRMED if explanation.reproduced is False else "To reproduce:"
    return "\n\n".join([title, fenced("\n".join(body)), how, fenced(explanation.reproduce, "sh")])
