"""The makers' CUDA build of vLLM, running its GPU worker on a CPU. See tests/gpu_stand_in/README.md.

These runs say nothing of a GPU's rounding. STAND_IN_PYTHON names an interpreter that has the vLLM to test.
Without it, one is built from the GPU lock.
"""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

import harness
from benchmarks import edits
from benchmarks.faults import where_found
from benchmarks.lora_faults import write_adapter
from harness.cases.assets import IMAGE_ASSETS
from harness.runtime.environments.recipes import Recipe, install
from harness.runtime.environments.store import provide
from harness.tiny import write_tiny
from harness.vllm_compat.base import pytest_options

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.extended, pytest.mark.engine]
SHORT = {"prompts": ["Hello there"], "max_tokens": 4}
ONE_IMAGE = {"images": [IMAGE_ASSETS[0].pil_image], "size_factors": [0.1], "max_tokens": 4}


@pytest.fixture(scope="module")
def python():
    if given := os.environ.get("STAND_IN_PYTHON"):
        return given
    recipe = Recipe("gpu-stand-in", "the GPU lock", lock=ROOT / "requirements" / "gpu.txt")
    return (
        provide(recipe.name, recipe.identity(), "bin/python", partial(install, recipe), print) / "bin/python"
    )


@pytest.fixture
def check(python, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "gpu_stand_in"))
    monkeypatch.setenv("GPU_STAND_IN", "1")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return partial(harness.check, candidate=f"vllm@{python}")


@pytest.fixture
def tiny(tmp_path):
    return lambda source: write_tiny(source, tmp_path / "tiny")


def test_text_agrees_and_the_result_says_what_ran(check, llama):
    result = check(llama, **SHORT)
    assert result, str(result)
    settings = result.candidate.settings
    assert (settings["implementation"], settings["attention back end"]) == ("transformers", "TRITON_ATTN")
    assert (settings["compiled"], settings["CUDA graphs"], settings["TF32"]) == (False, False, "off")
    assert "stand-in" in str(result)
    assert any("no second opinion" in note for note in result.notes)


@pytest.mark.parametrize(
    "source",
    ["qwen2-vl", "llava", "llava-next", "llava-onevision", "openvla", "idefics3", "gemma3"],
)
def test_a_vision_family_agrees(check, tiny, source):
    result = check(tiny(source), prompts=["Stop."], **ONE_IMAGE)
    assert result, str(result)
    assert result.stages["pixels"].status == "same"
    assert not any("could not be seen" in note for note in result.notes)


@pytest.mark.parametrize(("model", "implementation"), [("llama", "transformers"), ("gemma2", "vllm")])
def test_a_fault_is_caught_and_placed(check, find_model, broken, model, implementation):
    model = find_model(f"tiny {model}")
    spoilt = broken(model, edits.scale_weight("layers.1.mlp.gate_proj.weight", 1.02))
    result = check(model, candidate_model=spoilt, explain=True, **SHORT)
    assert (result.stage, where_found(result)) == ("model", "decoder 1 mlp"), str(result)
    assert result.candidate.settings["implementation"] == implementation


@pytest.mark.parametrize("inputs_only", [True, False])
def test_images_with_unequal_tile_counts_agree(check, tiny, tmp_path, inputs_only):
    """One is black, so its own tiles look like the filler."""
    Image.new("RGB", (60, 40)).save(tmp_path / "black.png")
    IMAGE_ASSETS[0].pil_image.resize((300, 100)).save(tmp_path / "wide.png")
    row = {"prompt": "<image><image>Compare them.", "images": ["black.png", "wide.png"]}
    (tmp_path / "cases.jsonl").write_text(json.dumps(row))
    options = {"inputs_only": True} if inputs_only else {"max_tokens": 4}
    result = check(tiny("llava-onevision"), cases=tmp_path / "cases.jsonl", **options)
    assert result, str(result)
    assert result.stages["pixels"].status == "same"


def test_whisper_starts(check, python):
    """Its 1,500 encoder positions would take many minutes to interpret, so this goes no further."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(pytest_options, "candidate", f"vllm@{python}")
        with harness.VllmRunner("openai/whisper-tiny") as runner:
            assert runner.apply_model(lambda model: type(model).__name__) == [
                "WhisperForConditionalGeneration"
            ]


def test_a_mamba_hybrid_starts(check, tiny):
    """Its kernels fail in Triton's interpreter, so this goes no further."""
    result = check(tiny("falcon_h1"), **SHORT)
    assert result.candidate is not None, str(result)
    assert result.candidate.settings["model class"] == "FalconH1ForCausalLM"


@pytest.mark.parametrize(("source", "stage"), [("gemma3", None), ("paligemma", "model")])
def test_an_image_that_cannot_be_split_is_given_room(check, tiny, source, stage):
    """PaliGemma's difference is a real one. See docs/known-differences.md."""
    result = check(tiny(source), suite="edge", only=["image split across steps"], max_tokens=4, timeout=200)
    assert (result.stage, result.errors) == (stage, []), str(result)
    assert any("so it was given more" in note for note in result.notes)


@pytest.mark.parametrize("source", ["deepseek_v3", "qwen3_next"])
def test_a_model_with_no_float32_kernels_is_told_the_dtype_to_use(check, tiny, source):
    result = check(tiny(source), **SHORT)
    assert result.verdict == "error"
    assert "Use --dtype bfloat16" in result.errors[0]


def test_an_adapter_is_refused_in_float32(check, llama, tmp_path):
    """The stand-in's platform names no LoRA kernels, so it cannot run an adapter in 16 bits."""
    adapter = write_adapter(llama, tmp_path / "adapter", size=0.05)
    assert "no float32 kernels for LoRA" in str(check(adapter, **SHORT))


def test_the_newer_runner_shows_its_blocks_in_16_bits(check, llama, tmp_path):
    broken = shutil.copytree(llama, tmp_path / "broken")
    edits.scale_weight("layers.1.mlp.down_proj.weight", 1.01)(broken)
    prompts = {"prompts": ["The tide", "A bee"], "raw_prompts": True, "max_tokens": 16}
    result = check(llama, candidate_model=broken, dtype="bfloat16", **prompts)
    assert (result.blocks.judged, result.blocks.differing) == (6, 1), str(result)
    assert (result.location.layer, result.location.block) == (1, "mlp")
