"""The makers' CUDA build of vLLM, running its GPU worker on a CPU. See tests/gpu_stand_in/README.md.

These runs say nothing of a GPU's rounding. STAND_IN_PYTHON names an interpreter that has the vLLM to test.
Without it, one is built from the GPU lock.
"""

import json
import os
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

import harness
from benchmarks import edits, patches
from benchmarks.detection import EVERY_FAULT
from benchmarks.faults import Fault, where_found
from benchmarks.load_faults import LOAD_FAULTS
from benchmarks.lora_faults import write_adapter
from benchmarks.pooling_faults import EMBEDDER, cls_for_mean
from harness.cases.assets import IMAGE_ASSETS
from harness.checking.plan import make_plan
from harness.core.options import Options
from harness.runtime.environments.recipes import Recipe, install
from harness.runtime.environments.store import provide
from harness.tiny import write_tiny
from harness.vllm_compat.base import pytest_options

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.extended, pytest.mark.engine]
SHORT = {"prompts": ["Hello there"], "max_tokens": 4}
IN_16_BITS = {"prompts": ["The tide", "A bee"], "raw_prompts": True, "max_tokens": 16}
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
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [ROOT / "tests" / "gpu_stand_in", ROOT])))
    monkeypatch.setenv("GPU_STAND_IN", "1")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(pytest_options, "candidate", f"vllm@{python}")
    return partial(harness.check, candidate=f"vllm@{python}", reference=f"hf@{python}")


@pytest.fixture
def twice(check):
    """Checks one engine as it is, which must pass, and then with a fault. Gives both results."""

    def run(model, patch, dtype="float32", engine_args=None, **options):
        with harness.VllmRunner(model, dtype=dtype, enforce_eager=True, **engine_args or {}) as engine:
            healthy = check(model, candidate=engine, **options)
            assert healthy.verdict == "equivalent", str(healthy)
            engine.apply_model(patch)
            return healthy, check(model, candidate=engine, **options)

    return run


@pytest.fixture
def tiny(tmp_path):
    return lambda source: write_tiny(source, tmp_path / "tiny")


def test_text_agrees_and_the_result_says_what_ran(check, llama, monkeypatch):
    monkeypatch.setenv("STAND_IN_ATTENTION", "triton")
    result = check(llama, **SHORT)
    assert result, str(result)
    settings = result.candidate.settings
    assert (settings["implementation"], settings["attention back end"]) == ("transformers", "TRITON_ATTN")
    assert (settings["compiled"], settings["CUDA graphs"], settings["TF32"]) == (False, False, "off")
    assert "stand-in" in str(result)
    assert any("no second opinion" in note for note in result.notes)


