"""What a check does for video beyond what it does for any medium."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.core.case import Case
from harness.core.errors import InputError
from harness.core.job import Job, rounds
from harness.families import Family
from harness.media.decoding import Facts
from harness.media.frames import count_frames, describe, is_frames, store_frames
from harness.media.video import (
    VLLM_FPS,
    VLLM_FRAMES,
    VLLM_MOST_FRAMES,
    some_frames,
)

SAMPLING_KEYS = ("num_frames", "fps", "min_frames", "max_frames")
BY_COUNT = ("llava_onevision", "llava_next_video", "internvl", "interns1")
"""For these, vLLM takes a fixed number of frames however long the video is."""
QUIRK_NOTES = {
    "sound": "A video has a sound track, which neither side's model was given.",
    "rotation": "A video is stored turned, as phones store them. The reference got it upright.",
    "variable frame rate": "A video has a variable frame rate. Both sides time a frame by its number and an "
    "average rate, so neither has its true time.",
}


def check_video_fit(case: Case, family: Family, template: str) -> None:
    """`template` is the user's chat template, if there is one."""
    model = family.checkpoint.name
    if not family.checkpoint.takes_video:
        raise InputError(
            f"{case.name} has a video, and {model} takes none. Leave it out, or name a video model."
        )
    template = case.settings.get("chat", {}).get("chat_template") or template
    if not case.raw and not family.has_place_for_video(template):
        raise InputError(
            f"{case.name} has a video, and the prompts of {model} have no place for one. Give a "
            "--chat-template that has, or write its video token into --raw-prompts."
        )


def loader_settings(engine_args: Mapping[str, Any]) -> dict[str, Any]:
    """What the user told vLLM's video loader about sampling."""
    given = engine_args.get("media_io_kwargs") or {}
    video = given.get("video", {}) if isinstance(given, Mapping) else None
    if isinstance(video, Mapping):
        settings = {key: video[key] for key in SAMPLING_KEYS if key in video}
        if all(isinstance(value, int | float) for value in settings.values()):
            return settings
    raise InputError("""media_io_kwargs is not as vLLM takes it. Write it as '{"video": {"fps": 1}}'.""")


def most_picked(family: Family, engine_args: Mapping[str, Any], facts: Facts) -> float:
    """A bound on the frames that vLLM's loader takes. It runs first, and has no limit on their size."""
    given = loader_settings(engine_args)
    count = given.get("num_frames", VLLM_FRAMES)
    if family.checkpoint.config.get("model_type") in BY_COUNT:
        return min(count, facts.frames) if count > 0 else facts.frames
    by_rate = given.get("fps", VLLM_FPS) * facts.frames / facts.fps
    return min(facts.frames, max(count if count > 0 else facts.frames, min(by_rate, VLLM_MOST_FRAMES)))


def has_uneven_batch(jobs: Sequence[Job], family: Family) -> bool:
    """Whether a batch holds videos of different lengths, where that is known to crash vLLM."""
    batches = (
        [path for job in some if job.schedule == "batch" for path in job.request.videos]
        for some in ([] if family.batches_videos else rounds(jobs))
    )
    return any(
        len({count_frames(path) if is_frames(path) else path for path in paths}) > 1 for paths in batches
    )


def as_served(jobs: list[Job], folder: Path, notes: list[str]) -> list[Job]:
    """A request to a server can bring exact frames, but not their times. It takes them as one a second."""

    def retimed(path: str) -> str:
        if not is_frames(path):
            return path
        frames = np.stack([*map(np.asarray, some_frames(path, count := count_frames(path)))])
        return str(store_frames((frames, describe(range(count), count, 1.0)), folder))

    changed = [replace(job, request=job.request.with_files(retimed)) for job in jobs]
    if changed != jobs:
        notes.append(
            "A server times the frames of a request one second apart, so both sides had those times."
        )
    return changed
