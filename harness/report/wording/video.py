"""The sentences about video, which `wording` has among its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

FRAMES_NAMED = 8
_TAKEN = "\nreference: {reference:frames}\ncandidate: {candidate:frames}"
_TAKES = " The reference takes {reference:frames}. The candidate takes {candidate:frames}."
_RATES = "as {reference[fps]:.5g} frames a second in the reference and {candidate[fps]:.5g} in the candidate"

VIDEO_SENTENCES = {
    # Findings.
    "frames": "the sides take other frames of video {video}, first where {reference_name} has frame "
    "{parting[0]} and {candidate_name} {parting[1]}" + _TAKEN,
    "frame_step": "the model is told other times for video {video}, in seconds a step: {reference_name} "
    "{reference[step]:.4g}, {candidate_name} {candidate[step]:.4g}",
    # Their causes.
    "other_frames": "The sides take other frames of video {video}." + _TAKES,
    "other_times": f"Video {{video}} is timed {_RATES}.{_TAKES}",
    "frame_count": "The reference counts {reference[total]} frames in the file and the candidate "
    "{candidate[total]}. Where a file states no count, as in WebM and MKV, vLLM's OpenCV estimates one from "
    "its length.",
    "resampled": "Those are the frames that vLLM's loader gave its processor, which may have picked again.",
    "loader_untold": "Processor arguments do not reach vLLM's video loader. It takes its own, as in "
    """--engine-arg 'media_io_kwargs={{"video": {{"fps": 1}}}}'.""",
    "same_frames": "To give both sides the same frames, pass --frame-counts 8.",
    "frames_unseen": "The {side} took {taken:frames}. The other side does not show which it took. To give "
    "both the same, pass --frame-counts 8.",
    "decoders": "Both sides took the same frames of video {video}, and each decoded them by itself. "
    "--frame-counts 8 tells whether the decoders are the cause.",
    "video_overlaps_text": "A known fault of Transformers: this video has more steps in time than patches "
    "across, and it numbers the text that follows as if time did not count. vLLM goes on from the video's "
    "highest position. A shorter or larger video avoids it. See docs/known-differences.md.",
    # Why a run has no verdict.
    "half_blind": "The reference's output depends on only a part of the video: changing its {half} frames "
    "moved no logprob by {response} nats. Agreement would say nothing about those. Check the checkpoint and "
    "the processor's arguments.",
    "video_not_probed": "The run could not show that the video matters, since the reference did not run a "
    "changed one: {words}",
    # Notes.
    "frames_taken": "Both sides took {taken:frames}.",
    "told_frames": "Left to itself, Transformers takes all {taken[total]} frames of {name}, and vLLM does "
    "not. So it was told to sample by vLLM's stated rule, and took {taken:frames}. --processor-arg "
    "do_sample_frames=false shows the difference.",
    "times_note": f"Both sides took the same frames of {{name}}, but timed them {_RATES}.",
    "frames_not_compared": "One side does not show which frames of a video it took. Other frames would show "
    "only in the prompt or the logprobs.",
    "one_frame": "No video gave more than one frame, so the order and the times of frames were not checked.",
}


def spell_frames(taken: Mapping[str, Any]) -> str:
    """For a `Picked`."""
    indices, fps = taken["indices"], taken["fps"]
    listed = [f"{index} ({index / fps:.2f} s)" if fps else str(index) for index in indices]
    shown = listed if len(listed) <= FRAMES_NAMED else [*listed[: FRAMES_NAMED - 2], "...", *listed[-2:]]
    return f"{len(indices)} of {taken['total']} frames: {', '.join(shown)}"
