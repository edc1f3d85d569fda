"""Faults in a real vLLM are caught at their stage and placed. The benchmark runs many more."""

import shlex
from functools import partial

import pytest
from commands import run

import harness
from benchmarks import edits, patches
from benchmarks.evidence import Store
from benchmarks.faults import FAULTS, Fault, where_found
from harness.tiny import write_tiny

BY_NAME = {fault.name: fault for fault in FAULTS}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("one placeholder too few", "The reference follows the authors' recipe (64 placeholders)"),
        ("wrong normalisation", "The reference follows the authors' recipe (pixels)"),
        ("one weight matrix x 1.01", "worst: "),
        ("second best when close", "below its own best"),
        ("one token short", "would go on"),
        ("multi-byte text mangled", "the same ids read"),
    ],
)
def test_a_fault_is_named_at_its_stage(models, name, words):
    fault = BY_NAME[name]
    result = fault.check(models)
    assert (result.verdict, result.stage, result.exit_code) == ("different", fault.stage, 1)
    assert not result
    assert str(result).startswith(
        f"DIFFERENT at stage {fault.stage}{',' if fault.stage == 'model' else ':'} "
    )
    assert words in str(result)
    assert bool(result.cases[0].pixel_views) == (fault.stage == "pixels")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("an MLP x 1.2 only in decode steps", "only in decode steps"),
        ("attention x 1.2 only in batches", "only in a batch"),
        ("vision queries x 1.2", "Image positions carry it"),
        ("wrong vision feature layer", "The vision feature layer is -2 in the reference and -1"),
    ],
)
def test_a_fault_is_placed(models, name, words):
    result = BY_NAME[name].check(models, explain=True)
    assert where_found(result) == BY_NAME[name].where
    assert words in str(result)


def test_a_stale_image_cache_is_said_to_need_a_warm_cache(models):
    result = BY_NAME["image cache keyed by size"].check(models, only=["black", "white after black"])
    assert [case.stage for case in result.cases] == [None, "pixels"]
    assert "only on a warm cache" in str(result)


@pytest.mark.parametrize(
    ("name", "stage"), [("gate and up swapped", "model"), ("second best when close", "sampling")]
)
def test_a_fault_is_caught_in_bfloat16(models, name, stage):
    assert BY_NAME[name].check(models, "bfloat16").stage == stage


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(d, marks=pytest.mark.extended) for d in ("bfloat16", "float16"))]
)
def test_a_healthy_model_passes_the_edge_suite_and_has_no_location(llama, dtype):
    result = harness.check(llama, dtype=dtype, suite="edge", explain=True)
    assert result, result
    assert result.location is None
    assert result.allowance.source == "measured"


@pytest.mark.extended
def test_a_healthy_vision_model_passes_the_edge_suite(find_model):
    result = harness.check(find_model("tiny qwen2-vl"), suite="edge", known="default")
    assert result, result
    assert {finding.known_cause for finding in result.findings} == {"video-text-positions"}
    assert {"size 1x1", "size 3x11", "text between images"} <= {case.name for case in result.cases}


def test_nan_never_passes_whatever_the_tolerance(models):
    fault = Fault("NaN", "tiny llama", "head", patches.scale_output("model.norm", float("nan")))
    result = fault.check(models, tolerance=1e9, max_tokens=4)
    assert result.verdict != "equivalent"
    assert "NaN" in str(result)


@pytest.mark.extended
def test_the_offered_command_reproduces_the_difference(llama, broken):
    result = harness.check(
        llama, candidate_model=broken(llama, edits.set_config(rms_norm_eps=0.01)), explain=True
    )
    assert (
        "The norm epsilon is 1e-05 in the reference and 0.01 in the candidate." in result.explanation.evidence
    )
    assert "--only" in result.explanation.reproduce
    code, output = run(*shlex.split(result.explanation.reproduce)[1:])
    assert code == 1
    assert "1 of 1 cases" in output


def test_flat_logits_are_no_pass(llama, broken):
    result = harness.check(
        broken(llama, edits.scale_weight("lm_head.weight", 0.02)), candidate="hf", max_tokens=4
    )
    assert (result.verdict, result.exit_code) == ("error", 3)
    assert "flat" in result.errors[0]


def test_a_reference_that_ignores_the_image_is_no_pass(llava, broken):
    result = harness.check(
        broken(llava, edits.scale_weight("linear_2.weight", 0)), candidate="hf", max_tokens=4
    )
    assert result.verdict == "error"
    assert "does not depend on the image" in result.errors[0]


def test_too_few_positions_are_no_pass(llama):
    result = harness.check(llama, prompts=["Hello"], max_tokens=2)
    assert result.verdict == "error"
    assert "Too few positions" in result.errors[0]


def test_a_stated_tolerance_replaces_the_measured_one(llama):
    result = harness.check(llama, tolerance=1e-9)
    assert (result.stage, result.allowance.source) == ("model", "tolerance")


def test_a_checkpoints_sampling_defaults_are_applied_by_neither_side(llama, broken):
    def add_defaults(folder):
        (folder / "generation_config.json").write_text(
            '{"repetition_penalty": 3.0, "no_repeat_ngram_size": 1}'
        )

    model = broken(llama, add_defaults)
    for candidate in ("vllm", "hf"):
        result = harness.check(model, candidate=candidate, max_tokens=16)
        assert result, result
        assert "no_repeat_ngram_size" in " ".join(result.notes)


def test_where_noise_cannot_be_measured_the_result_says_so(llama, monkeypatch):
    monkeypatch.setattr("harness.checking.plan.float32_fits", lambda _: False)
    result = harness.check(llama, dtype="float16")
    assert result.allowance.source == "default"
    assert "does not fit in memory" in result.allowance.reason


@pytest.mark.engine
def test_the_reference_computes_with_tf32_off():
    import torch

    from harness.engines.worker.precision import full_float32

    def precisions():
        return {torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision}

    before = precisions()
    with full_float32():
        assert precisions() == {"ieee"}
    assert precisions() == before


@pytest.mark.parametrize(
    "name", ["wrong normalisation", "one placeholder too few", "one weight matrix x 1.01"]
)
def test_stored_evidence_is_judged_as_the_run_was(models, tmp_path, name):
    check = partial(BY_NAME[name].check, models, max_tokens=8)
    live, again = (Store(tmp_path, rejudges).result(name, check).to_json() for rejudges in (False, True))
    assert live["stage"] == BY_NAME[name].stage
    for case in live["cases"]:
        case["reference_own_text"] = None  # It is asked for after the verdict.
    if live["location"]:  # So is this, with the line that says what is wrong there.
        live["location"] = None
        next(finding for finding in live["findings"] if finding["causes"])["causes"].pop()
    assert {**live, "seconds": 0} == again


@pytest.mark.extended
def test_a_layer_that_returns_its_residual_twice_is_not_blamed(models, broken):
    """vLLM's Cohere has added the residual that it also returns."""
    model = write_tiny("cohere", models / "cohere")
    spoilt = broken(model, edits.scale_weight("model.norm.weight", 1.05))
    result = harness.check(model, candidate_model=spoilt, prompts=["Hello there"], explain=True)
    assert where_found(result) == "head", str(result)
