"""Inputs that must neither pass unchecked nor raise a false alarm, on real engines."""

import json
import os
import tempfile
import time
from pathlib import Path

import pytest

import harness
from benchmarks import edits, patches
from benchmarks.hidden_faults import HIDDEN_FAULTS
from harness.core.options import Options
from harness.engines.bundle import read_bundle
from harness.running.record import record

SECRET = "not-a-real-secret-9d41"


def with_template(template):
    def edit(folder):
        for path in folder.glob("chat_template.*"):
            path.unlink()
        (folder / "chat_template.jinja").write_text(template)

    return edit


def test_a_fault_in_decode_steps_is_found_with_a_file_of_answers(llama, tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nWhat is 6 times 7?,Forty-two is the product.\n")
    with harness.VllmRunner(llama, enforce_eager=True) as runner:
        runner.apply_model(patches.scale_output("layers.2.mlp", 1.2, patches.decoding))
        result = harness.check(llama, candidate=runner, cases=tmp_path / "a.csv")
        with pytest.raises(harness.InputError, match="cannot change that"):
            harness.check(llama, candidate=runner, candidate_model=tmp_path)
    assert [case.stage for case in result.cases] == [None, "model"]


def test_our_own_limit_on_length_is_no_refusal(llama, broken):
    model = broken(llama, edits.set_config(max_position_embeddings=128))
    result = harness.check(model, prompts=["Short.", "Long. " * 100], max_tokens=8)
    assert (result.verdict, [case.outcome for case in result.cases]) == (
        "error",
        ["compared", "not compared"],
    )


def test_lengths_that_rope_scaling_allows_are_compared(llama, broken):
    scaled = edits.set_config(rope_scaling={"rope_type": "linear", "factor": 8.0})
    model = broken(llama, edits.in_turn(edits.set_config(max_position_embeddings=128), scaled))
    result = harness.check(model, prompts=["Long. " * 100], max_tokens=8)
    assert (result.verdict, result.cases[0].outcome) == ("equivalent", "compared"), result


def test_a_template_that_crashes_is_no_refusal(llama, broken):
    template = "{% for m in messages %}{{ m.content + 1 if 'odd' in m.content else m.content }}{% endfor %}"
    result = harness.check(broken(llama, with_template(template)), prompts=["Hello", "odd"], max_tokens=8)
    assert (result.verdict, result.cases[1].outcome) == ("error", "not compared")
    assert "TypeError" in result.errors[0]


def test_a_vision_template_that_takes_only_strings(llava, broken):
    template = "<s>{% for m in messages %}{{ m.role + ': ' + m.content }}\n{% endfor %}assistant:"
    result = harness.check(broken(llava, with_template(template)), size_factors=[0.25], max_tokens=8)
    assert result, result
    assert not result.notes


def test_a_misspelt_processor_argument_is_no_pass(llava):
    with pytest.raises(harness.InputError, match="Did you mean do_normalize"):
        harness.check(llava, processor_args={"do_normalise": False}, inputs_only=True)


@pytest.mark.extended
def test_a_template_that_prints_the_date_passes_the_next_day(llama, broken, monkeypatch):
    """These two time zones are 26 hours apart, so their dates always differ."""
    model = broken(llama, with_template("{{ strftime_now('%d %b') }} {{ messages[0].content }}"))

    def set_zone(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    try:
        for zone in ("AAA+12", "BBB-14"):
            set_zone(zone)
            assert harness.check(model, prompts=["Hello"], max_tokens=8)
    finally:
        monkeypatch.undo()
        time.tzset()


def test_no_secret_reaches_a_result_a_recording_or_a_log(llama, tmp_path):
    leftovers = set(Path(tempfile.gettempdir()).glob("vllm_dist_*"))
    arguments = {"hf_token": SECRET, "additional_config": {"store": {"api_key": SECRET}}}
    result = harness.check(llama, engine_args=arguments, tolerance=1e-9, max_tokens=4, explain=True)
    record(Options(llama, engine_args=arguments, max_tokens=4), tmp_path / "a.parity")
    failed = harness.check(llama, engine_args={**arguments, "max_num_seqs": SECRET})
    assert (result.verdict, failed.verdict) == ("different", "error")
    logs = [path.read_text() for path in Path(os.environ["VLLM_PARITY_CACHE"], "logs").iterdir()]
    stored = json.dumps([result.to_json(), failed.to_json(), read_bundle(tmp_path / "a.parity", None)])
    assert "[hidden]" in "".join(logs)
    assert SECRET not in "".join([stored, *logs])
    assert set(Path(tempfile.gettempdir()).glob("vllm_dist_*")) <= leftovers


@pytest.mark.parametrize(
    "name",
    [
        "one token's embedding x 1.5, in 1 of 24 cases",
        "prompt logprobs a position late, with an image",
        "prompt logprobs lost where cached",
        "logprobs of an answer's tokens clamped",
        "an MLP x 1.02 under a config that quantises nothing",
        "tokenizer's normaliser dropped on both sides",
        "tokenizer's decoder dropped on both sides",
    ],
)
def test_a_fault_that_hides_from_generated_logprobs_is_found(name, models):
    [fault] = [fault for fault in HIDDEN_FAULTS if fault.name == name]
    result = fault.check(
        models, "bfloat16" if "24 cases" in name else "float32", explain=fault.where == "model"
    )
    assert result.stage == fault.stage, result
    if fault.where == "model":
        assert result.location is None


def test_a_checkpoint_that_rounds_its_activations_is_held_to_its_own_noise(llama, broken):
    result = harness.check(broken(llama, edits.quantise()))
    assert (result.verdict, result.allowance.source) == ("equivalent", "measured"), result


def test_dynamic_rope_past_the_stated_length_is_compared(llama, broken):
    scaled = edits.set_config(rope_scaling={"rope_type": "dynamic", "factor": 8.0})
    model = broken(llama, edits.in_turn(edits.set_config(max_position_embeddings=128), scaled))
    result = harness.check(model, prompts=["Long. " * 100], max_tokens=8)
    assert (result.stage, result.cases[0].outcome) == ("model", "compared"), result


@pytest.mark.extended
def test_a_mixture_of_experts_is_judged_in_float32_and_raises_no_alarm_in_16_bits(find_model):
    assert harness.check(find_model("tiny gpt-oss"))
    result = harness.check(find_model("tiny gpt-oss"), dtype="bfloat16")
    assert (result.verdict, result.blocks.routes_matched) == ("equivalent", True), result
