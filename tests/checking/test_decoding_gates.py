"""No gate leaves decoding unjudged."""

import pytest
from made_up import evidence, pair, trace

from harness.compare.pairing import generated_pair, scored_pair
from harness.core.job import Job
from harness.core.options import Options
from harness.core.request import Request
from harness.core.trace import Logprobs
from harness.kinds.generate.gates import passage_jobs
from harness.report.worded import result_of

HEALTHY = trace().logprobs.rows()[0]
RUINED = {2: -0.1, 1: -4.0, 3: -5.0, 4: -6.0, 5: -7.0}
GATES = [{"max_perplexity_ratio": 1.05}, {"max_kl": 0.3}, {"min_top1": 0.8}]


def ruined_in_decoding():
    ids, rows = [1] + [2] * 31, Logprobs.from_rows([HEALTHY] + [RUINED] * 31)
    return scored_pair(trace(output_ids=ids), trace(output_ids=ids, logprobs=rows))


def gated(generated, answered, gates):
    requests = [Request(prompt=f"own {at}") for at in range(len(generated))]
    requests += [Request.of(prompt=f"question {at}", answer="a") for at in range(len(answered))]
    return result_of(evidence([*generated, *answered], requests=requests, gates=gates))


@pytest.mark.parametrize("gates", GATES)
def test_healthy_answers_do_not_dilute_a_fault_in_decode_steps(gates):
    result = gated([ruined_in_decoding()] * 2, [pair()] * 40, gates)
    assert (result.verdict, result.stage) == ("different", "model")
    assert "in decode steps" in str(result)
    assert gated([pair(0.01)] * 2, [pair(0.01)] * 40, gates).verdict == "equivalent"


@pytest.mark.parametrize("gates", GATES)
def test_too_few_decode_steps_are_no_pass(gates):
    result = gated([pair(length=2)] * 4, [pair()] * 8, gates)
    assert (result.verdict, "only 4 decode steps" in result.errors[0]) == ("error", True)


def test_scores_of_the_other_sides_output_are_no_decode_steps():
    parted = generated_pair(trace(), ruined_in_decoding().candidate, by_candidate=trace())
    assert gated([parted] * 8, [pair()] * 8, {"max_kl": 0.3}).verdict == "error"


def test_decoding_may_lose_what_prefill_loses():
    def coarse():
        rows = Logprobs.from_rows([{**HEALTHY, 2: -4.5, 3: -4.6, 4: -4.7, 5: -4.8}] * 32)
        return scored_pair(trace(), trace(logprobs=rows))

    result = gated([coarse()] * 4, [coarse()] * 8, {"max_perplexity_ratio": 1.05})
    assert (result.verdict, result.closeness.kl.value > 0.3) == ("equivalent", True)


@pytest.mark.parametrize(("tokens", "added"), [(1, 4), (32, 0)])
def test_cases_of_one_token_gain_some_that_decode(tokens, added):
    jobs = [Job(0, f"case {at}", Request.of(prompt=str(at), max_tokens=tokens)) for at in range(50)]
    gained = passage_jobs(Options("model", prompts=["a"], min_top1=0.9), None, None, jobs)
    assert [job.request.max_tokens > 32 for job in gained] == [True] * added
