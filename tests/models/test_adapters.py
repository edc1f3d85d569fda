"""LoRA in vLLM against PEFT."""

import json
from pathlib import Path

import pytest
from commands import run

import harness
from benchmarks import edits
from benchmarks.faults import where_found
from benchmarks.lora_faults import ADAPTER_CONFIG, EVERY_PROJECTION, LORA_FAULTS, write_adapter
from benchmarks.models import REAL
from harness.core.options import Options
from harness.running.record import record

pytestmark = pytest.mark.engine
extended = pytest.mark.extended
FEW = {"prompts": ["Why is the sky blue?", "Name three rivers."], "max_tokens": 16}
SPARE_SLOT = {**FEW, "engine_args": {"max_loras": 4}}
"""Three adapters can then share a batch, and leave the last slot empty."""
KINDS = {
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"v_proj": 20}, "alpha_pattern": {"down_proj": 40}},
    "ends": {"target_modules": ["embed_tokens", "lm_head"]},
}


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [write_adapter(llama, folder / name, seed, **KINDS[name]) for seed, name in enumerate(KINDS)]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=extended)])
def test_several_adapters_agree_in_one_batch_and_on_warm_caches(llama, adapters, dtype):
    result = harness.check(llama, adapters=adapters, dtype=dtype, **SPARE_SLOT)
    assert result, str(result)
    names = [case.name for case in result.cases]
    assert {"warm cache, base model", "prompt 2, adapter ends", "warm cache, adapter rslora"} <= set(names)


def test_a_default_check_meets_the_last_slots_fault_and_names_it(llama, adapters):
    result = harness.check(llama, adapters=adapters[:1], **FEW)
    assert [case.name for case in result.cases if case.stage] == ["mixed batch, base model"], str(result)
    assert (result.exit_code, {finding.known_cause for finding in result.findings}) == (1, {"lora-last-slot"})
    assert harness.check(llama, adapters=adapters[:1], known="default", **FEW).nothing_new


def test_an_adapter_that_changes_nothing_gives_no_verdict(llama, adapters, tmp_path):
    untrained = write_adapter(llama, tmp_path / "untrained", size=0)
    result = harness.check(llama, adapters=[*adapters[:2], untrained], **SPARE_SLOT)
    assert result.verdict == "error", str(result)
    assert f"The adapter {untrained} changes too little" in result.errors[0]


def test_what_vllm_refuses_is_a_finding(llama, adapters, tmp_path):
    dora = write_adapter(llama, tmp_path / "dora", use_dora=True)
    saved = write_adapter(llama, tmp_path / "saved", modules_to_save=["lm_head"])
    result = harness.check(llama, adapters=[dora, adapters[1], saved], explain=True, **SPARE_SLOT)
    assert (result.verdict, result.stage, result.location) == ("different", "model", None), str(result)
    assert {finding.code for finding in result.findings} == {"adapter_refused"}
    for word in ("DoRA", "modules_to_save"):
        assert any(word in finding.message for finding in result.findings)
    assert {case.verdict for case in result.cases if "patterns" in case.name} == {"equivalent"}


@extended
@pytest.mark.parametrize("fault", LORA_FAULTS, ids=lambda fault: fault.name)
def test_each_fault_is_caught_and_placed(fault, models):
    result = fault.check(models, explain=True, **FEW)
    assert result.stage == "model", str(result)
    assert where_found(result) == (None if fault.where == "model" else fault.where), str(result)


@extended
def test_the_edge_suite_differs_only_by_the_last_slot_and_agrees_with_a_spare_one(adapters):
    result = harness.check(adapters[0], suite="edge", known="default")
    assert result, str(result)
    assert {finding.known_cause for finding in result.findings} == {"lora-last-slot"}
    spare = harness.check(adapters[0], suite="edge", engine_args={"max_loras": 2})
    assert spare.verdict == "equivalent", str(spare)


@extended
def test_the_model_may_be_an_adapter_and_a_changed_one_is_read_again(llama, tmp_path):
    adapter = write_adapter(llama, tmp_path / "adapter")
    first = harness.check(adapter, **SPARE_SLOT)
    edits.set_config(ADAPTER_CONFIG, lora_alpha=32)(Path(adapter))
    second = harness.check(adapter, **SPARE_SLOT)
    assert first, str(first)
    assert second, str(second)
    assert first.cases[0].reference_top.rows() != second.cases[0].reference_top.rows()


@extended
def test_a_merged_checkpoint_is_checked_against_base_and_adapter(llama, tmp_path):
    adapter = write_adapter(llama, tmp_path / "dora", merged=tmp_path / "merged", use_dora=True)
    merged = harness.check(adapter, candidate_model=tmp_path / "merged", **FEW)
    assert merged, str(merged)
    forgotten = harness.check(adapter, candidate_model=llama, **FEW)
    assert forgotten.stage == "model"
    assert "those of the base model" in str(forgotten)


@extended
def test_trained_embeddings_that_vllm_leaves_out_are_found_and_touch_no_other_adapter(
    llama, adapters, tmp_path
):
    from safetensors.torch import load_file, save_file

    path = Path(write_adapter(llama, tmp_path / "copy", **KINDS["ends"]), "adapter_model.safetensors")
    save_file({k: 1.1 * v if "base_layer" in k else v.clone() for k, v in load_file(path).items()}, path)
    result = harness.check(llama, adapters=[path.parent, *adapters[:2]], **SPARE_SLOT)
    assert {case.name.split()[-1] for case in result.cases if case.verdict == "different"} == {"copy"}
    assert "holds a copy of the embeddings" in str(result.notes)


@extended
def test_an_adapter_of_another_model_never_passes(llama, find_model, tmp_path):
    result = harness.check(llama, adapters=[write_adapter(find_model("tiny phi3"), tmp_path / "a")], **FEW)
    assert result.verdict == "error"
    assert "PEFT cannot put the adapter" in result.errors[0]


@extended
def test_a_vision_model_agrees_until_its_tower_has_an_adapter(llava, tmp_path):
    text = write_adapter(llava, tmp_path / "text", target_modules=r".*language_model.*\.(q|v|down)_proj")
    result = harness.check(text, size_factors=[0.25], known="default")
    assert result, str(result)
    result = harness.check(write_adapter(llava, tmp_path / "all"), size_factors=[0.25], known="default")
    assert (result.exit_code, result.stage) == (1, "model")
    assert "vision tower" in str(result.notes)


@pytest.mark.more
def test_a_recording_brings_its_adapters(llama, adapters, tmp_path):
    record(Options(llama, adapters=adapters, candidate="hf", **FEW), tmp_path / "peft.parity")
    result = harness.check(llama, reference=tmp_path / "peft.parity", known="default")
    assert result, str(result)
    assert len(result.cases) == 14


@extended
def test_real_weights_from_the_command(tmp_path):
    adapter = write_adapter(
        REAL["SmolLM2"], tmp_path / "a", size=0.005, r=32, target_modules=EVERY_PROJECTION
    )
    words = ["--prompt", "Why is the sky blue?", "--max-tokens", 16, "--json", tmp_path / "result.json"]
    code, output = run("check", REAL["SmolLM2"], "--adapter", adapter, "--known", "default", *words)
    assert code == 0, output
    assert adapter in json.loads((tmp_path / "result.json").read_text())["candidate"]["arguments"]["adapter"]
