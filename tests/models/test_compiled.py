"""A compiled vLLM, which is the default on a GPU. On a CPU it needs a C++ compiler."""

import pytest

import harness
from benchmarks import edits, patches
from benchmarks.faults import where_found

pytestmark = pytest.mark.extended
COMPILED = {"enforce_eager": False}
SHORT = {"prompts": ["Hello there"], "max_tokens": 8}


@pytest.mark.parametrize("patch", [patches.scale_output("layers.1.mlp", 1.2), patches.norm_epsilon])
def test_a_change_that_would_not_run_is_refused(llama, patch):
    with (
        harness.VllmRunner(llama, **COMPILED) as engine,
        pytest.raises(harness.EngineError, match="enforce_eager"),
    ):
        engine.apply_model(patch)


def test_a_change_to_its_weights_does_run(llama):
    with harness.VllmRunner(llama, **COMPILED) as engine:
        engine.apply_model(lambda model: model.model.norm.weight.data.mul_(1.1).numel())
        result = harness.check(llama, candidate=engine, explain=True, **SHORT)
    assert (result.stage, result.location) == ("model", None), str(result)
    assert result.candidate.settings["compiled"]


def test_a_fault_is_placed_although_both_sides_were_compiled(llama, broken):
    spoilt = broken(llama, edits.scale_weight("layers.1.mlp.down_proj.weight", 1.02))
    sides = {"reference": "vllm", "candidate_model": spoilt, "engine_args": COMPILED}
    result = harness.check(llama, explain=True, **sides, **SHORT)
    assert where_found(result) == "decoder 1 mlp", str(result)
    assert "compiled" in str(result).replace("not compiled", "")
