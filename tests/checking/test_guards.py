"""Agreement that would prove nothing is an error. Each guard is tried on both sides of its limit."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import REFUSAL, evidence, pair, refused, seeded, trace

from harness.compare.guards import FEWEST_POSITIONS, responds
from harness.compare.pairing import scored_pair
from harness.core.evidence import CaseNoise, Noise
from harness.core.request import Request
from harness.report.worded import result_of

WITH_IMAGE = Request(prompt="<image>", images=["a.png"])


def objection(made):
    result = result_of(made)
    assert result.verdict == ("error" if result.errors else "equivalent")
    return "".join(result.errors)


@pytest.mark.parametrize("method", ["greedy", "inputs only"])
def test_something_must_be_compared(method):
    assert "no cases" in objection(evidence([], method=method))
    assert "refuse every case (too wide)" in objection(evidence([refused()] * 2, method=method))
    requests = [Request(prompt="a"), WITH_IMAGE]
    assert "every image or clip" in objection(evidence([pair(), refused()], requests=requests, method=method))


@seeded
@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.sampled_from(["float32", "bfloat16"]))
def test_enough_positions_must_be_compared(lengths, dtype):
    words = objection(evidence([pair(length=length) for length in lengths], dtype))
    assert ("Too few positions" in words) == (sum(lengths) < FEWEST_POSITIONS[dtype])


def test_repeats_and_steered_outputs_add_no_positions():
    for request in (Request.of(prompt="a"), Request.of(prompt="b", allowed_ids=[1])):
        made = evidence([pair(length=2)] * 5, requests=[Request(prompt="a"), *[request] * 4])
        assert "Too few positions to judge: 2" in objection(made)


@pytest.mark.parametrize(("noise", "objects"), [(0.5, False), (0.6, True)])
def test_the_measured_allowance_must_be_narrow_enough_to_see_a_fault(noise, objects):
    made = replace(evidence([pair()], "bfloat16"), noise=Noise("bfloat16", {0: CaseNoise(noise, 2.0, 32)}))
    assert ("would hide even a lost layer" in objection(made)) == objects


@pytest.mark.parametrize(("above_uniform", "objects"), [(1.4, True), (1.6, False)])
def test_the_logits_must_not_be_flat(above_uniform, objects):
    flat = trace(best=above_uniform - math.log(1000))
    assert ("logits are flat" in objection(evidence([scored_pair(flat, flat)]))) == objects


@pytest.mark.parametrize(
    ("probe", "words"),
    [
        (None, "did not show"),
        ((trace(), trace(5e-4)), "does not depend on the image"),
        ((trace(), REFUSAL), "does not depend on the image"),
        ((trace(), trace(math.nan)), "does not depend on the image"),
    ],
)
def test_the_reference_must_respond_to_the_image(probe, words):
    made = evidence([pair()], requests=[WITH_IMAGE])
    assert words in objection(replace(made, media_probe=probe))
    assert not objection(replace(made, media_probe=(trace(), trace(2e-3))))
    assert not objection(evidence([pair()], requests=[WITH_IMAGE], probes_media=False))


@seeded
@given(st.floats(-10, 0))
def test_a_trace_never_responds_to_itself(best):
    assert not responds(trace(best=best), trace(best=best))


def test_a_difference_stands_however_little_was_compared():
    assert result_of(evidence([pair(0.5, length=1)])).verdict == "different"


def test_most_cases_must_be_compared():
    assert "refuse 19 of 20 cases" in objection(evidence([pair(), *[refused()] * 19]))
    requests = [Request(prompt=text) for text in "abcd"] + [WITH_IMAGE] * 3
    made = evidence([*[pair()] * 5, refused(), refused()], requests=requests, probes_media=False)
    assert "refuse 2 of 3 cases" in objection(made)


@pytest.mark.parametrize(
    ("stop", "dtype", "prompt", "is_enough"),
    [
        ("stop string", "float32", pair(length=40), True),
        ("stop string", "float32", refused(), False),
        ("stop string", "bfloat16", pair(length=40), False),
        ("end token", "float32", pair(length=40), False),
        ("length", "float32", pair(length=40), False),
    ],
)
def test_prompt_positions_count_only_for_an_output_that_a_stop_string_ended(stop, dtype, prompt, is_enough):
    short = evidence([scored_pair(*[trace(length=2, stop=stop)] * 2)], dtype)
    prompts = evidence([prompt], dtype, [Request.of(prompt="prompt 0", prompt_positions=list(range(1, 41)))])
    assert ("Too few positions" not in objection(replace(short, prompts=prompts))) == is_enough
