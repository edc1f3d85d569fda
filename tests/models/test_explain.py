"""`--explain` on real engines: the step, the tensor, and the user's own settings."""

import json
import os
from dataclasses import astuple

import pytest
from commands import run

import harness
from benchmarks import edits, patches
from harness.survey.run import LONG_PROMPT
from harness.tiny import write_tiny

pytestmark = pytest.mark.engine
more = pytest.mark.more
ONE = {"prompts": [LONG_PROMPT], "max_tokens": 4, "explain": True}
O_PROJ = "model.layers.2.self_attn.o_proj.weight"
PLUGIN = """
def register():
    from vllm.model_executor.layers.activation import SiluAndMul

    forward = SiluAndMul.forward
    SiluAndMul.forward = lambda self, values: 1.1 * forward(self, values)
"""


def transpose(weights):
    weights[O_PROJ] = weights[O_PROJ].T.contiguous()


@pytest.mark.parametrize(
    ("edit", "place", "words"),
    [
        (
            edits.scale_weight("layers.1.self_attn.k_proj.weight", 1.02),
            ("decoder", 1, "attention", "k_proj"),
            "k_proj.weight is scaled by 1.02",
        ),
        pytest.param(
            edits.change_weights(transpose),
            ("decoder", 2, "attention", "o_proj"),
            f"{O_PROJ} is transposed",
            marks=more,
        ),
        pytest.param(
            edits.scale_weight("layers.3.mlp.up_proj.weight", 0),
            ("decoder", 3, "mlp", "up_proj"),
            "up_proj.weight is lost",
            marks=more,
        ),
    ],
)
def test_the_step_and_the_tensor_are_named_inside_a_fused_module(llama, broken, edit, place, words):
    result = harness.check(llama, candidate_model=broken(llama, edit), **ONE)
    assert astuple(result.location) == place, str(result)
    assert place[3] in str(result).splitlines()[0]
    assert words in " ".join(result.explanation.evidence)


@more
@pytest.mark.parametrize(
    ("model_type", "variant", "place", "words"),
    [
        ("phimoe", None, ("head", None, None, None), "as if lm_head.bias were lost"),
        ("mamba2", None, ("decoder", 0, "mixer", "gated_norm"), "norm.weight was read from both"),
        ("lfm2", None, ("decoder", 1, "attention", "rope"), "Confirmed"),
        ("gemma3n_text", None, ("decoder", 0, None, None), "Confirmed"),
        ("cohere2", None, ("decoder", 0, "attention", "core"), "window is 24 in the reference and 25"),
        ("ernie4_5_moe", None, ("decoder", 1, "mlp", "router"), "e_score_correction_bias were lost"),
        ("olmoe", "norm_topk_prob", ("decoder", 0, "mlp", "router"), "chosen or weighted differently"),
        (
            "gemma",
            "attention_bias",
            ("decoder", 0, "attention", "q_proj"),
            "differ too: k_proj, v_proj, o_proj",
        ),
        # Its blocks add the residual themselves in Transformers, and not in vLLM.
        ("bloom", None, ("decoder", 0, "mlp", "activation"), "Confirmed"),
        # The clip lies between the projections and the rope, and is neither.
        ("olmoe", "clip_qkv", ("decoder", 0, "attention", None), "These agree: norm, q_proj"),
    ],
)
def test_real_differences_are_placed(tmp_path, model_type, variant, place, words):
    result = harness.check(write_tiny(f"type:{model_type}", tmp_path / "tiny", variant=variant), **ONE)
    assert result.location is not None, str(result)
    assert astuple(result.location) == place, str(result)
    assert words in " ".join(result.explanation.evidence), str(result)


@more
def test_a_step_that_differs_and_changes_nothing_is_not_blamed_for_a_later_one(tmp_path):
    """vLLM's window for Cohere 2 is one token longer. Attention sees only the distances between positions."""
    model = write_tiny("type:cohere2", tmp_path / "tiny")
    with harness.VllmRunner(model, enforce_eager=True) as engine:
        engine.apply_model(
            patches.change_inputs("rotary_emb", lambda positions, *rest: (positions + 1, *rest))
        )
        result = harness.check(model, candidate=engine, **ONE)
    assert astuple(result.location) == ("decoder", 0, "attention", "core"), str(result)
    assert "changes nothing: rope." in " ".join(result.explanation.evidence)


@more
def test_a_default_check_names_swapped_weights(llama, broken):
    gate, up = (f"model.layers.3.mlp.{name}_proj" for name in ("gate", "up"))
    swapped = broken(llama, edits.swap_weights(f"{gate}.weight", f"{up}.weight"))
    result = harness.check(llama, candidate_model=swapped, **ONE | {"explain": False})
    assert (astuple(result.location), result.explanation) == (("decoder", 3, "mlp", "gate_proj"), None)
    assert f"{gate} and {up} were swapped" in str(result)


@more
def test_one_quantised_layer_is_placed_in_that_layer(llama, broken):
    result = harness.check(llama, candidate_model=broken(llama, edits.quantise(layer=3)), **ONE)
    assert astuple(result.location)[:3] == ("decoder", 3, "attention"), str(result)


@more
def test_nothing_is_said_of_a_setting_that_one_side_does_not_show(tmp_path, broken):
    model = write_tiny("type:gemma3_text", tmp_path / "tiny")
    ropes = json.loads((model / "config.json").read_text()).get("rope_parameters") or {}
    ropes = {
        kind: {"rope_type": "default", **ropes.get(kind, {}), "rope_theta": 500.0}
        for kind in ("sliding_attention", "full_attention")
    }
    result = harness.check(
        model, candidate_model=broken(model, edits.set_config(rope_parameters=ropes)), **ONE
    )
    assert result.location.step == "rope", str(result)
    assert not [line for line in result.explanation.evidence if "None" in line or "same: rope" in line]


@more
def test_the_users_own_engine_argument_is_named(llama):
    arguments = {"max_num_seqs": 4, "hf_overrides": {"rms_norm_eps": 0.01}}
    result = harness.check(llama, engine_args=arguments, **ONE)
    assert result.explanation.summary.startswith("It goes away without --engine-arg hf_overrides"), str(
        result
    )
    assert (
        "It still shows without each of these engine arguments: max_num_seqs." in result.explanation.evidence
    )


@more
def test_a_plugin_is_named(llama, tmp_path):
    (tmp_path / "louder.py").write_text(PLUGIN)
    (about := tmp_path / "louder-1.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: louder\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[vllm.general_plugins]\nlouder = louder:register\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    code, output = run("check", llama, "--prompt", "Hello", "--max-tokens", 4, "--explain", PYTHONPATH=path)
    assert code == 1, output
    assert "decoder layer 0, MLP, activation" in output
    assert "plugin louder turned off" in output
