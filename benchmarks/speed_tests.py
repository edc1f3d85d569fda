"""The standard sweep as users would write it. `benchmarks.speed` times these."""

import pytest

from benchmarks.speed_scripts import MODEL, PROMPT, SIZE, SWEEP, TOKENS, TOP
from harness import check_logprobs_close, rescale_image_size

three_tests = pytest.mark.parametrize("size_factors", SWEEP)


@three_tests
def test_fixture(parity, size_factors):
    parity.check(
        MODEL, size_factors=size_factors, max_tokens=TOKENS, processor_args={"size": SIZE}, dtype="float32"
    )


@three_tests
def test_runners(hf_runner, vllm_runner, image_assets, size_factors):
    batches = [[rescale_image_size(asset.pil_image, f) for f in size_factors] for asset in image_assets]
    prompts = [PROMPT] * len(size_factors)
    with vllm_runner(MODEL, dtype="float32", mm_processor_kwargs={"size": SIZE}) as model:
        theirs = [model.generate_greedy_logprobs(prompts, TOKENS, TOP, images=images) for images in batches]
    with hf_runner(MODEL, dtype="float32") as model:
        model.processor.image_processor.size = SIZE
        ours = [
            model.generate_greedy_logprobs_limit(prompts, TOKENS, TOP, images=images) for images in batches
        ]
    for one, other in zip(ours, theirs, strict=True):
        check_logprobs_close(
            outputs_0_lst=one, outputs_1_lst=other, name_0="hf", name_1="vllm", warn_on_mismatch=False
        )
