import json

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import harness
from harness.cli import cli
from harness.core.errors import InputError
from harness.families.shared import loading
from harness.survey.run import CASES
from harness.tiny import write_tiny
from harness.tiny.shrinking import table
from harness.tiny.shrinking.classes import resolve
from harness.tiny.shrinking.config import THRESHOLD, shrink_config
from harness.tiny.shrinking.defaults import default_config, text_model_types
from harness.tiny.shrinking.variants import variants_of
from harness.tiny.shrinking.weights import probe

NEWER = {"dory", "param2moe", "sarvam_moe"}
"""Only the GPU lock's Transformers has these. The stand-in's tests run them."""


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def model_of(folder):
    return loading.load(str(folder), torch.float32, loading.Asked(trust_remote_code=False))[2].cpu()


@pytest.fixture
def large(tmp_path):
    """A quantised checkpoint of 70B parameters, less its weights."""
    folder = write_tiny("llama", tmp_path / "large")
    (folder / "model.safetensors").write_text("never read")
    (folder / "model.safetensors.index.json").write_text("{}")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "mlp_bias": True}
    quantised = {"quantization_config": {"quant_method": "fp8"}, "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config_of(folder) | sizes | heads | quantised))
    return folder


def test_a_checkpoint_keeps_its_features_and_its_tokenizer(large, tmp_path, caplog):
    tiny = write_tiny(str(large), tmp_path / "tiny")
    config = config_of(tiny)
    assert (config["hidden_size"], config["num_hidden_layers"], config["num_key_value_heads"]) == (128, 2, 2)
    assert model_of(tiny).model.layers[0].mlp.up_proj.bias.abs().min() > 0
    assert "quantization_config" not in config
    assert "is quantised" in caplog.text
    assert not (tiny / "model.safetensors.index.json").exists()
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (tiny / name).read_bytes() == (large / name).read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": None}, "has no model_type"),
        ({"model_type": "unheard_of"}, "has no model type 'unheard_of'"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"num_attention_heads": "many"}, "cannot read this llama config"),
        ({"vocab_size": 10**7}, "would still have .* parameters.*embed_tokens"),
    ],
)
def test_a_checkpoint_that_cannot_be_shrunk_says_why(large, tmp_path, changes, message):
    (large / "config.json").write_text(json.dumps(config_of(large) | changes))
    with pytest.raises(InputError, match=message):
        write_tiny(large, tmp_path / "tiny")
    assert [path.name for path in tmp_path.iterdir()] == ["large"]


