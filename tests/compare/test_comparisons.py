"""The pure functions from traces to findings."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.compare.inputs import code_finding, pixel_finding, prompt_finding
from harness.compare.noise import measured_allowance
from harness.compare.outputs import sampling_finding, text_finding
from harness.compare.pairing import generated_pair, scored_pair
from harness.compare.values import measure
from harness.core.evidence import CaseNoise, Noise
from harness.core.request import Request, pad_prompt
from harness.core.result import Allowance
from harness.core.trace import Logprobs, Trace
from harness.report.wording import in_words

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
LOOSE = Allowance(0.1, 0.5, "default", "")


def errors(reference, candidate, k=2):
    return measure(Logprobs.from_rows(reference), Logprobs.from_rows(candidate), k)


def trace(tokens, rows, stop="length", text=""):
    return Trace(
        [0], output_ids=tokens, logprobs=Logprobs.from_rows(rows), stop=stop, stop_at=len(tokens), text=text
    )


@quick
@given(st.lists(st.tuples(st.floats(-20, 0), st.floats(-20, 0)), min_size=4, max_size=12))
def test_an_error_from_two_top_ks_never_exceeds_the_true_one(pairs):
    full = [dict(enumerate(side)) for side in zip(*pairs, strict=True)]
    tops = [dict(sorted(row.items(), key=lambda item: -item[1])[:3]) for row in full]
    assert errors([tops[0]], [tops[1]], 3).worst <= max(abs(a - b) for a, b in pairs) + 1e-5
    assert errors([tops[0]], [tops[0]], 3).worst == 0


def test_a_token_that_the_candidate_lost_from_its_top_k_counts():
    assert errors([{1: -0.5, 2: -3.0, 3: -4.0}], [{2: -3.0, 3: -4.0}]).worst == 3.5


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_is_an_infinite_error_even_on_both_sides(value):
    good, bad = {1: -1.0, 2: -2.0}, {1: -1.0, 2: value}
    for sides in ((good, bad), (bad, good), (bad, bad)):
        assert errors([sides[0]], [sides[1]]).worst == math.inf


def test_a_near_tie_that_flips_is_no_fault_but_a_penalty_of_the_same_size_is():
    reference = trace([2], [{1: -1.0, 2: -1.05}])
    flipped, penalised = trace([2], [{2: -1.0, 1: -1.05}]), reference
    assert sampling_finding(scored_pair(reference, flipped), Request(), LOOSE) is None
    assert sampling_finding(scored_pair(reference, penalised), Request(), LOOSE).code == "not_own_best"


def test_stopping_for_another_reason_is_a_finding():
    one = trace([1], [{1: -1.0}])
    finding = sampling_finding(scored_pair(replace(one, stop="end token"), one), Request(), LOOSE)
    words = in_words(finding, {1: "</s>"}).message
    assert "reference stops after 1 token, at the end token '</s>', id 1" in words


def test_past_a_parting_the_scored_rows_take_over_from_the_decoded_ones():
    reference = trace([1, 2, 3], [{1: -1.0}, {2: -1.0}, {3: -1.0}])
    candidate = trace([1, 9, 9], [{1: -2.0}, {9: -2.0}, {9: -2.0}])
    scored = trace([1, 2, 3], [{1: -3.0}, {2: -3.0}, {3: -3.0}])
    pair = generated_pair(reference, candidate, by_candidate=scored)
    assert (pair.tokens, pair.candidate_rows.rows()) == ([1, 2, 3], [{1: -2.0}, {9: -2.0}, {3: -3.0}])
    assert generated_pair(reference, candidate).tokens == [1, 2]


def test_text_differs_by_a_space_but_not_by_an_unfinished_character():
    assert text_finding("a b", "a  b")
    assert text_finding("a\ufffdb", "ab")
    assert text_finding("ab\ufffd", "ab") is None


def test_a_doubled_bos_is_named_on_whichever_side_has_it():
    def causes(reference, candidate):
        return in_words(prompt_finding(reference, candidate), {1: "<s>"}).causes

    assert "doubled BOS: the candidate's prompt has one more '<s>'" in causes([1, 5], [1, 1, 5])[0]
    assert "doubled BOS: the reference's" in causes([1, 1, 5], [1, 5])[0]
    assert causes([1, 5], [1, 6]) == []


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_pixels_may_be_padded_and_cast_but_not_changed(dtype):
    tiles = np.random.default_rng(0).uniform(-0.4, 0.4, (2, 3, 4, 4)).astype(np.float32)
    padded = np.concatenate([tiles, np.zeros_like(tiles)])[None]
    cast = tiles if dtype == "float32" else tiles.astype(np.float16).astype(np.float32)
    assert pixel_finding([padded], list(cast[:, None]), ["float32", dtype]) is None
    assert (
        "reference 2x3x4x4, candidate 1x3x4x4"
        in in_words(pixel_finding([tiles], [tiles[:1]], ["float32", dtype]), {}).message
    )
    for change in (1 / 255, math.nan):
        changed = cast.copy()
        changed[1, 2, 3, 3] += change
        assert in_words(pixel_finding([tiles], [changed], ["float32", dtype]), {}).message.startswith(
            "1 of 96"
        )


def test_differing_codes_are_named_by_row_and_column():
    ours = list(range(16))
    theirs = [0 if code in (1, 14) else code for code in ours]
    assert in_words(code_finding([ours], [theirs]), {}).message.endswith("(0, 1), (3, 2)")
    assert code_finding([ours], [ours]) is None


def allowance_for(ratios):
    noise = Noise("bfloat16", {index: CaseNoise(0.05, 0.3, 32) for index in range(len(ratios))})
    cases = [errors([{1: -1.0}] * 32, [{1: -1.0 - 0.05 * ratio}] * 32, 1) for ratio in ratios]
    return measured_allowance(noise, dict(enumerate(cases)), both_noisy=False)


@quick
@given(st.lists(st.floats(0.5, 30), min_size=6, max_size=20))
def test_a_fault_cannot_widen_its_own_allowance_to_one_and_a_half_times_the_noise(ratios):
    assert 1.15 * 0.05 < allowance_for(ratios).mean < 1.5 * 0.05


def test_fewer_cases_are_less_certain():
    assert allowance_for([1]).mean > allowance_for([1] * 4).mean > allowance_for([1] * 16).mean


def test_noise_that_overflowed_is_not_used():
    assert not Noise("float16", {0: CaseNoise(math.inf, math.inf, 32)}).usable


@quick
@given(st.lists(st.integers(0, 99), min_size=3, max_size=30), st.integers(1, 200))
def test_a_padded_prompt_has_its_length_and_keeps_its_ends(ids, length):
    padded = pad_prompt(ids, length)
    assert (len(padded), padded[0], padded[-1]) == (max(length, len(ids)), ids[0], ids[-1])


def test_the_same_values_in_another_shape_differ():
    tile = np.random.default_rng(0).uniform(0.1, 1, (1, 3, 4, 6)).astype(np.float32)
    assert pixel_finding([tile], [tile.reshape(1, 3, 6, 4)], ["float32"] * 2).code == "pixel_shapes"
    assert pixel_finding([tile.reshape(6, 12)], [tile.reshape(12, 6)], ["float32"] * 2).code == "pixel_shapes"
    assert pixel_finding([tile.reshape(6, 12)], list(tile.reshape(2, 3, 12)), ["float32"] * 2) is None
