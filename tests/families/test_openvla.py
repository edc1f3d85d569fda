"""OpenVLA: the family and its reference on small towers, and vLLM under the marker `extended`."""

import json
import shutil

import numpy as np
import pytest

import harness
from harness import IMAGE_ASSETS, SIZE_FACTORS
from harness.checkpoints.checkpoint import Checkpoint
from harness.core.case import Turn
from harness.core.errors import InputError
from harness.families import family_for
from harness.families.openvla import family as openvla
from harness.tiny import write_tiny

pytestmark = pytest.mark.engine  # Transformers writes the checkpoints.

SIGN, _ = IMAGE_ASSETS
PROMPT = "In: What action should the robot take to stop?\nOut: "


def write_small(folder, count):
    from harness.tiny.families.openvla import write_openvla

    write_openvla(folder, 0, ["vit_tiny_patch16_224"] * count, 64)
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_small(tmp_path_factory.mktemp("small"), 2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With the real towers, which take 1.5 GB of disk and several seconds an image."""
    folder = write_tiny("openvla", tmp_path_factory.mktemp("openvla"))
    yield folder
    shutil.rmtree(folder)


def family_of(folder):
    return family_for(Checkpoint(folder.name, folder))


def assert_varied_and_seeing(hf_runner, folder):
    with hf_runner(folder, dtype="float") as runner:
        images = [asset.pil_image for asset in IMAGE_ASSETS]
        one, other = runner.generate_greedy_logprobs_limit([PROMPT] * 2, 16, 5, images=images)
    assert one.token_ids != other.token_ids
    assert min(len(set(one.token_ids)), len(set(other.token_ids))) >= 8


def test_the_prompt_has_the_authors_form_and_no_image_mark(small):
    turns = [Turn("user", "<image>Go left. "), Turn("assistant", "abc"), Turn("user", "Stop.")]
    assert family_of(small).prompt(turns) == "In: Go left.\nOut: abc</s>In: Stop.\nOut: "


def test_the_saved_normalisation_wins_over_the_one_that_it_came_from(small):
    settings = family_of(small).checkpoint.image_processor_config
    assert openvla.backbones(settings)[0].mean == [0.484375, 0.455078125, 0.40625]
    assert openvla.backbones({**settings, "tvf_normalize_params": None})[0].mean == [0.485, 0.456, 0.406]


def test_a_processor_config_that_lacks_a_tower_is_bad_input(small):
    settings = family_of(small).checkpoint.image_processor_config
    with pytest.raises(InputError, match="Copy it from"):
        openvla.backbones({**settings, "interpolations": ["bicubic"]})


def test_placeholders_follow_the_first_token(hf_runner, small):
    family = family_of(small)
    prepared = family.recipe(SIGN.pil_image, {})
    with hf_runner(small, dtype="float") as runner:
        plain, inputs = runner.processor(text=PROMPT), runner.processor(text=PROMPT, images=SIGN.pil_image)
    first, *rest = plain["input_ids"][0].tolist()
    assert prepared.placeholders == 16
    assert inputs["input_ids"][0].tolist() == [first, *[family.placeholder_id()] * 16, *rest]
    assert prepared.pixels.shape == (6, 64, 64)
    np.testing.assert_array_equal(inputs["pixel_values"][0], prepared.pixels)


@pytest.mark.parametrize("towers", [1, 2])
def test_output_is_varied_and_depends_on_the_image(hf_runner, tmp_path, towers):
    assert_varied_and_seeing(hf_runner, write_small(tmp_path, towers))


def test_generating_and_scoring_agree(hf_runner, small):
    import torch

    with hf_runner(small, dtype="float") as runner, torch.no_grad():
        inputs = runner.processor(text=PROMPT, images=SIGN.pil_image)
        whole = runner.model.generate(**inputs, max_new_tokens=8, do_sample=False)
        logits = runner.model(input_ids=whole[:, :-1], pixel_values=inputs["pixel_values"]).logits
    assert logits[0, -8:].argmax(-1).tolist() == whole[0, -8:].tolist()


def test_a_checkpoints_own_code_needs_trust_and_an_old_transformers(hf_runner, small, tmp_path):
    copy = shutil.copytree(small, tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps({**config, "auto_map": {"AutoConfig": "theirs.Config"}}))
    (copy / "theirs.py").write_text("raise SystemExit('this must not run')\n")
    with hf_runner(copy, dtype="float") as runner:
        assert type(runner.model).__name__ == "Prismatic"
    with pytest.raises(ValueError, match=r"hf@4\.40\.1"):
        hf_runner(copy, trust_remote_code=True)


@pytest.mark.extended
def test_with_the_real_towers_output_is_varied_and_depends_on_the_image(hf_runner, model):
    assert_varied_and_seeing(hf_runner, model)


@pytest.mark.extended
@pytest.mark.parametrize("size_factors", SIZE_FACTORS)
def test_equivalent_on_vllm(parity, model, size_factors):
    result = parity.check(model, images=[SIGN], prompts=["Stop at the sign."], size_factors=size_factors)
    assert len(result.cases) == max(1, len(size_factors))


@pytest.mark.extended
def test_features_from_the_wrong_block_differ(vllm_runner, model):
    def take_an_earlier_block(running):
        tower = running.vision_backbone.siglip_featurizer
        tower.blocks = tower.blocks[:-1]

    with vllm_runner(model) as engine:
        engine.apply_model(take_an_earlier_block)
        result = harness.check(model, candidate=engine, images=[SIGN], size_factors=[1.0])
    assert (result.verdict, result.stage) == ("different", "model"), str(result)


@pytest.mark.extended
def test_vllm_ignores_a_checkpoints_resize_strategy(model, tmp_path):
    for path in model.glob("*.json"):
        (tmp_path / path.name).write_text(path.read_text().replace("resize-naive", "letterbox"))
    result = harness.check(tmp_path, inputs_only=True, images=[SIGN], size_factors=[0.25])
    assert (result.verdict, result.stage) == ("different", "pixels"), str(result)
    assert "The reference follows the authors' recipe" in str(result)


@pytest.mark.hub_model
@pytest.mark.parametrize("size_factors", SIZE_FACTORS)
def test_the_hub_checkpoint(parity, size_factors):
    # An action is seven tokens, so it takes several to give enough positions.
    tasks = ["pick up the cup", "open the drawer", "push the sign over", "move left", "stack the blocks"]
    prompts = [f"What action should the robot take to {task}?" for task in tasks]
    parity.check("openvla/openvla-7b", prompts=prompts, size_factors=size_factors)
