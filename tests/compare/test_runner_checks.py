"""`check_logprobs_close` and `check_outputs_equal`."""

import math

import pytest

from harness import check_logprobs_close, check_outputs_equal

pytestmark = pytest.mark.filterwarnings("error")
ROW = {1: -1.0, 2: -1.1}


def close(one, other, **options):
    check_logprobs_close(outputs_0_lst=[one], outputs_1_lst=[other], name_0="a", name_1="b", **options)


def test_outputs_may_part_within_the_top_k_and_are_not_compared_after():
    with pytest.warns(UserWarning, match="part at token 1"):
        close(([1, 1, 7], "x", [ROW, ROW, {7: 0.0}]), ([1, 2, 8], "y", [ROW, ROW, {8: 0.0}]))


@pytest.mark.parametrize("order", [1, -1])
def test_each_sides_token_must_be_in_the_others_top_k(order):
    sides = [([1], "", [ROW]), ([3], "", [{3: -1.0, 1: -1.2}])][::order]
    with pytest.raises(AssertionError, match="chose 3"):
        close(*sides)
    close(*sides, near_tie_tol=0.3, warn_on_mismatch=False)


def test_always_check_covers_every_shared_position():
    one, other = ([1, 5], "", [ROW, {5: -1.0}]), ([1, 5], "", [ROW, ROW])
    close(one, other)
    with pytest.raises(AssertionError, match="token 1"):
        close(one, other, always_check_logprobs=True)


def test_atol_bounds_values_where_the_tokens_agree():
    one, other = ([1], "", [ROW]), ([1], "", [{1: -1.0, 2: -1.3}])
    close(one, other, atol=0.3)
    with pytest.raises(AssertionError, match="atol"):
        close(one, other, atol=0.1)


def test_skipped_tokens_come_off_the_first_output():
    close(([0, 1], "", [{0: 0.0}, ROW]), ([1], "", [ROW]), num_outputs_0_skip_tokens=1)
    with pytest.raises(ValueError, match="negative"):
        close(([1], "", [ROW]), ([1], "", [ROW]), num_outputs_0_skip_tokens=-1)


def test_nan_fails():
    with pytest.raises(AssertionError, match="NaN"):
        close(([1], "", [{1: math.nan}]), ([1], "", [ROW]))


def test_nothing_to_compare_warns_and_unequal_counts_fail():
    with pytest.warns(UserWarning, match="nothing was compared"):
        check_logprobs_close(outputs_0_lst=[], outputs_1_lst=[], name_0="a", name_1="b")
    with pytest.warns(UserWarning, match="nothing was compared"):
        close(([], "", []), ([], "", []))
    with pytest.raises(AssertionError, match="1 outputs"):
        check_logprobs_close(outputs_0_lst=[([1], "", None)], outputs_1_lst=[], name_0="a", name_1="b")


@pytest.mark.parametrize("other", [([1], "y"), ([2], "x")])
def test_outputs_are_equal_only_in_both_ids_and_text(other):
    check_outputs_equal(outputs_0_lst=[([1], "x")], outputs_1_lst=[((1,), "x")], name_0="a", name_1="b")
    with pytest.raises(AssertionError, match="differ"):
        check_outputs_equal(outputs_0_lst=[([1], "x")], outputs_1_lst=[other], name_0="a", name_1="b")


@pytest.mark.parametrize("kept", [0, 1])
@pytest.mark.parametrize("order", [1, -1])
def test_atol_does_not_pass_an_output_that_was_cut_short(kept, order):
    sides = [([1, 1], "", [ROW, ROW]), ([1] * kept, "", [ROW] * kept)][::order]
    with pytest.raises(AssertionError, match="cannot be checked to the end"):
        close(*sides, atol=0.1)
