"""Video on real engines."""

import json

import clips
import pytest

import harness
from benchmarks import edits
from benchmarks.faults import where_found
from benchmarks.video_faults import ONEVISION, QWEN2, QWEN2_5, QWEN3, VIDEO_FAULTS
from harness.cases.assets import VIDEO_ASSETS
from harness.core.options import Options
from harness.running.record import record

CLIP = VIDEO_ASSETS[0]
extended = pytest.mark.extended


def causes(result):
    return " ".join(cause for finding in result.findings for cause in finding.causes)


def test_a_healthy_model_passes_and_is_told_how_frames_were_picked(parity, find_model):
    result = parity.check(find_model(QWEN2), videos=[CLIP, CLIP.pil_images[::16]], max_tokens=8)
    assert result.stages["pixels"].checked == 2
    assert result.cases[0].note.startswith("Both sides took 6 of 48 frames: 0 (0.00 s), 8 (0.50 s)")
    assert any("Transformers takes all 48 frames" in note for note in result.notes)
    assert all(case.thumbnails for case in result.cases)


def test_frames_one_off_are_named_and_pictured(models):
    result = VIDEO_FAULTS[0].check(models, max_tokens=4)
    assert result.stage == "pixels"
    assert "reference: 6 of 48 frames: 0 (0.00 s), 8 (0.50 s)" in result.findings[0].message
    assert "candidate: 6 of 48 frames: 1 (0.06 s), 9 (0.56 s)" in result.findings[0].message
    assert result.cases[0].pixel_views.keys() == {"reference", "candidate", "difference"}


@extended
@pytest.mark.parametrize("fault", VIDEO_FAULTS[1:], ids=lambda fault: fault.name)
def test_each_fault_is_found_where_it_is(fault, models):
    result = fault.check(models, explain=fault.stage == "model")
    assert result.stage == fault.stage, result
    assert where_found(result) == (fault.where if fault.stage == "model" else None)


@extended
@pytest.mark.parametrize("model", [QWEN2, ONEVISION, QWEN2_5, QWEN3, "tiny internvl"])
def test_the_suites_videos_pass(parity, find_model, model):
    only = ["video", "video, 5 frames x0.3", "an image and a video", "two videos", "video split across steps"]
    only += ["video forwards", "the same video backwards", "video, 1 frame x0.1", "video, 8 frames x0.5"]
    singly = {"max_num_seqs": 1} if model == ONEVISION else {}
    result = parity.check(find_model(model), suite="edge", only=only, max_tokens=8, engine_args=singly)
    # On both sides, Qwen3-VL's processor refuses a single frame.
    assert result.stages["pixels"].checked == len(only) - (model == QWEN3)


@extended
def test_a_batch_that_crashes_vllm_is_run_and_its_cause_is_named(find_model):
    result = harness.check(find_model(ONEVISION), frame_counts=[2, 4], size_factors=[0.25], max_tokens=8)
    assert (result.verdict, {case.verdict for case in result.cases}) == ("error", {"equivalent"}), result
    assert "different numbers of frames" in str(result.notes)


@extended
def test_files_as_people_have_them_agree_unless_vllm_reads_no_frames(find_model, tmp_path):
    files = [clips.write_clip(tmp_path / name, **kind) for name, kind in clips.KINDS.items()]
    result = harness.check(find_model(ONEVISION), videos=files, inputs_only=True)
    differing = [file.name for file, case in zip(files, result.cases, strict=True) if case.stage]
    assert (result.verdict, differing) == ("different", ["one-frame.mp4", "broadcast.ts"])
    assert all("read no frames" in finding.message for finding in result.findings), result


@extended
def test_an_odd_number_of_picked_frames_agrees(find_model, tmp_path):
    clip = clips.write_clip(tmp_path / "a.mp4", count=30)
    result = harness.check(find_model(QWEN3), videos=clip, inputs_only=True)
    assert result, str(result)
    assert result.cases[0].note.startswith("Both sides took 5 of 30 frames")


@extended
def test_settings_that_reach_only_one_side_show(find_model):
    def check(**options):
        return harness.check(find_model(QWEN2), videos=CLIP, inputs_only=True, **options)

    assert "reference takes 48 of 48 frames" in causes(check(processor_args={"do_sample_frames": False}))
    assert "do not reach vLLM's video loader" in causes(check(processor_args={"fps": 1}))
    assert "4 of 48 frames" in check(engine_args={"media_io_kwargs": {"video": {"fps": 1}}}).cases[0].note


def number_text_as_transformers_does(model):
    place = model.get_mrope_input_positions

    def placed(ids, features):
        positions, delta = place(ids, features)
        for feature in features:
            end = feature.mm_position.offset + feature.mm_position.length
            gap = int(positions[0, end] - positions[1:, end - 1].max() - 1)
            positions[:, end:] -= gap
            delta -= gap
        return positions, delta

    model.get_mrope_input_positions = placed


@extended
def test_a_long_narrow_video_differs_only_by_the_cause_that_is_named(find_model):
    options = {"frame_counts": [8], "size_factors": [0.1], "max_tokens": 8}
    result = harness.check(model := find_model(QWEN2), **options)
    assert result.stage == "model"
    assert "more steps in time than patches across" in causes(result)
    assert not harness.check(model, known="default", **options)  # Any other fault would look the same.
    beside = harness.check(model, known="default", suite="edge", only=["video", "video, 8 frames x0.1"])
    assert beside.nothing_new, beside
    with harness.VllmRunner(model, dtype="float32", enforce_eager=True) as engine:
        engine.apply_model(number_text_as_transformers_does)
        assert harness.check(model, candidate=engine, **options)


@extended
def test_a_model_that_cannot_see_video_gets_no_verdict(find_model, broken):
    blind = broken(find_model(ONEVISION), edits.scale_weight("projector.linear_2.weight", 0))
    result = harness.check(blind, frame_counts=[4], max_tokens=8)
    assert result.verdict == "error"
    assert "does not depend on the video" in result.errors[0]


@extended
def test_a_recording_keeps_the_video_and_its_frames(find_model, tmp_path):
    model, path = find_model(QWEN2), tmp_path / "video.parity"
    row = {"prompt": "Before <video> after.", "video": str(clips.write_clip(tmp_path / "a.mp4", count=24))}
    (tmp_path / "cases.jsonl").write_text(json.dumps(row))
    record(Options(model, cases=tmp_path / "cases.jsonl", size_factors=[0.5, 1], max_tokens=8), path)
    (tmp_path / "a.mp4").unlink()
    result = harness.check(model, candidate=path)
    assert result, result
    assert result.cases[1].note.startswith("Both sides took 4 of 24 frames")
