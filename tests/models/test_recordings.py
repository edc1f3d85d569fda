"""Recordings, and engines from other environments."""

import json
import sys
import zipfile
from pathlib import Path

import pytest
from commands import run

import harness
from benchmarks import edits
from harness.core.options import Options
from harness.engines.bundle import read_bundle, write_bundle
from harness.engines.recording.engine import Recording
from harness.report.stored import load_results
from harness.running.record import record

SAMPLES = Path(__file__).parent.parent / "data"
ONE_PERCENT = edits.scale_weight("model.layers.1.mlp.down_proj.weight", 1.01)


@pytest.fixture(scope="module")
def recording(llava, tmp_path_factory):
    path = tmp_path_factory.mktemp("recordings") / "llava.parity"
    record(Options(llava), path)
    return path


def test_a_recording_is_replayed_with_its_images_and_noise(llava, recording):
    result = harness.check(llava, reference=recording)
    assert result, result
    assert [summary.status for summary in result.stages.values()] == ["same"] * 5 + ["not checked"]
    assert (result.allowance.source, result.changes, result.reference.recorded) == ("measured", [], True)


def test_every_position_is_compared_after_the_outputs_part(llava, recording, broken, tmp_path):
    changed = broken(llava, edits.scale_weight("model.layers.1.mlp.down_proj.weight", 1.5))
    result = harness.check(llava, reference=recording, candidate_model=changed)
    assert result.stage == "model"
    assert any(case.reference_text != case.candidate_text for case in result.cases)
    assert [case.token_ids for case in result.cases] == [
        t.output_ids for t in Recording.read(recording, tmp_path).traces
    ]
    assert any(change.startswith("checkpoint: ") for change in result.changes)


@pytest.mark.extended
def test_a_recording_can_be_the_candidate_and_vllm_the_reference(llava, recording):
    assert harness.check(llava, candidate=recording).verdict == "equivalent"
    assert harness.check(llava, reference="vllm", candidate="hf", dtype="bfloat16").verdict == "equivalent"


def test_an_interpreter_is_used_as_it_is(llama):
    result = harness.check(llama, reference=f"hf@{sys.executable}", candidate=f"vllm@{sys.executable}")
    assert result, result


def test_other_cases_than_the_recorded_ones_are_refused(llava, recording):
    with pytest.raises(harness.InputError, match="other cases"):
        harness.check(llava, reference=recording, max_tokens=5)


def test_a_damaged_or_newer_recording_exits_with_2(recording, tmp_path):
    data = recording.read_bytes()
    (tmp_path / "truncated").write_bytes(data[: len(data) // 2])
    (tmp_path / "flipped").write_bytes(data[:999] + bytes([data[999] ^ 1]) + data[1000:])
    with zipfile.ZipFile(recording) as source:
        for name, victim in (("edited", "document.json"), ("swapped", source.namelist()[-1])):
            with zipfile.ZipFile(tmp_path / name, "w") as target:
                for member in source.namelist():
                    target.writestr(member, source.read(member) + b" " * (member == victim))
    write_bundle(tmp_path / "hollow", read_bundle(recording, None), [], compress=False)
    write_bundle(tmp_path / "newer", {"format": 2}, [], compress=False)
    for path in tmp_path.iterdir():
        code, output = run("check", "--reference", path)
        assert code == 2
        assert ("Upgrade vllm-parity" if path.name == "newer" else "truncated or altered") in output


@pytest.mark.extended
def test_an_existing_file_is_kept_unless_forced(llama, tmp_path):
    out = tmp_path / "old"
    out.write_text("mine")
    assert run("record", llama, "--out", out)[0] == 2
    assert out.read_text() == "mine"
    assert run("record", llama, "--out", out, "--force", "--engine", "hf", "--max-tokens", 4)[0] == 0
    assert Recording.read(out, tmp_path).setup.engine == "transformers"


def test_a_recording_of_format_1_opens_whole(llava, tmp_path):
    sample = SAMPLES / "recording-format-1.parity"
    recording = Recording.read(sample, tmp_path)
    assert [job.name for job in recording.jobs] == ["stop_sign x0.1"]
    assert len(recording.traces[0].logprobs) == 8
    assert recording.noise.usable
    result = harness.check(llava, reference=sample)
    assert result, result


def assert_holds(now, stored):
    """All that was stored is still there. Fields may have been added."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(now[key], value)
    elif isinstance(stored, list):
        for item, stored_item in zip(now, stored, strict=True):
            assert_holds(item, stored_item)
    else:
        assert now == stored


def test_a_result_of_format_1_opens_whole(tmp_path):
    sample = SAMPLES / "result-format-1.json"
    stored = json.loads(sample.read_text())
    [loaded] = load_results(sample)
    assert_holds(loaded.to_json(), stored)
    assert run("report", sample, "--html", tmp_path / "report.html")[0] == 0
    assert "decoder layer 1" in (tmp_path / "report.html").read_text()


@pytest.mark.extended
def test_an_upgrade_from_0_28(find_model, broken, tmp_path):
    model, out = find_model("tiny qwen2-vl"), tmp_path / "before.parity"
    assert run("record", model, "--engine", "vllm@0.28.0", "--out", out)[0] == 0
    code, output = run("check", "--reference", out, "--candidate", "vllm@0.32.0")
    assert code == 0, output
    assert "version: 0.28.0" in output
    result = harness.check(model, reference=out, candidate_model=broken(model, ONE_PERCENT))
    assert result.stage == "model"


@pytest.mark.extended
def test_a_real_change_between_versions_is_found(llava):
    """For a vision model, 0.28.0 adds a BOS to a chat template's own."""
    result = harness.check(llava, reference="vllm@0.28.0", size_factors=[0.25])
    assert result.stage == "prompt"
    assert "A doubled BOS: the reference's" in str(result)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("side", "engine"),
    [("reference", "hf@4.56.2"), ("candidate", "vllm@0.8.5"), ("candidate", "vllm@0.28.0")],
)
def test_another_version(parity, side, engine):
    result = parity.check("HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=16, **{side: engine})
    assert getattr(result, side).version.startswith(engine.partition("@")[2])
