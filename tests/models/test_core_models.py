"""The models that every run of CI checks, on real vLLM and real Transformers."""

import pytest

from benchmarks.faults import ONE_TILE
from harness import IMAGE_ASSETS, SIZE_FACTORS, check_logprobs_close, check_outputs_equal, rescale_image_size

pytestmark = pytest.mark.core_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# `pytest -m core_model` runs them all. The default run has time only for the last.
SWEEP = [
    *(pytest.param(factors, marks=pytest.mark.extended) for factors in SIZE_FACTORS[:-1]),
    SIZE_FACTORS[-1],
]
QUESTIONS = IMAGE_ASSETS.prompts(
    {"stop_sign": "<image>What does this show?", "cherry_blossom": "<image>What season is it, and why?"}
)


def assert_all_stages_agree(result, with_pixels):
    statuses = {stage: summary.status for stage, summary in result.stages.items()}
    assert statuses.pop("pixels") == ("same" if with_pixels else "not checked")
    assert statuses.pop("response") == "not checked"
    assert set(statuses.values()) == {"same"}
    assert result.allowance.source == "measured"


@pytest.mark.parametrize("size_factors", SWEEP)
def test_smolvlm(parity, size_factors):
    result = parity.check(SMOLVLM, size_factors=size_factors, processor_args=ONE_TILE)
    assert_all_stages_agree(result, with_pixels=bool(size_factors))
    assert len(result.cases) == (2 * len(size_factors) or 15)


@pytest.mark.parametrize("size_factors", SWEEP)
def test_smolvlm_through_the_runners(hf_runner, vllm_runner, image_assets, size_factors):
    prompts, images = [], []
    for question, asset in zip(QUESTIONS, image_assets, strict=True):
        for factor in size_factors or [None]:
            text = question if factor else question.removeprefix("<image>")
            prompts.append(f"<|im_start|>User:{text}<end_of_utterance>\nAssistant:")
            images.append(factor and rescale_image_size(asset.pil_image, factor))
    with vllm_runner(SMOLVLM, dtype="float", mm_processor_kwargs=ONE_TILE) as vllm_model:
        theirs = vllm_model.generate_greedy_logprobs(prompts, 16, 5, images=images)
    with hf_runner(SMOLVLM, dtype="float") as hf_model:
        hf_model.processor.image_processor.size = ONE_TILE["size"]
        ours = hf_model.generate_greedy_logprobs_limit(prompts, 16, 5, images=images)
    assert all(token_ids for token_ids, _, _ in theirs)
    check_logprobs_close(
        outputs_0_lst=ours,
        outputs_1_lst=theirs,
        name_0="hf",
        name_1="vllm",
        warn_on_mismatch=False,
        atol=1e-3,
    )


def test_smollm(parity):
    assert_all_stages_agree(parity.check(SMOLLM), with_pixels=False)


def test_smollm_through_the_runners(hf_runner, vllm_runner, example_prompts):
    with vllm_runner(SMOLLM, dtype="float") as vllm_model:
        theirs = vllm_model.generate_greedy_logprobs(example_prompts, 12, 5)
        their_texts = vllm_model.generate_greedy(example_prompts[:2], 6)
    with hf_runner(SMOLLM, dtype="float") as hf_model:
        ours = hf_model.generate_greedy_logprobs_limit(example_prompts, 12, 5)
        our_texts = hf_model.generate_greedy(example_prompts[:2], 6)
    names = {"name_0": "hf", "name_1": "vllm"}
    check_logprobs_close(
        outputs_0_lst=ours, outputs_1_lst=theirs, always_check_logprobs=True, atol=1e-3, **names
    )
    check_outputs_equal(outputs_0_lst=our_texts, outputs_1_lst=their_texts, **names)
    assert their_texts[0][1].startswith(example_prompts[0])


@pytest.mark.parametrize("size_factors", SWEEP)
@pytest.mark.parametrize("model", ["tiny qwen2-vl", "tiny llava-next"])
def test_tiny_vision_model(parity, find_model, model, size_factors):
    result = parity.check(find_model(model), size_factors=size_factors)
    assert_all_stages_agree(result, with_pixels=bool(size_factors))


def test_whisper(parity):
    result = parity.check("openai/whisper-tiny")
    assert_all_stages_agree(result, with_pixels=True)
    assert len(result.cases[0].candidate_text.split()) > 8
