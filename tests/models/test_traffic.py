"""Traffic on a real vLLM."""

import json
from pathlib import Path

import pytest

import harness
from benchmarks.load_faults import LOAD_FAULTS, NGRAM, mend_drafts

CASES = Path(__file__).parents[1] / "data" / "cases"
IN_CI = "penalties forget the output on resuming"
BEYOND_FULL = "past 32,768"


def test_a_healthy_engine_under_load(llama):
    result = harness.check(llama, suite="load")
    coverage = result.coverage
    assert result, result
    assert (coverage.longest_sequence, coverage.context, coverage.not_run) == (4096, 4096, [])
    assert coverage.largest_batch > 64
    counts = ("cached_tokens", "split_prefills", "mixed_steps", "preemptions", "aborted")
    assert all(getattr(coverage, name) for name in counts), coverage


@pytest.mark.extended
def test_a_seed_gives_the_same_steps_with_drafts_accepted_and_rejected(llama):
    with harness.VllmRunner(llama, dtype="float32", max_model_len=1024, speculative_config=NGRAM) as engine:
        engine.apply_model(mend_drafts)
        first, again = (harness.check(llama, candidate=engine, suite="load", seed=3) for _ in range(2))
    assert first, first
    assert 0 < first.coverage.accepted_drafts < first.coverage.drafts
    assert first.coverage == again.coverage
    assert [case.token_ids for case in first.cases] == [case.token_ids for case in again.cases]


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(f, id=f.name, marks=pytest.mark.more if IN_CI in f.name else pytest.mark.extended)
        for f in LOAD_FAULTS
        if IN_CI in f.name or BEYOND_FULL in f.name or "evicted" in f.name or "rolled back" in f.name
    ],
)
def test_a_fault_that_needs_traffic_is_found(models, fault):
    result = fault.check(models, suite="load")
    assert result.stage == fault.stage, result


def test_rows_in_order_keep_the_cache_and_odd_requests_get_a_verdict(llama, tmp_path):
    rows = [json.dumps({"prompt": "The ferry leaves at seven. " * 8 + end}) for end in ("When?", "Why?")]
    rows += [(CASES / name).read_text().strip() for name in ("scoring.jsonl", "many-samples.jsonl")]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    result = harness.check(llama, cases=tmp_path / "rows.jsonl", in_order=True, max_tokens=4)
    assert result, result
    assert (result.coverage.cached_tokens, result.coverage.largest_batch) == (128, 32)
    scored = harness.check(llama, cases=CASES / "scoring.jsonl")
    assert (scored.verdict, scored.stages["text"].checked) == ("equivalent", 2), scored
    assert scored.figures.positions > 32


@pytest.mark.extended
def test_a_seeded_prompt_that_is_split_is_a_known_crash(llama):
    result = harness.check(llama, suite="edge", seed=0, only=["prompt split across steps"])
    assert result.verdict == "error"
    assert any("with a seed across steps" in note for note in result.notes), result


@pytest.mark.extended
def test_sampling_with_drafts_is_a_known_fault(llama):
    options = {"temperature": 1.2, "top_p": 0.6, "engine_args": {"speculative_config": NGRAM}}
    result = harness.check(llama, prompts=["a b c " * 9, "the sea, " * 9], max_tokens=96, **options)
    assert result.stage == "sampling", result
    assert any("drafts-lose-sampling" in note for note in result.notes)
