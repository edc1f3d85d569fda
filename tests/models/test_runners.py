"""The runners' sharing of engines, and the patches that tests make through them."""

import os

import pytest

from harness import EngineError, InputError, TextPrompt, check_logprobs_close
from harness.engines.local.engine import LocalSession
from harness.runtime.pool import shared_pool

NAMES = {"name_0": "hf", "name_1": "vllm", "warn_on_mismatch": False}


def test_runners_share_a_start_until_one_is_patched(vllm_runner, llama, monkeypatch):
    starts, begin = [], LocalSession._begin
    monkeypatch.setattr(LocalSession, "_begin", lambda engine: starts.append(engine) or begin(engine))

    def generate(patch=None):
        with vllm_runner(llama, max_num_seqs=3) as model:
            if patch:
                assert model.apply_model(patch) == ["done"]
            return model.generate_greedy(["The tide"], 8)

    def spoil(model):
        model.model.norm.weight.data.neg_()
        return "done"

    first = generate()
    # As importing OpenCV does, in the first test that loads Transformers.
    monkeypatch.setenv("LD_LIBRARY_PATH", "/site-packages/cv2/../../lib64", prepend=":")
    assert generate() == first
    assert generate(spoil) != first
    assert len(starts) == 1
    assert generate() == first
    assert len(starts) == 2


def test_an_error_in_apply_model_is_raised_and_the_engine_is_not_silently_replaced(vllm_runner, llama):
    with vllm_runner(llama) as model:
        with pytest.raises(EngineError, match="no_such_module"):
            model.apply_model(lambda module: module.no_such_module)
        with pytest.raises(EngineError, match="would lack what apply_model did"):
            model.generate_greedy(["The tide"], 2)


def test_patches_to_the_hf_runner_take_effect(hf_runner, llava, image_assets):
    arguments = (["<image>What is it?"], 4, 5)
    images = [image_assets[0].pil_image]
    with hf_runner(llava) as model:
        plain = model.generate_greedy_logprobs_limit(*arguments, images=images)
        processor = model.processor
        model.processor = lambda images, **rest: processor(images=[images[0].rotate(90)], **rest)
        turned = model.generate_greedy_logprobs_limit(*arguments, images=images)
        model.model.lm_head.weight.data.neg_()
        negated = model.generate_greedy_logprobs_limit(*arguments, images=images)
    assert plain != turned != negated
    with pytest.raises(AssertionError, match="not among the best"):
        check_logprobs_close(outputs_0_lst=plain, outputs_1_lst=negated, **NAMES)


def test_the_hf_runner_generates_even_after_vllm_has_answered(hf_runner, vllm_runner, llama):
    with vllm_runner(llama, dtype="float32") as model:
        model.generate_greedy_logprobs(["The tide"], 8, 5)
    with hf_runner(llama, dtype="float32") as model:
        passes = []
        model.model.register_forward_hook(lambda *_: passes.append(1))
        [output] = model.generate_greedy_logprobs_limit(["The tide"], 8, 5)
    assert len(passes) == len(output.token_ids) == 8


def test_prompt_forms_prompt_logprobs_and_empty_batches(hf_runner, vllm_runner, llava, image_assets):
    pair = [asset.pil_image for asset in image_assets]
    text = "<image><image>Compare."
    with vllm_runner(llava) as model:
        theirs = model.generate_greedy_logprobs(
            [TextPrompt(prompt=text, multi_modal_data={"image": pair})], 6, 5
        )
        [(_, _, _, of_prompt)] = model.generate_greedy_logprobs(["Hello"], 2, 5, num_prompt_logprobs=3)
        assert model.generate_greedy_logprobs([], 6, 5, images=[]) == []
        with pytest.raises(InputError, match="1 prompts and 2 entries of image"):
            model.generate_greedy([text], 2, images=pair)
    with hf_runner(llava) as model:
        ours = model.generate_greedy_logprobs_limit([text], 6, 5, images=[pair])
    check_logprobs_close(outputs_0_lst=ours, outputs_1_lst=theirs, atol=1e-2, **NAMES)
    assert of_prompt[0] is None
    assert all(len(row) >= 3 for row in of_prompt[1:])


@pytest.mark.extended
def test_audio_through_the_runners(hf_runner, vllm_runner):
    import soundfile

    from harness.cases.assets import SPEECH

    prompts = ["<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"]
    audios = [soundfile.read(SPEECH, dtype="float32")]
    with vllm_runner("openai/whisper-tiny") as model:
        theirs = model.generate_greedy_logprobs(prompts, 8, 5, audios=audios)
    with hf_runner("openai/whisper-tiny") as model:
        ours = model.generate_greedy_logprobs_limit(prompts, 8, 5, audios=audios)
    assert ours[0].token_ids == theirs[0].token_ids
    check_logprobs_close(outputs_0_lst=ours, outputs_1_lst=theirs, atol=1e-3, **NAMES)


@pytest.mark.extended
def test_two_ranks_of_tensor_parallelism(parity, llava):
    shared_memory = set(os.listdir("/dev/shm"))
    result = parity.check(
        llava, engine_args={"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
    )
    assert result.stages["pixels"].status == "same"
    shared_pool().close()
    assert not [name for name in set(os.listdir("/dev/shm")) - shared_memory if name.startswith("psm_")]
