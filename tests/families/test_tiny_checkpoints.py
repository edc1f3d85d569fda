"""The tiny checkpoints under Transformers, and the families' recipes against its PIL processors."""

import numpy as np
import pytest
from PIL import Image

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.case import Turn
from harness.families import family_for
from harness.families.base import chat_messages
from harness.tiny import write_tiny

pytestmark = pytest.mark.engine  # Transformers writes the checkpoints.

VISION = ["qwen2-vl", "llava", "llava-next", "llava-onevision", "chameleon"]
ALL = ["llama", *VISION]
TOKENS = 16


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")
    return lambda name: root / name if (root / name).exists() else write_tiny(name, root / name)


def noise(size, seed=0):
    """Coarse enough to survive a resize."""
    cells = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.NEAREST)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def load(folder):
    from transformers import AutoImageProcessor, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    processor.image_processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    return family_for(Checkpoint(folder.name, folder)), processor


def encode(family, processor, images, **processor_args):
    turns = [Turn("user", "<image>" * len(images) + "What is this?")]
    text = family.prompt(turns) or processor.apply_chat_template(
        chat_messages(turns), add_generation_prompt=True
    )
    return processor(text=[text], images=[images], return_tensors="pt", **processor_args)


def generate(model, inputs):
    return model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, -TOKENS:].tolist()


def load_model(auto_class, folder):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


@pytest.mark.parametrize("name", ALL)
def test_a_seed_gives_the_same_bytes_and_another_gives_other_weights(tiny, tmp_path, name):
    first = contents(tiny(name))
    assert contents(write_tiny(name, tmp_path / "again")) == first
    other = contents(write_tiny(name, tmp_path / "other", seed=1))
    assert [file for file in first if first[file] != other[file]] == ["model.safetensors"]


@pytest.mark.parametrize("name", ALL)
def test_a_tiny_checkpoint_selects_its_family_and_is_small(tiny, name):
    checkpoint = Checkpoint(name, tiny(name))
    assert family_for(checkpoint).name == name
    assert checkpoint.takes_images == (name in VISION)
    assert checkpoint.context >= 4096
    assert checkpoint.weight_bytes < 8 << 20


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "gemma2"])
def test_text_models_give_varied_output_that_depends_on_the_prompt(tmp_path, model_type):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from harness.tiny.shared.text import write_text_model

    write_text_model(tmp_path, model_type, num_hidden_layers=3)
    model, tokenizer = load_model(AutoModelForCausalLM, tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert len(model.model.layers) == 3
    outputs = []
    for text in ("Name a colour.", "What is the time?"):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        outputs.append(generate(model, inputs))
    assert outputs[0] != outputs[1]
    for output in outputs:
        assert len(set(output)) >= TOKENS // 2
        assert not set(output) & set(tokenizer.all_special_ids)


@pytest.mark.parametrize("name", VISION)
def test_output_is_varied_and_depends_on_the_image(tiny, name):
    from transformers import AutoModelForImageTextToText

    family, processor = load(tiny(name))
    model = load_model(AutoModelForImageTextToText, tiny(name))
    outputs = [generate(model, encode(family, processor, [noise((150, 100), seed)])) for seed in (0, 1)]
    assert outputs[0] != outputs[1]
    for output in outputs:
        assert len(set(output)) >= TOKENS // 2
        assert not set(output) & set(processor.tokenizer.all_special_ids)


def follows_recipe(family, processor, size, /, **processor_args):
    image = noise(size)
    inputs = encode(family, processor, [image], **processor_args)
    prepared = family.recipe(image, processor_args)
    assert prepared.pixels.dtype == np.float32
    assert int((inputs["input_ids"] == family.placeholder_id()).sum()) == prepared.placeholders, size
    pixels = inputs["pixel_values"].numpy().reshape(prepared.pixels.shape)
    return np.abs(pixels - prepared.pixels).max() < 1e-5


@pytest.mark.parametrize("name", [name for name in VISION if name != "chameleon"])
def test_the_recipe_equals_transformers_pil_processor(tiny, name):
    family, processor = load(tiny(name))
    edges = family.edge_sizes({})
    assert 8 <= len(set(edges)) == len(edges) <= 16
    for size in [*edges, (640, 480), (183, 488), (1001, 333), (30, 20)]:
        assert follows_recipe(family, processor, size), size


def test_chameleons_recipe_parts_from_transformers_only_where_it_rounds_the_long_side_up(tiny):
    family, processor = load(tiny("chameleon"))
    sizes = [*family.edge_sizes({}), (640, 480), (183, 488)]
    rounded_up = [size for size in sizes if 64 * max(size) / min(size) % 1 > 0.5]
    assert rounded_up
    assert [size for size in sizes if not follows_recipe(family, processor, size)] == rounded_up


def test_qwen2_vls_recipe_obeys_a_users_limits(tiny):
    family, processor = load(tiny("qwen2-vl"))
    size = {"shortest_edge": 3136, "longest_edge": 12544}
    assert follows_recipe(family, processor, (640, 480), size=size)
    assert family.recipe(noise((640, 480)), {"max_pixels": 12544}).placeholders == 12
    assert family.recipe(noise((640, 480)), {"images_kwargs": {"size": size}}).placeholders == 12


@pytest.mark.parametrize("name", VISION)
def test_a_recipe_has_no_opinion_under_arguments_that_it_does_not_know(tiny, name):
    family = family_for(Checkpoint(name, tiny(name)))
    assert family.recipe(noise((64, 64)), {"do_normalize": False}) is None
    assert family.recipe(noise((64, 64)), {"backend": "pil"}) is not None
    assert family.edge_sizes({"do_normalize": False}) == family.edge_sizes({})
