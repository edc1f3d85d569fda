"""A result as the terminal shows it."""

import subprocess
from dataclasses import replace

import pytest
from report_samples import explained

from harness.compare.inputs import prompt_finding
from harness.compare.outputs import text_finding
from harness.core.options import Options, retyped
from harness.core.result import Finding, Location, Setup, StageSummary
from harness.report.markdown import bug_report
from harness.report.terminal import headline, render
from harness.report.wording import in_words, side_names


@pytest.mark.parametrize(
    ("location", "words"),
    [
        (Location("decoder", 17, "mlp"), "decoder layer 17, MLP"),
        (Location("decoder", 0, "attention", "q_proj"), "decoder layer 0, attention, q_proj"),
        (Location("decoder", 3, "mixer"), "decoder layer 3, mixer"),
        (Location("vision"), "vision tower"),
        (Location("head"), "head"),
    ],
)
def test_the_location_is_in_the_first_line(location, words):
    assert headline(replace(explained(), location=location)).startswith(
        f"DIFFERENT at stage model, {words}: org/my-model, vllm 0.32.0 against transformers 5.19.0"
    )


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (Setup("transformers", "5.19.0"), "transformers -18.13, vllm -8.16"),
        (Setup("vllm", "0.28.0"), "vllm 0.28.0 -18.13, vllm 0.32.0 -8.16"),
        (Setup("vllm", "0.32.0", recorded=True), "recorded vllm 0.32.0 -18.13, vllm 0.32.0 -8.16"),
        (Setup("vllm", "0.32.0"), "reference -18.13, candidate -8.16"),
    ],
)
def test_a_pair_of_values_says_which_side_is_which(reference, words):
    facts = {"token": 1, "reference": (-18.13, True), "candidate": (-8.16, True)}
    finding = Finding("model", position=7, size=9.97, code="logprobs", facts=facts)
    names = side_names(replace(explained(), reference=reference))
    assert in_words(finding, {1: " red"}, names).message == f"token 7 ' red': {words}"


def test_prompts_and_texts_are_quoted_with_their_difference_in_brackets():
    names, tokens = ("transformers", "vllm"), {1: "<s>", 2: "Hi", 3: "\ufffd"}
    assert in_words(prompt_finding([1, 2], [1, 3, 2]), tokens, names).message.splitlines()[1:] == [
        "transformers: '<s>' [] 'Hi'",
        "vllm:         '<s>' ['<3>'] 'Hi'",
    ]
    assert in_words(text_finding("a\nb", "a \nb"), {}, names).message.splitlines()[1:] == [
        "transformers: 'a[]\\nb'",
        "vllm:         'a[ ]\\nb'",
    ]


def test_text_same_beside_a_difference_says_what_it_means():
    result = explained()
    result.stages["text"] = StageSummary("same", 7, detail="7 of 7 cases")
    assert "7 of 7 cases (this means only that the same ids decode alike)" in render(result)
    assert "decode alike" not in render(replace(result, verdict="equivalent", stage=None))


def test_both_outputs_are_shown_from_just_before_they_part():
    result, start = explained(), "Once upon a time. " * 20
    case = result.cases[5]
    case.reference_own_text, case.candidate_text = f"{start}A red sign", f"{start}A large\nsign\x1b[2J"
    lines = [line.strip() for line in render(result).splitlines()]
    assert "transformers would write: '...me. Once upon a time. A red sign'" in lines
    assert "vllm wrote:               '...me. Once upon a time. A large\\nsign\\x1b[2J'" in lines
    case.reference_own_text = case.candidate_text = "A sign"
    assert "transformers would write the same: 'A sign'" in render(result)


def test_an_explained_result_is_printed_once():
    result = explained()
    result.explanation.bug_report = bug_report(result, result.explanation)
    for words in ("DIFFERENT", result.explanation.summary, result.explanation.reproduce):
        assert (render(result).count(words), result.explanation.bug_report.count(words)) == (1, 1)


def test_a_command_that_was_not_seen_to_reproduce_says_so():
    result = explained()
    assert "was not seen" not in render(result)
    result.explanation.reproduced = False
    assert "was not seen" in render(result)
    assert "was not seen" in bug_report(result, result.explanation)


def test_the_printed_command_gives_a_shell_the_very_prompts():
    prompts = ["a\tb", "zero\u200bwidth\u202e", "it's \\t $HOME `x`\n", "-h", "", "é\u00a0\ufe0f"]
    result = explained()
    result.explanation.reproduce = Options("m", prompts=prompts, size_factors=[1]).command()
    [line] = (line for line in render(result).splitlines() if line.startswith("Reproduce: "))
    script = line.replace("Reproduce: vllm-parity check m", r"printf '%s\0'")
    assert subprocess.check_output(["bash", "-c", script]).decode().split("\0")[1::2] == [*prompts, "1"]


def test_retyping_keeps_what_a_command_can_say_and_loses_the_rest():
    options = Options(
        "m",
        prompts=["--seed", "a\tb"],
        size_factors=[],
        seed=0,
        top_p=0.9,
        raw_prompts=True,
        engine_args={"hf_token": "s3cret", "max_model_len": 8192, "name": "1"},
    )
    assert retyped(options) == options
    assert retyped(replace(options, sanitizer=str, images=[object()], candidate=object())) == options
    assert retyped(Options("m", prompts=["a\0b"])).prompts == ("a",)
