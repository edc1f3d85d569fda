"""Prompts that differ are shown as text, and a cause is named only where the evidence shows it."""

from dataclasses import replace

import pytest
from checking.made_up import evidence, trace
from made_up_checkpoints import TEMPLATE, write_checkpoint
from playwright.sync_api import expect

from harness.checking.prompts import PromptReader
from harness.checkpoints.checkpoint import Checkpoint
from harness.compare.pairing import scored_pair
from harness.core.options import Options
from harness.core.request import Request
from harness.engines.base import Side
from harness.engines.hf.engine import HfEngine
from harness.engines.vllm.engine import VllmEngine
from harness.families import family_for
from harness.known.symptoms import content
from harness.report.secrets import hide_in_result
from harness.report.worded import result_of

CHAT = Request(messages=[{"role": "user", "content": [{"type": "text", "text": "Hi"}]}])
OTHER = {"template": TEMPLATE + "!"}


@pytest.fixture
def judged(tmp_path):
    def judge(texts, request=CHAT, engine=None, engine_args=None, as_text=True, **candidate):
        folders = write_checkpoint(tmp_path / "a"), write_checkpoint(tmp_path / "b", **candidate)
        families = [family_for(Checkpoint(folder.name, folder)) for folder in folders]
        sides = (
            Side(HfEngine(), families[0], "float32"),
            Side(engine or VllmEngine(), families[1], "float32", engine_args or {}),
        )
        ids = [side.checkpoint.tokenizer.encode(text).ids for side, text in zip(sides, texts, strict=True)]
        found = evidence([scored_pair(*(trace(prompt_ids=own) for own in ids))], requests=[request])
        if as_text:
            found.observations = [PromptReader(*sides).read(found.observations[0])]
        return result_of(found)

    return judge


@pytest.mark.parametrize(
    ("texts", "given", "cause"),
    [
        (("user: Hi", "USER: Hi"), OTHER, "The chat template: the sides have different ones"),
        (("user: Hi", "user:  Hi"), {}, "The chat template: both sides have the same one"),
        (("a", "b"), {"engine_args": {"chat_template": "b"}}, "The chat template: the sides have different"),
        (("a", "b"), {"engine": VllmEngine("0.28.0")}, "The prompts differ as text"),
        (("a", "b"), {"engine_args": {"tokenizer": "other"}}, "The prompts differ as text"),
        (("a", "b"), {"lowers": True, **OTHER}, "The prompts differ as text"),
        (("Hi", "Hi"), {"merges": [("H", "i")], **OTHER}, "The tokenizer: both prompts read alike"),
        (("Hi", "Hi"), {"lowers": True, **OTHER}, "The tokenizer: the sides' tokenizer.json differ"),
        (("Hi", "Hi</s>"), OTHER, "A special token: the prompts differ only in '</s>'"),
        (("<s>Hi", "<s><s>Hi"), {}, "A doubled BOS"),
        (("a", "b"), {"request": Request(prompt="a")}, None),
        (("a", "a</s>"), {"request": replace(CHAT, images=["a.png"])}, None),
        (("a", "b"), {"request": replace(CHAT, length=9)}, None),
    ],
)
def test_the_cause_is_named_only_as_far_as_it_shows(judged, texts, given, cause):
    causes = judged(texts, **given).findings[0].causes
    assert [said[: len(cause or "")] for said in causes] == ([cause] if cause else [])


def test_both_prompts_are_text_in_the_terminal_and_on_the_page(judged, show):
    result = judged(("<b>é日本\nuser: Hi", "<b>é日本\nUSER: Hi"), **OTHER)
    assert "vllm reads:         '<b>é日本\\n[USER]: Hi'" in str(result)
    page = show(result)
    for place in (".lead", ".card .findings", ".detail"):
        shown = page.locator(f"{place} .prompts")
        expect(shown.locator("dd")).to_have_text(["<b>é日本\nuser: Hi", "<b>é日本\nUSER: Hi"])
        expect(shown.locator("mark")).to_have_text(["user", "USER"])
    page = show(judged(("Hi", "Hi"), merges=[("H", "i")]))
    expect(page.locator(".detail .prompts > *")).to_have_text(["both", "Hi"])
    expect(page.locator(".prompts mark")).to_have_count(0)


def test_long_prompts_and_runs_of_placeholders_are_cut_around_the_difference(judged):
    texts = [f"{'ab' * 2000}{word}{'</s>' * count}" for word, count in (("x", 50), ("y", 51))]
    before, inside, after = judged(texts).findings[0].prompts["vllm"]
    assert (before[:3], len(before) < 1000, inside + after) == ("...", True, "y</s>×51")


def test_the_text_shows_no_secret_and_does_not_change_what_known_compares(judged):
    secret = "hunter2-is-a-long-secret"
    texts = (f"a {secret}", f"b {secret}")
    result = judged(texts)
    assert content(result.findings[0]) == content(judged(texts, as_text=False).findings[0])
    hide_in_result(result, Options("model", template_args={"api_key": secret}))
    assert result.findings[0].prompts["vllm"] == ("", "b", " [hidden]")
    assert "hunter2" not in str(result)


@pytest.mark.parametrize(
    ("stop", "ends", "cause"),
    [
        ("end token", [1, 2], "The end tokens differ: only vllm has '.' (id 1). That is the tokenizer's"),
        ("length", [1, 2], "The end tokens differ: only vllm has '.' (id 1). That is the tokenizer's"),
        ("length", [], "The end tokens differ: only transformers has '</s>' (id 2)."),
        ("end token", [2, 3], ""),
        ("stop string", [1, 2], ""),
        ("end token", None, ""),
    ],
)
def test_an_end_token_that_one_side_lacks_stands_under_its_finding(stop, ends, cause):
    reference = trace(stop="length" if stop == "length" else "unfinished")
    found = evidence([scored_pair(reference, trace(stop=stop))])
    found.tokens, found.unlisted_end_tokens = {1: ".", 2: "</s>"}, [1]
    found.reference.settings["end tokens"] = [2]
    found.candidate.settings |= {} if ends is None else {"end tokens": ends}
    [finding] = result_of(found).findings
    assert " ".join(finding.causes)[: len(cause) or None] == cause