@pytest.mark.parametrize(
    "source",
    ["qwen2-vl", "llava", "llava-next", "llava-onevision", "openvla", "gemma3"],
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


def test_idefics3_agrees_only_if_its_files_state_the_normalisation(check, tiny, tmp_path):
    """vLLM reads no default of the processor's class, and then gives the vision tower plain bytes."""
    model, options = tiny("idefics3"), {"prompts": ["Stop."], **ONE_IMAGE}
    result = check(model, **options)
    assert result.stage == "pixels", str(result)
    assert re.search(r"the worst by 2\d\d", str(result)), str(result)
    stated = shutil.copytree(model, tmp_path / "stated")
    file = stated / "preprocessor_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    )
    assert (result := check(stated, **options)), str(result)


def test_a_fault_behind_an_image(twice, llava):
    patch = patches.scale_output("layers.1.mlp", 1.05, vision=True)
    _, result = twice(llava, patch, prompts=["Stop."], **ONE_IMAGE)
    assert where_found(result) == "vision 1 mlp", str(result)


def test_whisper(twice, find_model):
    healthy, result = twice(
        find_model("Whisper"), patches.scale_output("layers.2.encoder_attn", 1.05), max_tokens=4
    )
    assert healthy.stages["pixels"].status == "same"
    assert result.stage == "model", str(result)


def test_pooling(twice, find_model):
    _, result = twice(find_model(EMBEDDER), cls_for_mean, prompts=["The tide", "A bee flew by."])
    assert where_found(result) == "pooler", str(result)


def test_a_mixture_of_experts(twice, find_model):
    _, result = twice(find_model("tiny qwen3-moe"), patches.scale_output("layers.1.mlp", 1.02), **SHORT)
    assert where_found(result) == "decoder 1 mlp", str(result)


def test_a_short_load(twice, find_model, tmp_path):
    model, limit = find_model("tiny qwen3"), {"max_model_len": 512}
    jobs = make_plan(Options(model, suite="load", engine_args=limit), tmp_path).jobs
    only = [job.name for job in jobs if re.match(r"crowded|prefixes [128] |busy [123] ", job.name)]
    fault = next(one for one in LOAD_FAULTS if "preempted" in one.name)
    healthy, result = twice(model, fault.patch, engine_args=limit, suite="load", only=only)
    counts = ("cached_tokens", "split_prefills", "mixed_steps", "preemptions", "aborted")
    assert all(getattr(healthy.coverage, name) for name in counts), healthy.coverage
    assert result.stage == "model", str(result)


def test_repro_writes_a_script_only_for_a_fault(check, llama, tmp_path):
    script = tmp_path / "shown.py"
    assert check(llama, repro=script, **SHORT)
    assert not script.exists()
    result = check(llama, engine_args={"hf_overrides": {"rms_norm_eps": 0.01}}, repro=script, **SHORT)
    assert (result.reduced.script, result.reduced.prompt_tokens) == (str(script), 1), str(result)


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


@pytest.mark.usefixtures("check")
def test_a_survey_finds_nothing_new_in_types_that_the_newest_releases_brought_or_changed(python):
    """The command runs in that environment, whose Transformers writes the checkpoints."""
    types = ["param2moe", "sarvam_moe", "dory", "mimo_v2_flash"]
    options = ["--known=default", "--no-variants", "--engine-arg=max_num_batched_tokens=2048"]
    done = subprocess.run(
        [python, "-m", "harness", "survey", *types, *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 equivalent, 1 different, 1 without a verdict, 2 known." in done.stdout


@pytest.mark.parametrize("source", ["deepseek_v3", "qwen3_next"])
def test_a_model_with_no_float32_kernels_is_told_the_dtype_to_use(check, tiny, source):
    result = check(tiny(source), **SHORT)
    assert result.verdict == "error"
    assert "Use --dtype bfloat16" in result.errors[0]


def test_an_adapter_is_refused_in_float32(check, llama, tmp_path):
    adapter = write_adapter(llama, tmp_path / "adapter", size=0.05)
    assert "no float32 kernels for LoRA" in str(check(adapter, **SHORT))


def test_an_adapter_in_16_bits(twice, find_model, tmp_path):
    model = find_model("tiny qwen3")
    adapter = write_adapter(model, tmp_path / "adapter", size=0.05, target_modules=["o_proj"])
    arguments = {"enable_lora": True, "max_loras": 2, "lora_target_modules": ["o_proj"]}
    # This is the adapter's own kernel, whose last argument is its scale.
    patch = patches.wrap(
        "vllm.lora.punica_wrapper.punica_gpu.lora_shrink",
        lambda own, *given, **more: own(*given[:-1], given[-1] / 2, **more),
    )
    _, result = twice(model, patch, "bfloat16", arguments, adapters=[adapter], **IN_16_BITS)
    assert result.stage == "model", str(result)
    assert not any(case.stage for case in result.cases if "base model" in case.name), str(result)


def test_the_newer_runner_shows_its_blocks_in_16_bits(twice, llama):
    healthy, result = twice(llama, patches.scale_output("layers.1.mlp", 1.01), "bfloat16", **IN_16_BITS)
    assert (healthy.blocks.judged, healthy.blocks.differing) == (10, 0), str(healthy)
    assert (result.blocks.differing, where_found(result)) == (1, "decoder 1 mlp"), str(result)


def test_the_hooks_for_llama_each_change_what_transformers_code_computes(check, llama):
    """One after another on one engine, so each is told from those before it by the logprobs that it moves."""
    hooks = {
        "epsilon": patches.norm_epsilon,
        "scale": patches.attention_scale,
        "dead head": patches.change_inputs("layers.1.self_attn.o_proj", patches.dead_head),
        "fp8": patches.keys_and_values_in_fp8,
        "theta": patches.rope_theta(0.5),
        "pairs": patches.interleaved_rope,
        "late": patches.late_positions,
        "past": patches.scale_past(3, 2, 0),
        "gelu": patches.exact_gelu(vision=False),
        "batched": patches.scale_output("layers.1.self_attn", 1.2, patches.batched),
        "embeddings": patches.scale_output("embed_tokens", 1.02),
        "cap": patches.set_on("logits_processor", "soft_cap", 30.0),
    }
    with harness.VllmRunner(llama, dtype="float32", enforce_eager=True) as engine:
        outputs = partial(engine.generate_greedy_logprobs, ["The tide", "A bee"], 2, 3)
        before = outputs()
        for name, hook in hooks.items():
            engine.apply_model(hook)
            assert before != (before := outputs()), name
        assert outputs() == before
        never = Fault("idle", "", "model", patches.wrap("vllm:LLM.sleep", print))
        with pytest.raises(LookupError, match=r"never called vllm:LLM\.sleep$"):
            never.patched(engine, lambda candidate: True)


@pytest.mark.parametrize("name", ["tiny llama", "tiny llava", "tiny mixtral", EMBEDDER])
def test_each_hook_for_a_model_finds_its_place(check, find_model, name):
    """A hook that finds none raises."""
    faults = [one for one in (*EVERY_FAULT, *LOAD_FAULTS) if one.patch and one.model.startswith(name)]
    assert faults
    with harness.VllmRunner(find_model(name), dtype="float32", enforce_eager=True) as engine:
        for fault in reversed(faults):  # An earlier one takes away the layer that a later one changes.
            engine.apply_model(fault.patch)
