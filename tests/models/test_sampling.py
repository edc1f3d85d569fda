"""A real vLLM samples, and Transformers scores what it drew."""

import pytest

import harness
from benchmarks.patches import change_sampling

PROCESSED = {"logprobs_mode": "processed_logprobs"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_ignored_temperature_and_an_ignored_top_p_are_caught(llama, dtype):
    with harness.VllmRunner(llama, dtype=dtype) as engine:

        def check(**sampling):
            return harness.check(llama, candidate=engine, seed=0, **sampling)

        healthy = check(temperature=0.7, top_p=0.9)
        assert healthy, healthy
        engine.apply_model(change_sampling(top_p=1.0, temperature=1.0))
        for name, value in (("temperature", 0.7), ("top_p", 0.9)):
            result = check(**{name: value}, explain=True)
            assert result.stage == "sampling"
            assert f"fit best with {name} ignored" in str(result)
            assert result.explanation.reproduce


def test_a_seed_repeats_the_draws_and_another_does_not(llama):
    one, again, other = ([c.token_ids for c in harness.check(llama, seed=seed).cases] for seed in (1, 1, 99))
    assert one == again != other


def test_the_drawn_tokens_logprob_is_compared_outside_the_top_k(llama):
    result = harness.check(llama, temperature=2, seed=0)
    assert result, result
    rows = [
        (row, token)
        for c in result.cases
        for row, token in zip(c.reference_top.rows(), c.token_ids, strict=True)
    ]
    assert all(token in row for row, token in rows)
    assert sum(list(row).index(token) >= 5 for row, token in rows) > 50


def test_processed_logprobs_are_compared_as_such_and_a_mix_up_is_named(llama):
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "seed": 0}
    with harness.VllmRunner(llama, **PROCESSED) as engine:
        result = harness.check(llama, candidate=engine, **sampling)
        assert result, result
        result = harness.check(
            llama, candidate=engine, engine_args={"logprobs_mode": "raw_logprobs"}, **sampling
        )
        assert "mixed up: the candidate's are those after" in str(result)
    with harness.VllmRunner(llama) as engine:
        for settings in (sampling, {"top_p": 0.8}):
            result = harness.check(llama, candidate=engine, engine_args=PROCESSED, **settings)
            assert "mixed up: the candidate's are those before" in str(result)


@pytest.mark.extended
def test_transformers_can_be_the_side_that_samples(llama):
    result = harness.check(llama, candidate="hf", temperature=0.7, top_k=5, seed=0)
    assert result, result
    result = harness.check(llama, reference="vllm", temperature=0.7)
    assert result, result
    greedy = [case for case in result.cases if case.name.startswith("traffic")]
    assert result.stages["sampling"].checked == len(greedy)
    assert f"tokens was not checked in {len(result.cases) - len(greedy)} of the cases" in " ".join(
        result.notes
    )
    assert "The choice of tokens was not checked in 12" in " ".join(result.notes)
