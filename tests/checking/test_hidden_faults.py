"""Differences that other cases, a default or a second wrong side could hide, on made-up evidence."""

import math
from dataclasses import replace

import pytest
from made_up import NOISE, REFUSAL, evidence, pair, trace

from harness.compare.pairing import scored_pair
from harness.core.evidence import CaseNoise, Evidence, Pair
from harness.core.request import Request
from harness.core.trace import Logprobs, Trace
from harness.report.worded import result_of

LEVEL = NOISE["bfloat16"]


def with_prompts(*pairs, dtype="float32"):
    requests = [Request.of(prompt_ids=[n], prompt_positions=list(range(10, 42))) for n in range(len(pairs))]
    return replace(evidence([pair(), pair()], dtype), prompts=evidence(pairs, dtype, requests))


def spike(error):
    rows = [*trace(length=31).logprobs.rows(), *trace(error, length=1).logprobs.rows()]
    return pair(logprobs=Logprobs.from_rows(rows))


@pytest.mark.parametrize("count", [0, 23, 199])
def test_a_case_at_three_times_its_noise_differs_among_any_number_of_healthy_ones(count):
    result = result_of(evidence([*[pair(LEVEL)] * count, pair(3 * LEVEL)], "bfloat16"))
    assert (result.stage, [finding.case for finding in result.findings]) == ("model", [count])
    assert result.cases[count].noise == LEVEL


@pytest.mark.parametrize("faulty", [pair(3 * LEVEL), spike(50 * LEVEL)])
def test_a_noisy_healthy_case_widens_no_other_case_s_limit(faulty):
    made = evidence([pair(20 * LEVEL), faulty], "bfloat16")
    made.noise.cases[0] = CaseNoise(20 * LEVEL, 80 * LEVEL, 32)
    assert [case.stage for case in result_of(made).cases] == [None, "model"]


def test_a_short_case_may_stray_further_by_chance():
    made = evidence([*[pair(LEVEL)] * 5, pair(LEVEL, length=2)], "bfloat16")
    made.noise.cases[5] = CaseNoise(LEVEL / 10, LEVEL / 5, 2)
    assert result_of(made)


def test_a_default_allowance_is_not_diluted_either():
    result = result_of(replace(evidence([*[pair()] * 23, pair(0.4)], "bfloat16"), noise=None))
    assert (result.allowance.source, result.stage) == ("default", "model")


@pytest.mark.parametrize("requantised", [False, True])
def test_a_quantised_candidate_is_held_to_the_noise_that_was_measured(requantised):
    result = result_of(evidence([pair(0.034)], quantised=True, requantised=requantised))
    assert (result.stage, result.allowance.source) == ("model", "measured")
    assert ("--max-kl" in str(result)) == requantised


def test_a_difference_in_a_prompt_belongs_to_its_case_and_has_its_place_in_the_prompt(tmp_path):
    with_prompts(pair(), spike(0.5)).save(tmp_path / "evidence")
    result = result_of(Evidence.load(tmp_path / "evidence"))
    [finding] = result.findings
    assert (finding.code, finding.case, finding.position) == ("prompt_logprobs", 1, 41)
    assert [case.verdict for case in result.cases] == ["equivalent", "different"]
    assert (result.figures.worst, result.prompt_figures.worst) == (0, 0.5)
    assert "prompt token 41" in str(result)


@pytest.mark.parametrize("broken", [Trace.failed("SIGSEGV"), trace(logprobs=Logprobs())])
def test_prompt_logprobs_that_break_are_no_pass(broken):
    assert result_of(with_prompts(scored_pair(trace(), broken))).verdict == "error"


def test_prompts_that_were_not_compared_are_named():
    assert not result_of(with_prompts(pair())).notes
    for made in (evidence([pair()]), with_prompts(Pair(trace(), REFUSAL))):
        assert "own tokens were not compared" in result_of(made).notes[0]


@pytest.mark.parametrize(
    ("dispute", "stage"),
    [({"disputed_ids": [[7, 8], [9]]}, "prompt"), ({"disputed_text": ["a", "b"]}, "text")],
)
def test_sides_that_agree_against_tokenizer_json_differ_unless_the_checkpoint_asks_for_that(dispute, stage):
    pairs = [scored_pair(trace(**dispute), trace())]
    assert (result_of(evidence(pairs)).stage, "tokenizer.json" in str(result_of(evidence(pairs)))) == (
        stage,
        True,
    )
    asked = result_of(evidence(pairs, overrides_tokenizer=True))
    assert (asked.verdict, "tokenizer.json" in asked.notes[0]) == ("equivalent", True)


@pytest.mark.parametrize(
    ("other", "dtype", "verdict"),
    [
        (pair(LEVEL), "bfloat16", "equivalent"),
        (spike(3.0), "bfloat16", "error"),
        (spike(3.0), "float32", "different"),
        (spike(math.nan), "bfloat16", "different"),
        (pair(text="b"), "bfloat16", "different"),
        (pair(30 * LEVEL), "bfloat16", "different"),
    ],
)
def test_what_a_changed_route_could_explain_has_no_verdict(other, dtype, verdict):
    result = result_of(evidence([other] * 3, dtype, has_experts=True))
    assert (result.verdict, "mixture of experts" in str(result)) == (verdict, verdict == "error")


def test_an_allowance_that_changed_routes_widened_earns_no_pass():
    made = evidence([pair(LEVEL)] * 3, "bfloat16", has_experts=True)
    made.noise.cases[0] = CaseNoise(2 * LEVEL, 3.0, 32)
    assert "other experts" in result_of(made).errors[0]


def test_a_changed_route_does_not_take_the_blame_for_a_later_stage():
    result = result_of(
        evidence([pair(LEVEL), spike(3.0), pair(LEVEL, text="b")], "bfloat16", has_experts=True)
    )
    assert (result.verdict, result.stage) == ("different", "text")
