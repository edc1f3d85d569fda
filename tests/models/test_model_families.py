"""Each family on real vLLM. Florence-2 and OpenVLA have files of their own, under tests/families."""

import pytest

import harness
from benchmarks import patches
from benchmarks.faults import Fault
from harness import SIZE_FACTORS

extended = pytest.mark.extended


@extended
@pytest.mark.parametrize("size_factors", SIZE_FACTORS)
@pytest.mark.parametrize("model", ["tiny llava", "tiny llava-onevision", "tiny chameleon"])
def test_a_family_is_equivalent(parity, find_model, model, size_factors):
    result = parity.check(find_model(model), size_factors=size_factors)
    assert result.stages["pixels"].checked == 2 * len(size_factors)
    assert (result.candidate.version.startswith("0.28")) == ("no longer runs" in " ".join(result.notes))


@extended
@pytest.mark.parametrize("model", ["tiny llava", "tiny llava-next", "tiny llava-onevision", "tiny chameleon"])
def test_a_family_passes_the_edge_suite(parity, find_model, model):
    # vLLM crashes on a batch of OneVision whose videos have different numbers of frames.
    singly = {"max_num_seqs": 1} if "onevision" in model else {}
    assert parity.check(find_model(model), suite="edge", engine_args=singly).stages["pixels"].status == "same"


@extended
def test_whisper_differs_in_the_edge_suite_only_in_printing_timestamps(find_model):
    """Its tokenizer leaves them out of decoded text, and vLLM's decoder does not."""
    result = harness.check(find_model("Whisper"), suite="edge")
    assert [(case.name, case.stage) for case in result.cases if case.stage] == [
        ("output of added tokens", "text")
    ]
    assert (result.verdict, "<|0.0" in result.findings[0].message) == ("different", True)


@pytest.mark.parametrize(
    ("model", "key"),
    [
        ("tiny qwen2-vl", "pixel_values"),
        ("tiny llava-next", "pixel_values"),
        ("Whisper", "input_features"),
        pytest.param("tiny llava", "pixel_values", marks=extended),
        pytest.param("tiny llava-onevision", "pixel_values", marks=extended),
        pytest.param("tiny chameleon", "pixel_values", marks=extended),
    ],
)
@pytest.mark.extended
def test_a_fault_in_the_media_path_is_found(models, model, key):
    fault = Fault("mirrored", model, "pixels", patches.change_media(lambda values: values.flip(-1), key))
    assert fault.check(models, max_tokens=8).stage == "pixels"


@extended
def test_chameleons_differing_image_tokens_are_named(models):
    fault = Fault(
        "blurred codes",
        "tiny chameleon",
        "pixels",
        patches.change_output("quant_conv", lambda v: v.roll(1, -1)),
    )
    result = fault.check(models)
    assert result.stage == "pixels"
    assert "VQ-GAN tokens of image 1 differ, at (row, column) (0, " in str(result)


@extended
def test_a_named_engine_is_not_replaced(find_model):
    result = harness.check(find_model("tiny chameleon"), candidate="vllm", size_factors=[1.0])
    assert result.verdict != "equivalent"
    assert "no longer runs" not in " ".join(result.notes)


@pytest.mark.hub_model
@pytest.mark.parametrize("size_factors", SIZE_FACTORS)
@pytest.mark.parametrize(
    "model",
    [
        "Qwen/Qwen2-VL-2B-Instruct",
        "llava-hf/llava-1.5-7b-hf",
        "llava-hf/llava-v1.6-mistral-7b-hf",
        "llava-hf/llava-onevision-qwen2-0.5b-ov-hf",
        "facebook/chameleon-7b",
    ],
)
def test_a_familys_real_checkpoint(parity, model, size_factors):
    assert parity.check(model, size_factors=size_factors).figures.positions
