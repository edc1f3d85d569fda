"""The load suite as it is planned, and what the judge makes of coverage, with no engine."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import evidence, pair, seeded, trace
from made_up_checkpoints import write_checkpoint

from harness import InputError
from harness.checking.plan import make_plan
from harness.compare.pairing import scored_pair
from harness.core.case import OWN_TOKENS, Arrival
from harness.core.job import Job, fans, phases, rounds
from harness.core.options import Options
from harness.core.reported import Facts
from harness.core.request import Request
from harness.core.result import Coverage
from harness.engines.server.metrics import counts_in, facts_in
from harness.report.worded import result_of


@pytest.fixture
def plan(tmp_path):
    def make(config=None, rows=None, **options):
        model = write_checkpoint(tmp_path / "model", {"max_position_embeddings": 65536, **(config or {})})
        if rows:
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
            options["cases"] = tmp_path / "rows.jsonl"
        return make_plan(Options(model, **options), tmp_path).jobs

    return make


def lengths(jobs):
    return [len(job.request.prompt_ids) + job.request.max_tokens for job in jobs if job.arrival]


def test_a_seed_draws_the_traffic_and_makes_nothing_sample(plan):
    first, again, other = (plan(suite="load", seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert [job.request.prompt_ids for job in first] != [job.request.prompt_ids for job in other]
    assert [job.request.samples for job in first] == [job.request.samples for job in plan(suite="load")]
    assert len({job.name for job in first}) == len(first)


@pytest.mark.parametrize(("suite", "top"), [("quick", 128), ("full", 8192), ("load", 32768)])
def test_each_suite_has_its_share(plan, suite, top):
    assert top < max(lengths(plan(suite=suite))) <= top + 512


def test_decoding_crosses_each_rung(plan):
    spans = [(len(job.request.prompt_ids), job.request.max_tokens) for job in plan(suite="load")]
    for rung in (2048, 4096, 8192, 16384):
        assert any(start < rung < start + tokens for start, tokens in spans)


@pytest.mark.parametrize("limit", [24, 130, 400, 5000])
def test_the_traffic_ends_where_the_context_does(plan, limit):
    assert max(lengths(plan({"max_position_embeddings": limit}, suite="load"))) == limit
    assert max(lengths(plan(suite="load", engine_args={"max_model_len": limit}))) == limit


def test_a_reference_with_eager_attention_gets_shorter_prompts(plan):
    config = {"attn_logit_softcapping": 50.0, "num_attention_heads": 32}
    assert max(lengths(plan(config, suite="load"))) == 4096


def test_own_cases_and_inputs_alone_get_no_traffic(plan):
    assert not lengths([*plan(prompts=["Hi"]), *plan(inputs_only=True), *plan(suite="edge")])
    with pytest.raises(InputError, match="needs a running engine"):
        plan(suite="load", inputs_only=True)


def test_a_conversation_builds_on_the_candidates_own_tokens(plan):
    first, second, third = (job for job in plan(suite="load") if "conversation" in job.name)
    assert [job.request.prompt_ids.count(OWN_TOKENS) for job in (first, second, third)] == [0, 1, 2]
    assert third.earlier == [first.request, second.request]


def test_rows_in_order_make_one_round_on_one_cache(plan):
    jobs = plan(rows=[{"prompt": f"row {n}", "answer": "yes"} for n in range(40)], in_order=True)
    assert [[job.prompt for job in some] for some in rounds(jobs)] == [[f"row {n // 2}" for n in range(80)]]
    with pytest.raises(InputError, match="rows of a file"):
        plan(in_order=True)


@pytest.mark.parametrize("seed", [{}, {"seed": 7}])
def test_n_is_sent_as_it_is(plan, seed):
    row = {"prompt": "A bird?", "n": 40, "temperature": 0.9, **seed}
    sent = [fan for some in rounds(plan(rows=[{"prompt": "Hi"}, row, row])) for fan in fans(some)]
    assert [(fan.n, len(fan.samples)) for fan in sent] == [(1, 1), (40, 40), (40, 40)]
    assert sent[1].sent.request.sampling.get("seed") == seed.get("seed")


@pytest.mark.parametrize(("tokens", "generates"), [(0, [False]), (1, [True, False])])
def test_a_row_may_ask_for_its_prompts_logprobs(plan, tokens, generates):
    body = {"prompt": "The moon", "max_tokens": tokens, "echo": True, "logprobs": 1}
    jobs = plan(rows=[{"url": "/v1/completions", "body": body}])
    assert [job.request.generates for job in jobs] == generates
    assert jobs[-1].request.scoring.places(4) == [1, 2, 3]
    with pytest.raises(InputError, match="max_tokens is 0"):
        plan(rows=[{"prompt": "The moon", "max_tokens": 0}])


@seeded
@given(st.lists(st.booleans()))
def test_phases_hold_each_case_once_and_begin_where_one_waits(waits):
    found = phases([Arrival("wave", waits=each) for each in waits])
    assert [at for phase in found for at in phase] == [*range(len(waits))]
    assert {phase[0] for phase in found} - {0} == {at for at, each in enumerate(waits) if each} - {0}


def judged(counts, facts, **terms):
    found = evidence([pair()], **terms)
    found.coverage, found.candidate.settings = counts, facts.shown()
    return result_of(found)


@pytest.mark.parametrize(
    ("facts", "count", "name"),
    [
        (Facts(prefix_caching=True), "cached_tokens", "prefix caching"),
        (Facts(splits_prefills=True), "split_prefills", "chunked prefill"),
        (Facts(speculates=True), "accepted_drafts", "speculative decoding"),
    ],
)
def test_a_feature_that_never_ran(facts, count, name):
    idle, busy = Coverage(**{count: 0}), Coverage(**{count: 3})
    assert f"not run   {name} is on" in str(quick := judged(idle, facts))
    assert quick
    under_load = judged(idle, facts, is_under_load=True)
    assert (under_load.verdict, name in under_load.errors[0]) == ("error", True)
    assert judged(busy, facts, is_under_load=True).coverage.not_run == []
    assert judged(idle, Facts(), is_under_load=True)


def test_a_count_that_the_engine_does_not_show_is_null():
    coverage = judged(Coverage(), Facts(), context=4096).to_json()["coverage"]
    assert (coverage["longest_prompt"], coverage["context"], coverage["preemptions"]) == (2, 4096, None)


def test_a_servers_metrics_are_added_up_over_its_engines():
    metrics = (
        'vllm:prefix_cache_hits_total{engine="0",model_name="a b"} 128.0\n'
        'vllm:prefix_cache_hits_total{engine="1",model_name="a b"} 1.28e+03\n'
        'vllm:prefix_cache_hits_created{engine="0"} 1.7e+09\n'
        'vllm:cache_config_info{block_size="16",enable_prefix_caching="True"} 1.0\n'
    )
    assert (counts_in(metrics), facts_in(metrics)) == ({"cached_tokens": 1408}, Facts(prefix_caching=True))


@pytest.mark.parametrize(("is_invariant", "verdict"), [(True, "different"), (None, "equivalent")])
def test_batch_invariance_is_to_the_bit(is_invariant, verdict):
    found = evidence([pair(), pair(1e-6)], requests=[Request(prompt="the same")] * 2)
    found.candidate.settings = Facts(batch_invariant=is_invariant).shown()
    assert result_of(found).verdict == verdict


@pytest.mark.parametrize(("logprob", "codes"), [(-2.0, ["samples_alike"]), (-0.01, [])])
def test_two_samples_are_alike_only_as_often_as_chance_has_it(logprob, codes):
    request = Request.of(prompt="A bird?", sampling={"temperature": 1.0})
    scored = scored_pair(trace(views={"processed": [logprob] * 32}), trace())
    found = evidence([scored, scored], method="sampled")
    found.jobs = [Job(n, f"sample {n}", request.generating(draw=n), sample=(n, 2)) for n in range(2)]
    found.observations = [replace(s, job=job) for s, job in zip(found.observations, found.jobs, strict=True)]
    assert [finding.code for finding in result_of(found).findings] == codes
