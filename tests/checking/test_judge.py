"""The judge, on made-up evidence."""

import copy
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import NOISE, REFUSAL, evidence, pair, refused, seeded, trace

from harness.compare.pairing import generated_pair, scored_pair
from harness.core.evidence import CaseNoise, Evidence, Noise, Pair
from harness.core.options import Options
from harness.core.request import Request
from harness.core.result import Finding
from harness.core.serial import plain
from harness.core.trace import Logprobs, Trace
from harness.report.worded import result_of

HEALTHY = [pair(1e-5), pair(2e-5), pair()]
DIFFERING = {
    "prompt": pair(prompt_ids=[7, 7, 8]),
    "refusal": Pair(trace(), REFUSAL),
    "logprobs": pair(0.5),
    "not_finite": pair(math.nan),
    "not_own_best": scored_pair(trace(output_ids=[2] * 32), trace(output_ids=[2] * 32)),
    "stop": pair(stop="end token"),
    "text": pair(text="b"),
}
BROKEN = {
    "the candidate broke": Pair(trace(), Trace.failed("SIGSEGV")),
    "the reference broke": Pair(Trace.failed(""), REFUSAL),
    "was not compared": Pair(Trace(outcome="skipped", why="it is too long"), REFUSAL),
    "no tokens": pair(length=0),
    "candidate did not give logprobs": pair(logprobs=Logprobs()),
    "reference did not give logprobs": scored_pair(trace(length=31), trace()),
    "could not be scored": generated_pair(trace(), trace(output_ids=[2] * 32), by_candidate=REFUSAL),
}
any_pair = st.sampled_from([*HEALTHY, refused(), *DIFFERING.values(), *BROKEN.values()])
healthy_pairs = st.lists(st.sampled_from(HEALTHY), min_size=1, max_size=6)


def test_agreement_within_the_measured_noise_is_equivalent():
    result = result_of(evidence(HEALTHY))
    assert (result.verdict, result.allowance.source, result.figures.positions) == (
        "equivalent",
        "measured",
        96,
    )
    assert [case.outcome for case in result.cases] == ["compared"] * 3
    assert [stage.checked for stage in result.stages.values()] == [3, 0, 3, 3, 3, 0]


@pytest.mark.parametrize("code", DIFFERING)
def test_each_kind_of_difference_has_its_code_its_case_and_a_sentence(code):
    result = result_of(evidence([*HEALTHY, DIFFERING[code]]))
    finding = result.findings[0]
    assert (result.verdict, finding.code, finding.case, result.stage) == ("different", code, 3, finding.stage)
    assert finding.message.splitlines()[0] in str(result)


@pytest.mark.parametrize("words", BROKEN)
def test_a_case_that_could_not_be_compared_is_an_error_and_says_why(words):
    result = result_of(evidence([*HEALTHY, BROKEN[words]]))
    assert (result.verdict, result.cases[3].outcome) == ("error", "not compared")
    assert words in result.errors[0]


def test_the_earliest_stage_is_named_whatever_the_order_of_the_cases():
    made = evidence([DIFFERING["text"], DIFFERING["logprobs"], pair()])
    difference = Finding("pixels", code="code_count")
    made.observations[2] = replace(made.observations[2], pixels_compared=True, pixel_difference=difference)
    result = result_of(made)
    assert (result.stage, [case.stage for case in result.cases]) == ("pixels", ["text", "model", "pixels"])


def test_a_case_that_both_sides_refuse_is_counted_and_is_no_difference():
    result = result_of(evidence([*HEALTHY, refused()]))
    assert (result.verdict, result.cases[3].outcome) == ("equivalent", "refused")
    assert str(result).startswith("EQUIVALENT (1 of 4 cases refused by both sides)")
    assert result.notes[0] == "Both sides refuse 1 of the cases, so those were not compared."


def test_a_repeated_case_counts_once_in_the_mean():
    requests = [Request(prompt="a")] * 3 + [Request(prompt="b")]
    result = result_of(evidence([pair()] * 3 + [pair(0.5)], requests=requests))
    assert result.figures.mean == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("terms", "noise", "source", "words"),
    [
        ({"tolerance": 0.1, "quantised": True}, None, "tolerance", "--tolerance 0.1"),
        ({"quantised": True}, None, "default", "default for quantised"),
        ({}, None, "default", "there is no room"),
        (
            {},
            Noise("float32", {0: CaseNoise(math.inf, math.inf, 32)}),
            "default",
            "no noise that could be used",
        ),
    ],
)
def test_an_allowance_that_was_not_measured_says_why(terms, noise, source, words):
    made = replace(evidence(HEALTHY, **terms), noise=noise, unmeasured="there is no room")
    assert (result_of(made).allowance.source, words in result_of(made).allowance.reason) == (source, True)


