"""The verdict on rollouts, from made-up scores."""

from dataclasses import replace

import numpy as np
import pytest

from harness.core.evidence import Terms
from harness.core.job import Job
from harness.core.request import Request
from harness.core.result import Setup
from harness.core.trace import Logprobs, Trace
from harness.kinds.rollouts.compare import Scored
from harness.kinds.rollouts.evidence import RolloutEvidence
from harness.report.worded import result_of


def rollout(index, change, length, noise, best):
    choose = np.random.default_rng(index)
    exact = best - choose.exponential(1.0, length)

    def trace(values):
        rows = Logprobs.from_rows(
            [{1: best + value - own, 2: value} for value, own in zip(values, exact, strict=True)]
        )
        views = dict.fromkeys(["raw", "tempered", "processed", "fitted"], values.tolist())
        return Trace([5, 6], output_ids=[2] * length, logprobs=rows, views=views)

    noisy, stored = (exact + choose.normal(0, noise, length) for _ in range(2))
    job, written = Job(index, f"rollout {index}", Request(prompt_ids=[5, 6])), np.arange(1, length)
    return Scored(job, None, written, change(index, stored)[written], trace(exact), trace(noisy))


def verdict(change=lambda _, values: values, count=60, missing=0, length=40, noise=1e-5, best=-0.5, **terms):
    terms = replace(Terms("model", "rollouts", vocabulary=300), **terms)
    evidence = RolloutEvidence(terms, [], Setup("transformers"), Setup("rollouts"), count=count + missing)
    evidence.add([rollout(index, change, length, noise, best) for index in range(count)], range(24))
    evidence.close()
    return result_of(evidence)


def test_rounding_alone_passes_and_the_figures_are_of_the_whole_file():
    result = verdict()
    assert result, result
    assert (result.stages["model"].checked, result.figures.positions) == (60, 60 * 39)
    assert len(result.cases) < 60
    assert result.stages["prompt"].status == "not checked"


def test_one_wrong_token_among_many_rollouts_is_found_at_its_place():
    result = verdict(lambda index, values: values - 0.01 * (index == 50) * (np.arange(40) == 7))
    assert [(result.cases[f.case].name, f.position) for f in result.findings] == [("rollout 50", 7)]


def test_a_logprob_that_is_no_number_differs():
    result = verdict(lambda index, values: values * (np.nan if index == 55 else 1))
    assert [finding.code for finding in result.findings] == ["not_finite"]


def test_a_shift_is_named():
    result = verdict(lambda _, values: np.roll(values, 1))
    assert (result.stage, result.findings[0].code) == ("model", "rollouts_mean")
    assert "one position off" in result.findings[0].causes[0]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"missing": 1}, "Only 60 of the 61"),
        ({"count": 0, "missing": 3}, "Only 0 of the 3"),
        ({"count": 1, "length": 3}, "Too few tokens"),
        ({"best": -5.0}, "logits are flat"),
        ({"dtype": "bfloat16", "noise": 2.0}, "Rounding alone moves"),
        ({"dtype": "bfloat16", "noise": 0.3, "has_experts": True}, "mixture of experts"),
    ],
)
def test_each_guard_holds_for_rollouts(given, words):
    result = verdict(**given)
    assert (result.verdict, words in result.errors[0]) == ("error", True), result


def test_a_difference_that_routing_could_explain_is_taken_back():
    def flip(index, values):
        return values - 3 * (index == 50) * (np.arange(40) == 7)

    assert verdict(flip, dtype="bfloat16", noise=0.02).verdict == "different"
    result = verdict(flip, dtype="bfloat16", noise=0.02, has_experts=True)
    assert (result.verdict, result.findings) == ("error", [])
