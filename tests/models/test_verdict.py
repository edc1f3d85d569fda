"""The allowance of long prompts, suspect noise and resolved settings, on real engines."""

from dataclasses import replace

import pytest

import harness
from benchmarks import edits
from harness.cases.passages import PASSAGES
from harness.core.trace import Logprobs
from harness.engines.hf.cache import CachedSession

pytestmark = pytest.mark.engine
LONG = " ".join(answer for _, answer in PASSAGES.values())[:2000]
SHORT = "Why does bread rise?"


def test_a_long_prompt_is_allowed_little_more_than_a_short_one(llama):
    healthy = harness.check(llama, prompts=[LONG], max_tokens=16)
    assert healthy, str(healthy)
    assert healthy.allowance.mean < 30 * healthy.figures.mean


def test_a_long_prompt_passes_where_vllm_rounds_its_rope_otherwise(llama, broken):
    model = broken(llama, edits.set_config(rope_scaling={"rope_type": "linear", "factor": 1.1}))
    result = harness.check(model, prompts=[SHORT, LONG + LONG], max_tokens=16)
    assert result, str(result)
    assert result.candidate.settings["rope rounding"] == "its own"


def test_noise_between_stale_and_live_scores_gives_no_verdict(llama, monkeypatch):
    score = CachedSession.score

    def stale(session, jobs, targets, spool, perturbed=False):
        for job, trace in score(session, jobs, targets, spool, perturbed):
            shifted = Logprobs(trace.logprobs.ids, trace.logprobs.values - 0.005)
            yield job, trace if perturbed else replace(trace, logprobs=shifted)

    monkeypatch.setattr(CachedSession, "score", stale)
    result = harness.check(llama, prompts=[SHORT], max_tokens=8)
    assert result.verdict == "error", str(result)
    assert "float32 rounding does not explain" in result.errors[0]


def test_an_override_too_small_to_show_is_a_difference(llama):
    overrides = {"rms_norm_eps": 1.01e-5, "attention_dropout": 0.1, "no_such_key": 3}
    result = harness.check(llama, prompts=[SHORT], max_tokens=8, engine_args={"hf_overrides": overrides})
    assert [finding.code for finding in result.findings] == ["setting"], str(result)
    assert [change.partition(":")[0] for change in result.changes] == [
        "norm epsilon",
        "attention_dropout",
        "no_such_key",
    ]
