"""The search over places, and what counts as the same fault."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_releases import ATTENTION, MLP, logprobs, result

from harness.bisecting.search import Search
from harness.bisecting.sought import Sought
from harness.core.result import IN_PROMPT, Blocks, Finding
from harness.diagnose.trial import Answer

SAME, GONE, UNKNOWN = Answer


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.integers(1, 40), st.integers(1, 40), st.sets(st.integers(1, 79)), st.booleans())
def test_it_ends_at_the_nearest_two_that_answer(before, after, silent, is_fix):
    last, tried = before + after - 1, []
    search = Search(last, 0) if is_fix else Search(0, last)
    while (place := search.next()) is not None:
        tried.append(place)
        search.learn(place, None if place in silent else (place >= before) != is_fix)
    answering = {0, last} | (set(range(last)) - silent)
    nearest = [max(at for at in answering if at < before), min(at for at in answering if at >= before)]
    assert [search.good, search.bad] == nearest[:: -1 if is_fix else 1]
    assert len(tried) == len(set(tried))
    assert silent & set(tried) or len(tried) <= math.ceil(math.log2(last))


def test_it_leaves_a_run_of_broken_releases_at_once():
    search = Search(0, 100)
    search.learn(50, None)
    assert search.next() == 25


def prompt(case=0, position=3):
    return Finding("prompt", case=case, position=position, code="prompt")


def setting(name):
    return Finding("model", code="setting", facts={"name": name})


def with_case(outcome, name="a"):
    made = result()
    made.cases[0] = replace(made.cases[0], outcome=outcome, name=name)
    return made


@pytest.mark.parametrize(
    ("other", "answer"),
    [
        pytest.param(result(logprobs(size=3), location=MLP), SAME, id="another size"),
        pytest.param(result(logprobs(), location=replace(MLP, step="up_proj")), SAME, id="a finer place"),
        pytest.param(result(logprobs()), SAME, id="no place"),
        pytest.param(result(replace(logprobs(), code=IN_PROMPT)), SAME, id="among the prompt's tokens"),
        pytest.param(result(logprobs(), prompt(case=1)), SAME, id="beside another case's fault"),
        pytest.param(result(), GONE, id="equivalent"),
        pytest.param(result(prompt(case=1)), GONE, id="only another case's fault"),
        pytest.param(result(Finding("text", case=0, code="text")), GONE, id="only a later stage"),
        pytest.param(result(logprobs(), location=ATTENTION), UNKNOWN, id="another block"),
        pytest.param(result(logprobs(), location=replace(MLP, layer=0)), UNKNOWN, id="another layer"),
        pytest.param(result(logprobs(case=1), location=MLP), UNKNOWN, id="its like in another case"),
        pytest.param(result(replace(logprobs(), code="adapter_refused")), UNKNOWN, id="another code"),
        pytest.param(result(prompt()), UNKNOWN, id="an earlier stage"),
        pytest.param(result(prompt(), logprobs()), UNKNOWN, id="inherited from an earlier stage"),
        pytest.param(result(Finding("model", code="block")), UNKNOWN, id="a block over all cases"),
        pytest.param(replace(result(logprobs()), verdict="error"), UNKNOWN, id="no verdict, with the fault"),
        pytest.param(replace(result(), verdict="error"), UNKNOWN, id="no verdict, without it"),
        pytest.param(with_case("refused"), UNKNOWN, id="its case refused by both"),
        pytest.param(with_case("compared", name="c"), UNKNOWN, id="its case missing"),
    ],
)
def test_a_fault_in_the_model(other, answer):
    assert Sought.in_result(result(logprobs(), location=MLP)).answer(other) is answer


def test_a_prompt_that_parts_elsewhere_is_another_fault():
    sought = Sought.in_result(result(prompt(), logprobs(size=9)))
    others = [result(prompt()), result(prompt(position=4)), result(logprobs())]
    assert [sought.answer(other) for other in others] == [SAME, UNKNOWN, GONE]


def test_a_setting_is_known_by_its_name():
    sought = Sought.in_result(result(setting("window")))
    others = [result(setting("window")), result(setting("rope theta")), result(logprobs()), result()]
    assert [sought.answer(other) for other in others] == [SAME, UNKNOWN, UNKNOWN, GONE]


def test_a_release_that_does_not_show_the_stage_is_not_good():
    blind = result()
    blind.stages["pixels"].checked = 0
    sought = Sought.in_result(result(Finding("pixels", case=0, code="pixel_values")))
    assert (sought.answer(blind), sought.answer(result())) == (UNKNOWN, GONE)


def test_a_release_whose_blocks_were_not_judged_is_not_good_for_a_fault_in_a_block():
    judged = Blocks(judged=4)
    sought = Sought.in_result(replace(result(Finding("model", code="block"), location=MLP), blocks=judged))
    assert (sought.answer(result()), sought.answer(replace(result(), blocks=judged))) == (UNKNOWN, GONE)
