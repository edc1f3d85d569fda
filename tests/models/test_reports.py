"""What a difference on real engines is reported with: its command, its cause, and both sides' outputs."""

import json
import subprocess

import pytest
from commands import COMMAND
from PIL import Image

import harness
from benchmarks import edits
from harness.checking.plan import make_plan
from harness.core.options import Options
from harness.core.request import Request
from harness.engines.hf.cache import CachedSession
from harness.engines.local.capacity import Capacity
from harness.engines.local.engine import LocalSession
from harness.report.view import setup_rows
from harness.tiny.shared.text import write_text_model

EPSILON = edits.set_config(rms_norm_eps=0.3)


def in_a_shell(result):
    """Run the command as the terminal prints it."""
    [line] = (line for line in str(result).splitlines() if line.startswith("Reproduce: "))
    script = line.replace("Reproduce: vllm-parity", COMMAND)
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=False)


def test_the_reference_writes_its_own_answer_to_the_worst_case_alone(llama, broken, monkeypatch):
    asked = {"prompts": ["Hello there", "a\tb"], "max_tokens": 8, "candidate": "hf"}
    healthy, changed = harness.check(llama, **asked), broken(llama, EPSILON)
    result = harness.check(llama, candidate_model=changed, **asked)
    [(number, case)] = (item for item in enumerate(result.cases) if item[1].reference_own_text is not None)
    assert case.worst_error == result.figures.worst
    assert case.reference_own_text == healthy.cases[number].candidate_text != case.candidate_text
    assert "reference would write: " in str(result)

    def fails(*_):
        raise MemoryError

    monkeypatch.setattr(CachedSession, "generate", fails)
    again = harness.check(llama, candidate_model=changed, **asked)
    assert (again.verdict, again.figures, again.errors) == ("different", result.figures, [])
    assert "could not write its own answer" in again.notes[-1]


@pytest.mark.extended
def test_an_early_stop_is_told_with_both_sides_end_tokens(llama, broken):
    token = harness.check(llama, prompts=["Hello there"]).cases[0].token_ids[5]
    stops = broken(llama, edits.set_config("generation_config.json", eos_token_id=token))
    result = harness.check(llama, candidate_model=stops, prompts=["Hello there"])
    [finding] = result.findings
    assert f", id {token}, and transformers would go on" in finding.message
    [(ours, theirs)] = (sides for name, *sides in setup_rows(result) if name == "setting end tokens")
    assert (f"{token} " in ours, f"{token} " in theirs, "'</s>'" in ours) == (False, True, True)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"resample": 2}, "resample differs: transformers bicubic, vllm bilinear"),
        ({"image_mean": [0.48, 0.457, 0.408]}, "vllm [0.48, 0.457, 0.408]"),
    ],
)
@pytest.mark.parametrize("model", ["tiny llava", "tiny qwen2-vl"])
def test_a_changed_processor_setting_is_named(find_model, broken, model, change, words):
    changed = broken(find_model(model), edits.set_config("preprocessor_config.json", **change))
    result = harness.check(find_model(model), candidate_model=changed, size_factors=[0.25], inputs_only=True)
    assert result.stage == "pixels"
    assert [words in cause for cause in result.findings[0].causes if "processors'" in cause] == [True]
    assert "back end" not in " ".join(result.findings[0].causes)


@pytest.mark.engine
def test_a_session_tells_what_it_raised_for_its_cases(tmp_path):
    write_text_model(tmp_path / "model", "llama", max_position_embeddings=16384)
    for given, grown in (({}, {"max_model_len": 8192}), ({"max_model_len": 5000}, {})):
        side = make_plan(Options(str(tmp_path / "model"), engine_args=given), tmp_path).candidate
        session = LocalSession(side.engine, side)
        assert session.grown_arguments() == {}
        session.capacity = Capacity().covering([Request(prompt="x" * 4200)])
        assert session.grown_arguments() == grown


@pytest.mark.engine
@pytest.mark.extended
def test_the_command_keeps_the_context_that_we_chose(tmp_path):
    """vLLM takes LongRoPE's long factors once its context is above 4,096, which only the long case needs."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    limits = {"max_position_embeddings": 16384, "original_max_position_embeddings": 4096}
    write_text_model(tmp_path / "phi3", "phi3", rope_scaling=rope, **limits)
    rows = [{"name": "short", "prompt": "a\tb\u200bc"}, {"name": "long", "prompt": "x" * 4200}]
    (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = harness.check(tmp_path / "phi3", cases=tmp_path / "cases.jsonl", max_tokens=8, explain=True)
    assert (result.stage, result.explanation.reproduced) == ("model", True), str(result)
    assert "--only short" in result.explanation.reproduce
    assert "--engine-arg max_model_len=8192" in result.explanation.reproduce
    done = in_a_shell(result)
    assert (done.returncode, "1 of 1 cases" in done.stdout) == (1, True), done.stdout + done.stderr


@pytest.mark.extended
def test_the_command_has_a_runners_arguments(llama):
    with harness.VllmRunner(llama, dtype="float32", hf_overrides={"rms_norm_eps": 0.3}) as runner:
        result = harness.check(llama, candidate=runner, prompts=["a\tb\u200b"], explain=True)
    assert result.explanation.reproduced
    assert "rms_norm_eps" in result.explanation.reproduce


@pytest.mark.extended
def test_a_command_that_lacks_the_cause_is_not_said_to_reproduce(llava, broken):
    changed = broken(llava, edits.set_config("preprocessor_config.json", resample=2))
    noise = Image.effect_noise((60, 60), 80)
    result = harness.check(llava, candidate_model=changed, images=[noise], prompts=["Hi"], explain=True)
    assert (result.stage, result.explanation.reproduced) == ("pixels", False)