def test_a_checkpoint_needs_a_tokenizer(large, tmp_path):
    (large / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        write_tiny(large, tmp_path / "tiny")


@pytest.mark.parametrize(
    ("source", "variant", "message"),
    [
        ("qwen3_mo", None, "Did you mean qwen3_moe"),
        ("type:bart", None, "has an encoder"),
        ("mistral", "bias", "no variant 'bias'.*rope_yarn"),
        ("deepseek_v2", "norm_topk_prob", "Transformers ignores"),
        ("llava-next", "rope_yarn", "no variants"),
    ],
)
def test_a_wrong_source_or_variant_says_why(tmp_path, source, variant, message):
    with pytest.raises(InputError, match=message):
        write_tiny(source, tmp_path / "tiny", variant=variant)


def test_each_kind_of_layer_is_kept_however_late_it_comes():
    kinds = ["sliding_attention"] * 20 + ["full_attention"] * 12
    small = shrink_config({"model_type": "exaone_moe", "layer_types": kinds, "first_k_dense_replace": 12})
    assert small["layer_types"] == ["sliding_attention"] * 3 + ["full_attention"]
    assert small["mlp_layer_types"] == ["dense", "dense", "sparse", "sparse"]
    assert (small["num_hidden_layers"], small["first_k_dense_replace"]) == (4, 2)


def test_layers_that_share_a_cache_keep_one_to_share():
    small = shrink_config(default_config("gemma3n_text"))
    own = small["num_hidden_layers"] - small["num_kv_shared_layers"]
    assert set(small["layer_types"][own:]) == set(small["layer_types"][:own])
    assert len(set(small["layer_types"])) == 2


@pytest.mark.parametrize(("given", "shrunk"), [(32, 4), (8, 2), (1, 1)])
def test_heads_stay_whole_grouped_or_single(given, shrunk):
    small = resolve(shrink_config({"model_type": "llama", "num_key_value_heads": given}))
    assert (small.num_attention_heads, small.num_key_value_heads) == (4, shrunk)


def test_the_surveys_long_prompt_passes_windows_and_thresholds(tmp_path):
    folder = write_tiny("cwm", tmp_path / "tiny")
    tokenizer = loading.load(str(folder), torch.float32, loading.Asked(False, weights=False))[1]
    config = config_of(folder)
    assert config["rope_scaling"]["original_max_position_embeddings"] == THRESHOLD
    assert len(tokenizer.encode(CASES["text"]["prompts"][1])) > max(THRESHOLD, config["sliding_window"])


@pytest.mark.parametrize("model_type", ["glm4_moe", "falcon_h1", "gemma2"])
def test_no_tensor_keeps_its_first_value_and_the_logits_are_sharp(tmp_path, model_type):
    folder = write_tiny(model_type, tmp_path / "tiny")
    assert [name for name, value in load_file(folder / "model.safetensors").items() if not value.std()] == []
    logits = probe(model_of(folder))
    assert 2 < logits.std(-1).mean() < 4.5
    assert len(logits.argmax(-1).unique()) > 20


def test_no_multiplier_is_left_at_one():
    config = default_config("granite")
    values = [config[f"{name}_multiplier"] for name in ("embedding", "residual", "attention")]
    assert len({1.0, config["logits_scaling"], *values}) == 5


def test_the_seed_alone_decides_the_weights(tmp_path):
    def weights(name, seed):
        return (write_tiny("mamba2", tmp_path / name, seed) / "model.safetensors").read_bytes()

    assert weights("one", 0) == weights("again", 0) != weights("other", 1)


def test_variants_are_those_that_move_the_logits():
    assert variants_of("olmo") == ["attention_bias", "clip_qkv", "rope_yarn", "tie_word_embeddings"]
    assert "norm_topk_prob" not in variants_of("deepseek_v2")


def test_the_command_takes_a_type_a_variant_and_a_seed(tmp_path):
    arguments = ["tiny", "type:llama", str(tmp_path / "one"), "--variant", "mlp_bias", "--seed", "3"]
    assert CliRunner().invoke(cli, arguments).exit_code == 0
    same = write_tiny("type:llama", tmp_path / "same", 3, "mlp_bias")
    assert config_of(same)["mlp_bias"]
    assert (same / "model.safetensors").read_bytes() == (tmp_path / "one/model.safetensors").read_bytes()


def test_the_prefix_passes_over_a_family(tmp_path):
    assert config_of(write_tiny("llama", tmp_path / "family")) != config_of(
        write_tiny("type:llama", tmp_path / "type")
    )


def test_the_table_names_real_types_and_published_architectures():
    types = text_model_types()
    assert table._table().keys() - NEWER <= types.keys()
    assert (types["llama"], types["phimoe"]) == ("LlamaForCausalLM", "PhiMoEForCausalLM")


@pytest.mark.extended
@pytest.mark.parametrize("model_type", sorted(table._table().keys() - NEWER))
def test_transformers_reads_every_exception_and_heeds_its_variants(tmp_path, model_type):
    folder = write_tiny(f"type:{model_type}", tmp_path / "tiny")
    assert probe(model_of(folder)).isfinite().all()
    assert table.exceptions_for(model_type).variants.keys() <= set(variants_of(model_type))


@pytest.mark.extended
@pytest.mark.engine
def test_a_prefix_model_reads_its_prompt_in_both_directions(tmp_path):
    result = harness.check(write_tiny("hrm_text", tmp_path / "tiny"), dtype="float32", **CASES["text"])
    assert result.verdict == "equivalent"
