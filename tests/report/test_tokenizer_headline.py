"""Where the engines agree and tokenizer.json does not, no view may set one engine against the other."""

import pytest

from harness.core.result import Explanation, Finding, Result, Setup, StageSummary
from harness.report.html import render_html
from harness.report.markdown import bug_report
from harness.report.terminal import headline, render


def result(*findings):
    found = Result("m", "different", findings[0].stage, findings=[*findings])
    found.stages |= {finding.stage: StageSummary("differs", 1, 1) for finding in findings}
    found.candidate, found.reference = Setup("vllm", "1"), Setup("transformers", "2")
    return found


@pytest.mark.parametrize(("stage", "code"), [("prompt", "tokenizer_ids"), ("text", "tokenizer_text")])
@pytest.mark.parametrize(
    "view", [headline, lambda r: render_html([r]), lambda r: bug_report(r, Explanation())]
)
def test_each_view_names_the_file(stage, code, view):
    shown = view(result(Finding(stage, "they part", code=code)))
    assert (
        "its tokenizer.json against both engines (vllm 1 and transformers 2 agree with each other)" in shown
    )
    assert not any(words in shown for words in ("against transformers", "The engines differ"))


def test_a_difference_between_the_engines_is_not_hidden_behind_it():
    found = result(Finding("prompt", "ids", code="tokenizer_ids"), Finding("text", "upper case", code="text"))
    assert "differ from each other at stage text" in headline(found)
    assert "upper case" in render(found)


def test_at_the_same_stage_the_engines_come_first():
    found = result(Finding("prompt", "ids", code="tokenizer_ids"), Finding("prompt", "a BOS", code="prompt"))
    assert "vllm 1 against transformers 2" in headline(found)
