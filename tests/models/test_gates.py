"""Gates on real engines."""

import json

import pytest
from commands import run

import harness
from benchmarks import edits, patches

pytestmark = pytest.mark.engine
GATES = {"max_kl": 0.2, "min_top1": 0.7, "max_perplexity_ratio": 1.1}


def test_eight_bits_pass_a_gate_that_four_bits_fail(llama, broken, tmp_path):
    eight = broken(llama, edits.round_weights(8)).rename(tmp_path / "eight")
    result = harness.check(llama, candidate_model=eight, max_tokens=16, **GATES)
    assert result, str(result)
    assert str(result).startswith("EQUIVALENT, by the gate --max-kl 0.2")
    assert result.closeness.perplexity_text == "answers"
    four = harness.check(llama, candidate_model=broken(llama, edits.round_weights(4)), max_tokens=16, **GATES)
    assert four.stage == "model"
    assert {finding.allowance for finding in four.findings if finding.code == "gate"} >= {0.2, 0.7}, str(four)


def test_a_perplexity_gate_sees_a_fault_in_decode_steps(llama):
    with harness.VllmRunner(llama, dtype="float32", enforce_eager=True) as engine:
        engine.apply_model(patches.scale_output("layers.0.self_attn", 0, patches.decoding))
        result = harness.check(llama, candidate=engine, max_tokens=8, max_perplexity_ratio=1.05)
    assert result.closeness.perplexity_ratio.value == pytest.approx(1, abs=1e-3)
    assert [finding.code for finding in result.findings] == ["decode_loss"], str(result)


@pytest.mark.extended
def test_the_other_stages_stay_exact(llama, broken):
    other = broken(llama, edits.replace_text("assistant", "Assistant"))
    assert harness.check(llama, candidate_model=other, max_kl=100, max_tokens=4).stage == "prompt"


@pytest.mark.extended
def test_what_a_quantisation_lost_is_told_apart_from_how_vllm_runs_it(llama, broken, tmp_path):
    quantised, saved = broken(llama, edits.quantise()), tmp_path / "result.json"
    code, output = run("check", llama, "--candidate-model", quantised, "--json", saved)
    found = json.loads(saved.read_text())
    assert (code, found["quantised_run"]["verdict"]) == (1, "equivalent"), output
    assert found["closeness"]["perplexity_text"] == "prompts"
    assert "Both engines run it alike" in output
