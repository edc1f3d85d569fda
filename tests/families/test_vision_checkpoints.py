"""Tiny checkpoints of vision models, from our descriptions and from a user's own config."""

import json
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import harness
from harness.checkpoints.checkpoint import Checkpoint
from harness.core.case import Turn
from harness.core.errors import InputError
from harness.engines.hf.worker.inputs import to_model
from harness.families import family_for
from harness.families.shared import loading
from harness.tiny import write_tiny
from harness.tiny.shrinking.classes import resolve
from harness.tiny.vision import DESCRIPTIONS, MODEL_TYPES, write_vision
from harness.tiny.vision.from_checkpoint import shrink_vision_config

QUICK = ("gemma3", "gemma4", "qwen3_vl_moe")
DESCRIBED = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.extended) for name in DESCRIPTIONS
]


def written(source, folder, seed=0):
    folder.mkdir()
    write_vision(source, folder, seed)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def last_logits(folder, colours):
    """For one prompt, with an image of each colour in turn."""
    _, processor, model = loading.load(str(folder), torch.float32, loading.Asked(trust_remote_code=False))
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
    text = processor.apply_chat_template(messages) if processor.chat_template else "<image>caption en"
    for colour in colours:
        inputs = processor(text=text, images=[Image.new("RGB", (150, 100), colour)], return_tensors="pt")
        with torch.no_grad():
            yield model(**to_model(dict(inputs), model.device, torch.float32)).logits[0, -1]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return lambda name: root / name if (root / name).exists() else written(name, root / name)


def test_the_types_are_listed_without_torch():
    code = "import sys, harness.tiny.vision; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_each_type_has_the_architecture_that_transformers_gives_it():
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as names

    assert {name: names[name] for name in MODEL_TYPES} == MODEL_TYPES


def test_transformers_ties_no_head_that_a_description_keeps_apart():
    """The head would not be saved, and a release that follows the config would miss it."""
    for name, description in DESCRIPTIONS.items():
        config = {key: value for key, value in description.config.items() if "_token_i" not in key}
        if config.get("tie_word_embeddings") is False:
            assert not resolve({"model_type": name, **config}).tie_word_embeddings, name


@pytest.mark.parametrize("model_type", DESCRIBED)
def test_the_logits_are_not_flat_and_follow_the_image(tiny, model_type):
    red, blue = last_logits(tiny(model_type), ["red", "blue"])
    assert red.std() > 1
    assert (red - blue).abs().max() > 0.1


@pytest.mark.parametrize("model_type", DESCRIBED)
def test_no_tensor_is_left_at_a_value_that_hides_it(tiny, model_type):
    weights = load_file(tiny(model_type) / "model.safetensors")
    idle = [name for name, value in weights.items() if (value == 0).all() or (value == 1).all()]
    endless = [name for name, value in weights.items() if not value.isfinite().all()]
    assert (idle, endless) == ([], [])


