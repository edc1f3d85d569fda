"""What the judge makes of each side's frames, and of a video that does not matter."""

from dataclasses import replace

import pytest
from made_up import REFUSAL, evidence, trace

from harness.compare.pairing import scored_pair
from harness.core.evidence import Evidence
from harness.core.request import Request
from harness.report.worded import result_of

TAKEN = {"indices": [0, 6], "total": 12, "fps": 12.0}
SAME, MOVED = trace(), trace(0.01)


def made(theirs=TAKEN, ours=TAKEN, probe=(SAME, MOVED, MOVED), images=(), **candidate):
    pair = scored_pair(trace(frames=[ours]), trace(frames=theirs and [theirs], **candidate))
    request = Request(prompt="<video>", videos=["a.mp4"], images=list(images))
    return replace(evidence([pair], requests=[request]), video_probe=probe and list(probe))


def test_other_frames_differ_even_where_the_logprobs_agree(tmp_path):
    made({**TAKEN, "indices": [0, 7]}).save(tmp_path / "evidence")
    result = result_of(Evidence.load(tmp_path / "evidence"))
    assert (result.stage, result.findings[0].code) == ("pixels", "frames")
    assert "candidate: 2 of 12 frames: 0 (0.00 s), 7 (0.58 s)" in result.findings[0].message


def test_a_loader_that_left_the_choice_to_its_processor_is_blamed_only_with_other_evidence():
    everything = {**TAKEN, "indices": list(range(12)), "may_resample": True}
    assert result_of(made(everything))
    assert "other frames" in result_of(made(everything, prompt_ids=[7, 9])).findings[0].causes[0]


def test_other_times_differ_if_the_model_is_told_them_and_are_noted_if_not():
    faster = {**TAKEN, "fps": 24.0}
    assert result_of(made({**faster, "step": 0.5}, {**TAKEN, "step": 1.0})).findings[0].code == "frame_step"
    assert result_of(made({**TAKEN, "step": 1.664}, {**TAKEN, "step": 5 / 3}))
    assert "6 (0.25 s)" in result_of(made(faster, prompt_ids=[7, 9])).findings[0].causes[0]
    assert (result := result_of(made(faster)))
    assert "12 frames a second in the reference and 24 in the candidate" in " ".join(result.notes)


def test_a_side_that_shows_no_frames_is_noted():
    assert "does not show which frames" in " ".join(result_of(made(None)).notes)
    assert "The reference took 2 of 12" in result_of(made(None, error=1.0)).findings[0].causes[-1]


@pytest.mark.parametrize(
    ("probe", "words"),
    [
        (None, "did not show"),
        ((SAME, SAME, SAME), "does not depend on the video"),
        ((SAME, SAME), "does not depend on the video"),
        ((SAME, MOVED, SAME), "its later frames"),
        ((SAME, SAME, MOVED), "its earlier frames"),
        ((SAME, MOVED, REFUSAL), "too wide"),
    ],
)
def test_both_halves_of_a_video_must_matter(probe, words):
    result = result_of(made(probe=probe))
    assert result.verdict == "error"
    assert words in result.errors[0]


def test_a_single_frame_passes_with_a_note():
    assert (result := result_of(made(probe=(SAME, MOVED))))
    assert "more than one frame" in " ".join(result.notes)


def test_a_video_that_matters_does_not_vouch_for_an_image():
    assert (
        "depend on the image"
        in result_of(replace(made(images=["a.png"]), media_probe=(SAME, SAME))).errors[0]
    )
