"""Results as Markdown, for bug reports and job summaries. Foreign text goes only inside code fences."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from harness.core.result import Explanation, Result
from harness.report.subject import is_about_tokenizer
from harness.report.terminal import one_line, printable, render
from harness.report.wording import UNCONFIRMED
from harness.report.wording.reducing import ISSUE_MARK, extent


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def bug_report(result: Result, explanation: Explanation) -> str:
    found = render(replace(result, explanation=None, command="", notes=[]))
    body = [found, *_evidence(explanation), *_versions(result)]
    title = f"### The engines differ at the `{result.stage}` stage"
    if is_about_tokenizer(result):
        title = f"### Both engines depart from the checkpoint's tokenizer.json at the `{result.stage}` stage"
    how = UNCONFIRMED if explanation.reproduced is False else "To reproduce:"
    return "\n\n".join([title, fenced("\n".join(body)), how, fenced(explanation.reproduce, "sh")])


def issue_text(result: Result, name: str, script: str, printed: str) -> str:
    """For maintainers who do not have vllm-parity."""
    assert result.reduced
    claim = script.partition("\n")[0].partition("--repro. ")[2].rstrip(".")
    command = fenced(f"python {shlex.quote(name)}", "sh")
    where = result.explanation if result.location else None
    parts = {
        "What shows it": fenced(f"{one_line(Path(result.model).name)}: {extent(result.reduced)}\n{printed}"),
        "Where": where and fenced("\n".join(_evidence(where))),
        "Versions": fenced("\n".join(_versions(result))),
        "To reproduce": f"{command}\n\n{fenced(script.rstrip(), 'python')}",
    }
    sections = [f"### {title}\n\n{text}" for title, text in parts.items() if text]
    return "\n\n".join([ISSUE_MARK, f"## {claim}", *sections]) + "\n"


def _evidence(explanation: Explanation) -> list[str]:
    return [*map(one_line, [explanation.summary, *(f"- {line}" for line in explanation.evidence)])]


def _versions(result: Result) -> Iterator[str]:
    for side, setup in (("reference", result.reference), ("candidate", result.candidate)):
        if setup:
            packages = ", ".join(f"{name} {version}" for name, version in setup.packages.items())
            yield one_line(f"{side}: {setup.label} on {setup.device}; {packages}")