def test_weights_have_their_published_names_and_layouts(tiny):
    assert "vision_tower.vision_model.post_layernorm.weight" in load_file(
        tiny("gemma3") / "model.safetensors"
    )
    experts = load_file(tiny("qwen3_vl_moe") / "model.safetensors")
    assert experts["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 128, 2 * 96)


def test_the_seed_alone_decides_the_files(tiny, tmp_path):
    first = contents(tiny("gemma3"))
    assert contents(written("gemma3", tmp_path / "same")) == first
    assert (
        contents(written("gemma3", tmp_path / "other", 1))["model.safetensors"] != first["model.safetensors"]
    )


def test_a_type_that_a_family_writes_is_left_to_it(tiny, tmp_path):
    assert contents(tiny("qwen2_vl")) == contents(write_tiny("qwen2-vl", tmp_path / "own"))


def test_an_unknown_type_is_refused_with_the_choices(tmp_path):
    with pytest.raises(InputError, match=r"'llama'\. Choose one of: .*gemma3"):
        write_vision("llama", tmp_path, 0)


def test_paligemma_gets_its_task_alone(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "paligemma"}')
    family = family_for(Checkpoint("model", tmp_path))
    assert family.prompt([Turn("user", "<image>\ncaption en")]) == "caption en"


@pytest.fixture
def large(tiny, tmp_path):
    """A Gemma 3 of the config class's full size, with no weights."""
    folder = tmp_path / "large"
    folder.mkdir()
    files = contents(tiny("gemma3"))
    config = json.loads(files["config.json"])
    config["text_config"] = {"vocab_size": config["text_config"]["vocab_size"]}
    config["vision_config"] |= {"hidden_size": 1152, "num_attention_heads": 16, "num_hidden_layers": 27}
    files["config.json"] = json.dumps({**config, "quantization_config": {"quant_method": "fp8"}}).encode()
    for name in files.keys() - {"model.safetensors"}:
        (folder / name).write_bytes(files[name])
    return folder


def test_a_checkpoint_is_shrunk_and_keeps_its_tokenizer_and_processor(large, tmp_path):
    small = written(Checkpoint("large", large), tmp_path / "small")
    before, after = contents(large), contents(small)
    assert {name for name in after if after[name] != before.get(name)} == {"config.json", "model.safetensors"}
    assert len(after["model.safetensors"]) < 10 << 20
    assert b"quantization_config" not in after["config.json"]
    red, blue = last_logits(small, ["red", "blue"])
    assert (red - blue).abs().max() > 0.1


def test_a_checkpoint_without_its_processor_is_refused(large, tmp_path):
    (large / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="large has no image processor"):
        written(Checkpoint("large", large), tmp_path / "small")


def test_a_checkpoint_without_a_tower_is_refused():
    with pytest.raises(InputError, match="has no vision_config"):
        shrink_vision_config({"model_type": "gemma4", "vision_config": None})


def test_a_flat_config_stays_flat_and_keeps_both_kinds_of_tower_layer():
    rope = {"type": "mrope", "mrope_section": [16, 24, 24]}
    flat = {"model_type": "qwen2_5_vl", "hidden_size": 3584, "num_attention_heads": 28, "rope_scaling": rope}
    small = shrink_vision_config(flat)
    assert "text_config" not in small
    read = resolve(small)
    assert read.text_config.rope_parameters["mrope_section"] == [4, 6, 6]
    assert read.vision_config.out_hidden_size == read.text_config.hidden_size == 128
    assert (read.vision_config.depth, read.vision_config.fullatt_block_indexes) == (3, [1, 2])


def test_each_deepstack_feature_is_followed_by_a_decoder_layer():
    read = resolve(shrink_vision_config({"model_type": "qwen3_vl"}))
    assert (read.vision_config.depth, read.vision_config.deepstack_visual_indexes) == (5, [1, 2, 3])
    assert read.text_config.num_hidden_layers == 4


def test_granite_keeps_the_order_of_its_sources_and_targets():
    pairs = [[-9, 9], [-5, 6], [-1, 0]]
    small = shrink_vision_config({"model_type": "granite4_vision", "deepstack_layer_map": pairs})
    assert small["deepstack_layer_map"] == [[-4, 2], [-3, 1], [-1, 0]]
    assert small["spatial_target_layers"] == [3, 4, 5, 6]
    assert small["text_config"]["num_hidden_layers"] == 7


@pytest.mark.parametrize(
    ("given", "kept", "depth"), [(-1, -1, 2), (-2, -2, 3), (0, -3, 2), ([3, 7, -1], [-3, -2, -1], 4)]
)
def test_feature_layers_are_renumbered(given, kept, depth):
    small = shrink_vision_config({"model_type": "llava", "vision_feature_layer": given})
    assert (small["vision_feature_layer"], small["vision_config"]["num_hidden_layers"]) == (kept, depth)


@pytest.mark.extended
@pytest.mark.parametrize("model_type", DESCRIPTIONS)
def test_each_type_can_also_be_shrunk_from_a_checkpoint(tiny, tmp_path, model_type):
    small = written(Checkpoint("source", tiny(model_type)), tmp_path / "small")
    red, blue = last_logits(small, ["red", "blue"])
    assert (red - blue).abs().max() > 0.1


@pytest.mark.extended
@pytest.mark.engine
@pytest.mark.parametrize(
    ("model_type", "options"), [("qwen3_vl_moe", {}), ("paligemma", {"candidate": "hf"})]
)
def test_a_check_compares_pixels_and_logprobs(tiny, model_type, options):
    result = harness.check(tiny(model_type), dtype="float32", size_factors=[0.25], max_tokens=12, **options)
    assert result, result
    assert result.stages["pixels"].checked == result.stages["model"].checked > 0
