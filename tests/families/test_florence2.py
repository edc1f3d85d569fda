"""Florence-2: the family and its reference here, and vLLM 0.8.5 under the marker `extended`."""

import json
import shutil
from datetime import UTC, datetime
from importlib.metadata import EntryPoint

import numpy as np
import pytest

import harness
from harness import (
    IMAGE_ASSETS,
    SIZE_FACTORS,
    ExplicitEncoderDecoderPrompt,
    TextPrompt,
    check_logprobs_close,
    rescale_image_size,
)
from harness.checkpoints.checkpoint import Checkpoint
from harness.core.case import Turn
from harness.core.errors import InputError
from harness.families import family_for
from harness.families.florence2 import family as florence2
from harness.tiny import write_tiny

pytestmark = pytest.mark.engine  # Transformers writes the checkpoints.

TASKS = IMAGE_ASSETS.prompts({"stop_sign": "<OD>", "cherry_blossom": "Say what grows in this picture."})
SIGN, _ = IMAGE_ASSETS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny("florence2", tmp_path_factory.mktemp("florence2"))


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


def family_of(folder):
    return family_for(Checkpoint(folder.name, folder))


def edit_json(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def edit_weights(folder, change):
    from safetensors.torch import load_file, save_file

    weights = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors")


def detect(hf_runner, folder, image=SIGN, tokens=8):
    with hf_runner(folder) as runner:
        [output] = runner.generate_encoder_decoder_greedy_logprobs_limit(
            ["<OD>"], tokens, 5, [image.pil_image]
        )
    return output


def test_a_task_stands_alone_and_the_output_keeps_its_places(model):
    family = family_of(model)
    assert family.prompt([Turn("user", "<image>\n<OD>")]) == "<OD>"
    assert family.decoder_prompt() == [2, 0]
    assert family.sanitize("<s>cat<loc_1></s>") == "cat<loc_1>"


@pytest.mark.parametrize(("module", "found"), [("vllm_bart_plugin", True), ("another_plugin", False)])
def test_the_plugin_is_known_by_its_entry_point(model, monkeypatch, module, found):
    point = EntryPoint("bart", f"{module}:register_bart_model", "vllm.general_plugins")
    monkeypatch.setattr(florence2, "entry_points", lambda group: [point] if group == point.group else [])
    assert family_of(model).has_vllm_plugin() is found


def test_text_alone_is_refused_with_the_remedy(model):
    with pytest.raises(InputError, match=r"text alone.*--image"):
        harness.check(model, candidate="hf", prompts=["<OD>"])


def test_a_checkpoints_own_code_is_not_run_unasked(copy):
    edit_json(copy / "config.json", lambda config: config.update(auto_map={"AutoConfig": "theirs.Config"}))
    with pytest.raises(InputError, match="--trust-remote-code"):
        harness.check(copy)


def test_a_seed_gives_the_same_weights_and_another_gives_others(model, tmp_path):
    same, other = (write_tiny("florence2", tmp_path / str(seed), seed) for seed in (0, 1))
    first, *rest = ((folder / "model.safetensors").read_bytes() for folder in (model, same, other))
    assert [weights == first for weights in rest] == [True, False]


def test_output_is_varied_and_depends_on_the_image(hf_runner, model):
    outputs = [detect(hf_runner, model, image, 32) for image in IMAGE_ASSETS]
    assert outputs[0].token_ids != outputs[1].token_ids
    for ids, text, _ in outputs:
        assert len(set(ids)) >= 10
        assert text.startswith("<s>")
        assert "<loc_" in text


def test_the_reference_follows_the_recipe(hf_runner, model):
    family = family_of(model)
    with hf_runner(model) as runner:
        for size in [*family.edge_sizes({}), (333, 41)]:
            image = SIGN.pil_image.resize(size)
            inputs = runner.processor(text="<OD>", images=[image], return_tensors="pt")
            prepared = family.recipe(image, {})
            np.testing.assert_allclose(inputs["pixel_values"][0], prepared.pixels, atol=1e-5)
            assert (inputs["input_ids"] == family.placeholder_id()).sum() == prepared.placeholders


def test_places_are_added_to_a_tokenizer_that_lacks_them_as_microsofts_does(hf_runner, copy):
    edit_json(copy / "tokenizer_config.json", lambda config: config.pop("additional_special_tokens"))

    def drop_places(tokenizer):
        tokenizer["added_tokens"] = [t for t in tokenizer["added_tokens"] if "loc" not in t["content"]]

    edit_json(copy / "tokenizer.json", drop_places)
    size = Checkpoint("copy", copy).tokenizer.get_vocab_size()
    with hf_runner(copy) as runner:
        ids = runner.tokenizer.convert_tokens_to_ids(["<od>", "<loc_0>", "<loc_999>", "<and>"])
    assert [token - size for token in ids] == [0, 4, 1003, 1023]


def test_a_head_that_is_not_stored_is_the_shared_embedding(hf_runner, model, copy):
    def drop_tied(weights):
        for name in [name for name in weights if "lm_head" in name or "embed_tokens" in name]:
            del weights[name]

    edit_weights(copy, drop_tied)
    assert detect(hf_runner, copy).token_ids == detect(hf_runner, model).token_ids


def test_the_bias_on_the_logits_is_kept(hf_runner, copy):
    edit_weights(copy, lambda weights: weights["language_model.final_logits_bias"][0, 77].fill_(50))
    assert set(detect(hf_runner, copy).token_ids[1:]) == {77}


@pytest.mark.parametrize("name", ["image_projection", "image_proj_norm.bias"])
def test_a_missing_weight_is_an_error(hf_runner, copy, name):
    edit_weights(copy, lambda weights: weights.pop(name))
    with pytest.raises(ValueError, match=name):
        hf_runner(copy)


def test_transformers_own_layout_gives_the_same_output(hf_runner, model, tmp_path):
    from transformers import AutoTokenizer, Florence2Processor

    with hf_runner(model) as runner:
        tokenizer = AutoTokenizer.from_pretrained(model, extra_special_tokens={"image_token": "<unk>"})
        runner.model.config.image_token_id = tokenizer.image_token_id
        runner.model.save_pretrained(tmp_path)
        Florence2Processor(runner.processor.image_processor, tokenizer).save_pretrained(tmp_path)
    assert family_of(tmp_path).align_encoder_ids([3, 3, 0, 9, 2]) == [1, 1, 0, 9, 2]
    assert detect(hf_runner, tmp_path).token_ids == detect(hf_runner, model).token_ids


@pytest.mark.extended
@pytest.mark.parametrize("size_factors", SIZE_FACTORS)
def test_equivalent_on_vllm(parity, model, size_factors):
    result = parity.check(model, prompts=TASKS, size_factors=size_factors)
    assert len(result.cases) == len(TASKS) * (len(IMAGE_ASSETS) * len(size_factors) or 1)
    assert ("a blank one" in " ".join(result.notes)) == (not size_factors)
    assert result.candidate.version.startswith("0.8.5")


@pytest.mark.extended
def test_the_edge_suite_finds_this_vllms_known_faults_and_no_others(model):
    """Its Transformers takes a height of 1 or 3 for the channels, and its cache ignores an image's shape."""
    result = harness.check(model, suite="edge")
    assert {case.name: case.stage for case in result.cases if case.verdict != "equivalent"} == {
        "size 1x1": "prompt",
        "size 11x3": "pixels",
        "the same bytes, tall": "pixels",
        "the same image again": "pixels",
    }, str(result)
    assert "output of special tokens" in [case.name for case in result.cases]


@pytest.mark.extended
def test_vllm_scores_a_given_answer(parity, model, tmp_path):
    SIGN.pil_image.save(tmp_path / "sign.png")
    case = {"prompt": "<OD>", "image": "sign.png", "answer": "sign<loc_1><loc_2><loc_30><loc_40>"}
    (tmp_path / "cases.jsonl").write_text(json.dumps(case))
    result = parity.check(model, cases=tmp_path / "cases.jsonl")
    assert len(result.cases[0].token_ids) >= 6


@pytest.mark.extended
def test_rows_and_columns_swapped_in_the_image_positions_differ(vllm_runner, model):
    def swap(running):
        positions = running.image_pos_embed
        positions.row_embeddings, positions.column_embeddings = (
            positions.column_embeddings,
            positions.row_embeddings,
        )

    with vllm_runner(model) as engine:
        engine.apply_model(swap)
        result = harness.check(model, candidate=engine, size_factors=[0.25])
    assert (result.verdict, result.stage) == ("different", "model"), str(result)


@pytest.mark.extended
def test_left_to_itself_vllm_starts_the_decoder_from_other_tokens(model):
    result = harness.check(model, engine_args={"hf_overrides": {}}, size_factors=[0.25])
    assert (result.verdict, result.stage) == ("different", "prompt"), str(result)


def without_start_and_end(output):
    ids, text, logprobs = output
    return ids, text.replace("<s>", "").replace("</s>", ""), logprobs


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:There are no outputs")
@pytest.mark.parametrize("size_factors", SIZE_FACTORS)
def test_in_the_style_of_vllms_own(hf_runner, vllm_runner, image_assets, model, size_factors):
    for asset, task in zip(image_assets, TASKS, strict=True):
        images = [rescale_image_size(asset.pil_image, factor) for factor in size_factors]
        with_images = [
            ExplicitEncoderDecoderPrompt(
                encoder_prompt=TextPrompt(prompt=task, multi_modal_data={"image": image}), decoder_prompt=None
            )
            for image in images
        ]
        with vllm_runner(model, tokenizer_name=model, dtype="float", max_num_seqs=8) as engine:
            vllm_outputs = engine.generate_encoder_decoder_greedy_logprobs(
                with_images, 64, num_logprobs=5, skip_special_tokens=False
            )
        bare = [ExplicitEncoderDecoderPrompt(encoder_prompt=task, decoder_prompt=None)] * len(images)
        with hf_runner(model, dtype="float", skip_tokenizer_init=True) as reference:
            # Such tests point vLLM's runner at Microsoft's head. Ours must not mind.
            reference.model.get_output_embeddings = lambda: reference.model.language_model.lm_head
            hf_outputs = reference.generate_encoder_decoder_greedy_logprobs_limit(
                bare, 64, num_logprobs=5, images=images
            )
        # Transformers spends one of its 64 tokens on the forced first one, so vLLM's text is a token longer.
        assert [len(ids) for ids, _, _ in vllm_outputs] == [64] * len(size_factors)
        check_logprobs_close(
            outputs_0_lst=[without_start_and_end(output) for output in hf_outputs],
            outputs_1_lst=vllm_outputs,
            name_0="hf",
            name_1="vllm",
            num_outputs_0_skip_tokens=1,
            warn_on_mismatch=False,
        )
        assert [ids[1:] for ids, _, _ in hf_outputs] == [ids[:-1] for ids, _, _ in vllm_outputs]


@pytest.mark.hub_model
@pytest.mark.parametrize("size_factors", SIZE_FACTORS)
def test_the_hub_checkpoint(parity, size_factors):
    from huggingface_hub import list_repo_commits

    name = "microsoft/Florence-2-base"
    # Later revisions store the tied head only once, and vLLM 0.8.5 then refuses to start.
    cutoff = datetime(2025, 5, 1, tzinfo=UTC)
    revision = next(commit.commit_id for commit in list_repo_commits(name) if commit.created_at < cutoff)
    parity.check(
        name,
        prompts=["<OD>", "<MORE_DETAILED_CAPTION>"],
        size_factors=size_factors,
        trust_remote_code=True,
        engine_args={"tokenizer": "Isotr0py/Florence-2-tokenizer", "revision": revision},
    )
