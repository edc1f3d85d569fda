"""Checkpoints that also come in Mistral's own format, as Mistral's on the Hub do."""

import base64
import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

import harness
from harness.tiny.shared.text import write_text_model

SHORT = {"prompts": ["Hello there"], "max_tokens": 8}
NAMES = {
    "model.embed_tokens": "tok_embeddings", "lm_head": "output", "model.": "", "self_attn": "attention",
    "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "mlp": "feed_forward",
    "q_proj": "wq", "k_proj": "wk", "v_proj": "wv", "o_proj": "wo",
    "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3",
}  # fmt: skip


def in_mistrals_layout(name, weight):
    """Its rope pairs neighbours, where that of Transformers pairs the halves of a head."""
    if re.search("[qk]_proj", name):
        weight = weight.view(-1, 2, 16, 128).transpose(1, 2).reshape(weight.shape)
    for old, new in NAMES.items():
        name = name.replace(old, new)
    return name, weight.contiguous()


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Both formats, with one tokenizer of bytes in each."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    folder = tmp_path_factory.mktemp("mistral")
    write_text_model(folder, "mistral", vocab_size=1256, bos_token_id=1, eos_token_id=2, pad_token_id=11)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    pieces = [base64.b64encode(bytes([byte])).decode() for byte in range(256)]
    vocabulary = [{"rank": at, "token_bytes": piece, "token_str": None} for at, piece in enumerate(pieces)]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 1256, "default_num_special_tokens": 1000}
    tekken = {"config": {"pattern": r"\s?\S+|\s+", "version": "v3", **sizes}, "vocab": vocabulary}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    convert_tekken_tokenizer(str(folder / "tekken.json")).save_pretrained(folder)
    sizes = {"dim": 128, "n_layers": 2, "head_dim": 32, "hidden_dim": 256, "n_heads": 4, "n_kv_heads": 2}
    sizes |= {"norm_eps": 1e-5, "rope_theta": 1e4, "vocab_size": 1256, "max_position_embeddings": 4096}
    (folder / "params.json").write_text(json.dumps(sizes))
    weights = load_file(folder / "model.safetensors")
    save_file(dict(map(in_mistrals_layout, weights, weights.values())), folder / "consolidated.safetensors")
    return folder


def without(model, tmp_path, *names):
    return shutil.copytree(model, tmp_path / "copy", ignore=shutil.ignore_patterns(*names))


@pytest.fixture
def spoilt(both, tmp_path):
    """Only Mistral's copy of the weights is wrong."""
    path = without(both, tmp_path) / "consolidated.safetensors"
    weights = load_file(path)
    save_file({**weights, "norm.weight": 1.1 * weights["norm.weight"]}, path)
    return path.parent


@pytest.mark.engine
def test_both_sides_read_the_same_files_and_the_result_says_so(spoilt):
    result = harness.check(spoilt, **SHORT)
    assert result, str(result)
    assert any("Mistral's own format" in note for note in result.notes)


@pytest.mark.engine
@pytest.mark.extended
def test_mistrals_format_is_checked_when_it_is_asked_for(both, spoilt):
    healthy, broken = (
        harness.check(m, engine_args={"load_format": "mistral"}, **SHORT) for m in (both, spoilt)
    )
    assert healthy, str(healthy)
    assert broken.stage == "model"


@pytest.mark.engine
@pytest.mark.extended
@pytest.mark.parametrize(
    "missing", [["consolidated*"], ["tokenizer*", "chat_template*"]], ids=["hub", "tekken"]
)
def test_a_part_of_the_files_will_do(both, tmp_path, missing):
    result = harness.check(without(both, tmp_path, *missing), **SHORT)
    assert result, str(result)


@pytest.mark.parametrize("missing", [["model*"], ["model*", "config.json"]])
def test_mistrals_format_alone_is_refused_before_anything_loads(both, tmp_path, missing):
    with pytest.raises(harness.InputError, match=r"Mistral's own .*Give a copy"):
        harness.check(without(both, tmp_path, *missing))