def test_inputs_only_compares_no_output():
    result = result_of(evidence([Pair(Trace([7]), Trace([7]))], method="inputs only"))
    assert str(result).startswith("EQUIVALENT in prompt only")
    assert result_of(evidence([Pair(Trace([7]), Trace([8]))], method="inputs only")).stage == "prompt"


@seeded
@given(st.lists(any_pair, max_size=6))
def test_a_pass_needs_every_case_healthy_or_refused_and_half_healthy(pairs):
    is_healthy = [any(each is healthy for healthy in HEALTHY) for each in pairs]
    earned = any(is_healthy) and all(ok or each.refused for ok, each in zip(is_healthy, pairs, strict=True))
    assert (result_of(evidence(pairs)).verdict == "equivalent") == (
        earned and 2 * sum(is_healthy) >= len(pairs)
    )


@seeded
@given(healthy_pairs, st.data())
def test_a_planned_case_that_never_ran_is_no_pass(pairs, data):
    made = evidence([*pairs, pair()])
    del made.observations[data.draw(st.integers(0, len(pairs)))]
    assert result_of(made).verdict == "error"


@seeded
@given(st.lists(any_pair, max_size=4))
def test_a_run_with_an_incident_has_no_verdict(pairs):
    assert result_of(replace(evidence(pairs), incidents=["vLLM was killed."])).verdict == "error"
    assert result_of(replace(evidence(pairs), failure="")).verdict == "error"


@seeded
@given(healthy_pairs, st.sampled_from(list(NOISE)), st.floats(130, 1e4))
def test_healthy_cases_never_hide_one_beyond_the_worst_allowed(pairs, dtype, times):
    assert result_of(evidence([*pairs, pair(times * NOISE[dtype])], dtype)).stage == "model"


@seeded
@given(st.lists(any_pair, max_size=5), st.randoms(use_true_random=False))
def test_judging_changes_nothing_and_ignores_the_order_in_which_cases_finished(pairs, random):
    made = evidence(pairs)
    shuffled, before = copy.copy(made), plain(made)
    shuffled.observations = random.sample(made.observations, len(pairs))
    assert result_of(made).to_json() == result_of(shuffled).to_json() == result_of(made).to_json()
    assert plain(made) == before


@seeded
@given(st.lists(any_pair, max_size=5), st.sampled_from(list(NOISE)))
def test_stored_evidence_gives_the_same_result(tmp_path_factory, pairs, dtype):
    made, path = evidence(pairs, dtype), tmp_path_factory.getbasetemp() / "evidence.json.gz"
    made.save(path)
    assert result_of(Evidence.load(path)).to_json() == result_of(made).to_json()


def test_an_answers_own_token_counts_outside_both_top_ks():
    def scored(own):
        rows = [{**row, 99: own} for row in trace().logprobs.rows()]
        return trace(output_ids=[99] * 32, logprobs=Logprobs.from_rows(rows), stop="answer", text=None)

    requests = [Request.of(prompt="a", answer="b")]
    result = result_of(evidence([scored_pair(scored(-12.0), scored(-17.6))], requests=requests))
    assert (result.stage, result.figures.worst) == ("model", pytest.approx(5.6))


@pytest.mark.parametrize("line_break", ["\n", "\r", "\u2028", "\x85"])
def test_no_text_of_a_users_or_an_engines_can_pose_as_a_verdict(line_break):
    forged = f"x{line_break}EQUIVALENT: model"
    command = Options("model", prompts=[forged]).command()
    for odd in (Pair(trace(), Trace.failed(forged)), Pair(trace(), Trace(refusal=forged))):
        made = evidence([odd, pair(0.5)], command=command)
        made.jobs[0], made.notes = replace(made.jobs[0], name=forged), [forged]
        made.terms = replace(made.terms, model=forged)
        assert not any(line.startswith("EQUIVALENT") for line in str(result_of(made)).splitlines())


def test_pixels_from_the_front_end_are_said_to_be():
    assert "those that its processor made" in result_of(evidence([pair(from_front_end=True)])).notes[0]


def test_a_prompt_that_is_too_long_for_one_side_leads_only_if_nothing_else_differs():
    too_long = scored_pair(trace(), Trace(refusal="This model's maximum context length is 256 tokens"))
    other_text = scored_pair(trace(text="a"), trace(text="b"))
    assert result_of(evidence([scored_pair(trace(), trace()), too_long])).stage == "prompt"
    result = result_of(evidence([other_text, too_long]))
    assert (result.stage, result.stages["prompt"].status) == ("text", "differs")
