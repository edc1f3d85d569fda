"""One case's noise never widens what other cases are allowed, and noise itself must be believable."""

from dataclasses import replace

import pytest
from made_up import NOISE, evidence, trace

from harness.compare.pairing import scored_pair
from harness.core.evidence import CaseNoise, Noise
from harness.core.request import Request
from harness.core.trace import Logprobs
from harness.report.worded import result_of


def case(error, tokens=2, spike=0.0):
    rows = trace(error).logprobs.rows()
    rows[5] = {token: value - spike for token, value in rows[5].items()}
    ids = [7] * tokens
    return scored_pair(trace(prompt_ids=ids), trace(prompt_ids=ids, logprobs=Logprobs.from_rows(rows)))


def with_noise(made, dtype, **times):
    """`times` has, for `case0` and so on, its noise as a multiple of the usual."""
    levels = {int(name.removeprefix("case")): factor * NOISE[dtype] for name, factor in times.items()}
    cases = {index: CaseNoise(level, 4 * level, 32) for index, level in levels.items()}
    return replace(made, noise=Noise(dtype, cases, repeats=True))


def beside_a_noisy_case(short, dtype, tokens, times):
    made = evidence([*short, case(times * NOISE[dtype], tokens)], dtype)
    usual = {f"case{at}": 1 for at in range(1 if dtype == "float32" else len(short))}
    return with_noise(made, dtype, **usual, **{f"case{len(short)}": times})


@pytest.mark.parametrize("tokens", [2, 1700])
@pytest.mark.parametrize(
    ("dtype", "times", "mean", "spike"),
    [("float32", 40, 15, 0), ("float32", 40, 1, 200), ("bfloat16", 8, 1.6, 0), ("bfloat16", 8, 0.5, 20)],
)
def test_a_noisy_case_hides_no_fault_in_the_others(dtype, times, mean, spike, tokens):
    short = [case(mean * NOISE[dtype])] * 7 + [case(mean * NOISE[dtype], spike=spike * NOISE[dtype])]
    assert result_of(evidence(short, dtype)).verdict == "different"
    result = result_of(beside_a_noisy_case(short, dtype, tokens, times))
    assert (result.verdict, result.cases[-1].verdict) == ("different", "equivalent")


def test_a_long_case_that_is_only_a_little_noisier_hides_nothing_either():
    short = [case(15 * NOISE["float32"])] * 4
    assert result_of(beside_a_noisy_case(short, "float32", 1700, 2.4)).verdict == "different"


@pytest.mark.parametrize("tokens", [2, 1700])
@pytest.mark.parametrize(("dtype", "times"), [("float32", 40), ("bfloat16", 8)])
def test_a_noisy_case_is_held_to_its_own_noise(dtype, times, tokens):
    assert (
        result_of(beside_a_noisy_case([case(NOISE[dtype])] * 8, dtype, tokens, times)).verdict == "equivalent"
    )


def test_a_long_prompt_hides_no_fault_in_the_logprobs_of_short_ones():
    made = evidence([case(0), case(0), case(0)])
    requests = [Request.of(prompt_ids=[at], prompt_positions=list(range(32))) for at in range(3)]
    prompts = evidence([case(1.5e-4), case(1.5e-4), case(1e-4, 512)], requests=requests)
    made.prompts = with_noise(prompts, "float32", case0=1, case2=10)
    assert {finding.code for finding in result_of(made).findings} == {"prompt_logprobs"}


@pytest.mark.parametrize(
    ("repeats", "error", "verdict"),
    [
        (None, 5e-3, "error"),
        (False, 5e-3, "error"),
        (True, 5e-3, "equivalent"),
        (None, 1.0, "different"),
        (False, 1.0, "error"),
    ],
)
def test_noise_beyond_the_dtypes_counts_only_if_it_was_found_again(repeats, error, verdict):
    made = with_noise(evidence([case(error)] * 2), "float32", case0=500, case1=500)
    result = result_of(replace(made, noise=replace(made.noise, repeats=repeats)))
    assert result.verdict == verdict
    assert all("float32 rounding" in said for said in result.errors)
