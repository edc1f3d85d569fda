"""Gates, and the ranges of their figures, on made-up evidence."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from made_up import evidence, pair, trace

from harness.compare.pairing import scored_pair
from harness.core.errors import InputError
from harness.core.options import Options
from harness.core.request import Request
from harness.core.trace import Logprobs
from harness.kinds.generate.compare.closeness import _mean, _positive, _share
from harness.report.html import render_html
from harness.report.stored import load_results
from harness.report.worded import result_of

ANSWERS = [Request.of(prompt=f"question {number}", answer="a") for number in range(4)]


def gated(pairs, requests=None, **gates):
    return result_of(evidence(pairs, requests=requests, gates=gates))


@pytest.mark.parametrize(("limit", "verdict"), [(1.2, "equivalent"), (1.1, "different")])
def test_the_perplexity_ratio_is_that_of_the_given_answers(limit, verdict):
    result = gated([pair(0.1)] * 4, ANSWERS, max_perplexity_ratio=limit)
    assert result.verdict == verdict
    assert result.closeness.perplexity_ratio.value == pytest.approx(math.exp(0.1))
    assert "by the gate --max-perplexity-ratio" in str(result).splitlines()[0]


def test_a_candidates_own_output_gives_no_perplexity():
    result = gated([pair(-0.1)] * 4, max_perplexity_ratio=1.1)
    assert result.verdict == "error"
    assert "bring their answers" in result.errors[0]


@pytest.mark.parametrize(("cases", "verdict"), [(1, "error"), (20, "equivalent")])
def test_a_gate_is_passed_only_with_enough_positions(cases, verdict):
    assert gated([pair()] * cases, min_top1=0.99).verdict == verdict


@pytest.mark.parametrize("gate", [{"max_kl": 1e6}, {"min_top1": 0.01}])
def test_no_gate_lets_nan_through(gate):
    broken = trace(logprobs=Logprobs.from_rows([{1: -0.5, 2: math.nan}] + [{1: -0.5}] * 31))
    result = gated([pair()] * 8 + [scored_pair(trace(), broken)], **gate)
    assert (result.verdict, result.findings[0].code) == ("different", "not_finite")
    assert "Different" in render_html([result])


def test_under_a_gate_a_choice_below_the_candidates_own_best_still_shows():
    chosen = scored_pair(trace(output_ids=[2] * 32), trace(output_ids=[2] * 32))
    assert gated([chosen] * 4, max_kl=1).stage == "sampling"


def test_added_passages_do_not_dilute_a_users_own_cases():
    made = evidence(
        [pair(0.5), *[pair()] * 4], requests=[Request(prompt="own"), *ANSWERS], gates={"max_kl": 0.1}
    )
    made.observations[1:] = [replace(s, job=replace(s.job, is_added=True)) for s in made.observations[1:]]
    result = result_of(made)
    assert (result.verdict, result.closeness.positions, result.closeness.perplexity_tokens) == (
        "different",
        32,
        128,
    )


def test_a_gated_result_is_stored_and_shown(tmp_path):
    result = gated([pair(0.01)] * 4, ANSWERS, max_kl=0.1)
    (tmp_path / "result.json").write_text(json.dumps(result.to_json()))
    [read] = load_results(tmp_path / "result.json")
    assert read.closeness.kl.high == pytest.approx(result.closeness.kl.high)
    for words in ("by the gate --max-kl 0.1", "95% range"):
        assert words in render_html([read])


@pytest.mark.parametrize(
    ("estimate", "draw", "truth"),
    [
        (_positive, lambda rng: rng.lognormal(0, 0.3) * rng.lognormal(0, 1, 32), math.exp(0.545)),
        (_share, lambda rng: (rng.random(32) < rng.uniform(0.9, 1)).astype(float), 0.95),
    ],
)
def test_a_range_holds_the_true_figure_about_as_often_as_it_says(estimate, draw, truth):
    rng = np.random.default_rng(0)
    found = [estimate([draw(rng) for _ in range(8)]) for _ in range(1500)]
    assert 0.92 < np.mean([each.low <= truth <= each.high for each in found]) < 0.998


def test_a_few_positions_have_no_range():
    assert _mean([np.zeros(31)])[1] == math.inf


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_top1": 95}, "from 1e-09 to 1"),
        ({"max_perplexity_ratio": 0.05}, "from 1 to"),
        ({"max_kl": math.nan}, "above 0"),
        ({"max_kl": 0.1, "tolerance": 1}, "--tolerance"),
        ({"max_kl": 0.1, "inputs_only": True}, "runs no model"),
    ],
)
def test_a_gate_that_means_nothing_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        Options("model", **options)
