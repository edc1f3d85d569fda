"""The sampling rule and the test of draws, on made-up logits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import seeded

from harness.compare.pairing import scored_pair
from harness.core.evidence import Observation
from harness.core.job import Job
from harness.core.request import Request
from harness.core.trace import Target, Trace
from harness.engines.hf.worker.draws import DrawScorer
from harness.engines.hf.worker.sampler import Rule
from harness.kinds.generate.compare.draws import fit_finding, independent_draws, unchecked

RANKED = np.log([0.4, 0.3, 0.2, 0.1])


@pytest.mark.parametrize(
    ("rule", "chances"),
    [
        (Rule(), [1, 0, 0, 0]),
        (Rule(0.5), [16 / 30, 9 / 30, 4 / 30, 1 / 30]),
        (Rule(1, top_p=0.65), [4 / 7, 3 / 7, 0, 0]),
        (Rule(1, top_k=3, top_p=0.44), [1, 0, 0, 0]),
        (Rule(1, min_p=0.4), [4 / 9, 3 / 9, 2 / 9, 0]),
    ],
)
def test_the_chances_that_a_rule_gives(rule, chances):
    assert [rule.chance(RANKED, value) for value in RANKED] == pytest.approx(chances)


def test_penalties_come_after_the_bias_and_count_the_prompt_only_for_repetition():
    rule = Rule(
        repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={"0": 2}, min_tokens=3
    )
    adjusted = rule.adjusted(np.array([2.0, -1, 4, 1, 1]), prompt=[0, 1], output=[2, 2], ends=[4])
    assert adjusted.tolist() == [2, -2, 1, 1, -np.inf]


@seeded
@given(
    st.integers(0, 999),
    st.sampled_from([0.1, 0.7, 2]),
    st.sampled_from([0.2, 0.9, 1]),
    st.sampled_from([0, 3]),
    st.sampled_from([0, 0.1]),
)
def test_a_token_that_rounding_lets_in_is_within_that_rounding(seed, temperature, top_p, top_k, size):
    random, rule = np.random.default_rng(seed), Rule(temperature, top_p, top_k)
    logits = 2 * random.normal(size=12)
    rounded = logits + random.uniform(-size, size, 12)
    for value, seen in zip(logits, rounded, strict=True):
        if rule.chance(np.sort(rounded)[::-1], seen):
            assert rule.margin(np.sort(logits)[::-1], value) <= 2 * size + 1e-9


def test_a_token_beyond_the_cut_has_a_margin():
    assert Rule(1, top_p=0.5).margin(RANKED, RANKED[3]) == pytest.approx(np.log(7 / 3))


def observed(asked, used, cases=8, seed=0):
    random, found = np.random.default_rng(seed), []
    for number in range(cases):
        request = Request.of(prompt=str(number), sampling=asked)
        sampler = DrawScorer(Request.of(sampling={**used, "seed": 100 * seed + number}), [], [])
        rows, tokens = 2 * random.normal(size=(32, 40)), []
        for row in rows:
            tokens.append(sampler.choose(row, tokens))
        fit = DrawScorer(request, [], []).fit(rows, Target(tokens, [[]] * 32, [[]] * 32))
        found.append(
            Observation(Job(number, "", request), scored_pair(Trace(**fit), Trace(output_ids=tokens)))
        )
    return found


@pytest.mark.parametrize(
    ("asked", "used", "rival"),
    [
        ({"temperature": 0.7, "top_p": 0.9}, {"temperature": 0.7, "top_p": 0.9}, None),
        ({"temperature": 0.6}, {"temperature": 1}, "temperature"),
        ({"temperature": 1, "top_p": 0.8}, {"temperature": 1}, "top_p"),
        ({"temperature": 1}, {}, "greedy"),
        ({"temperature": 1}, {"temperature": 1, "top_p": 0.85}, "narrower"),
        ({"presence_penalty": 1}, {}, "presence_penalty"),
    ],
)
def test_the_rule_that_was_really_used_is_named(asked, used, rival):
    finding = fit_finding(observed(asked, used))
    assert (finding and finding.facts["rival"]) == rival


def test_requests_with_one_seed_count_once_and_too_few_draws_are_told():
    sampling = {"temperature": 0.9, "seed": 42}
    found = observed(sampling, sampling, cases=3)
    assert independent_draws(found)[0] == 32
    assert [remark.code for remark in unchecked(found)] == ["few_draws"]
