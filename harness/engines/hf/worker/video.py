"""Lets a Transformers processor sample a video file, and sees which frames it picks.

Its own decoder, torchcodec, needs the system's FFmpeg. PyAV brings one, so it decodes the picked frames.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import numpy as np

from harness.core.errors import InputError
from harness.core.request import Request
from harness.core.trace import Picked
from harness.media.decoding import inspect_video, read_frames
from harness.media.frames import check_size, is_frames, spread
from harness.media.video import VLLM_FPS, VLLM_FRAMES


def sampling_options(request: Request, processor_args: Mapping[str, Any], options: dict[str, Any]) -> None:
    """Has the user's arguments about sampling take effect, as `apply_chat_template` does."""
    given = _video_args(processor_args)
    if request.videos and "do_sample_frames" in given:
        options.pop("do_sample_frames", None)
        options.update(processor_args)
    elif (given.get("fps") or given.get("num_frames")) and not all(map(is_frames, request.videos)):
        options["do_sample_frames"] = True
        if "fps" not in given:
            options["fps"] = None  # A processor that has a rate of its own would refuse to be given both.


@contextmanager
def picking(processor: Any, request: Request, processor_args: Mapping[str, Any]) -> Iterator[list[Picked]]:
    """Gives an entry for each video, which is filled in when the processor reads its file."""
    picks = [Picked() for _ in request.videos]
    owner = getattr(processor, "video_processor", None)
    if not (picks and hasattr(owner, "fetch_videos")):
        yield picks
        return
    waiting = iter([pick for pick, path in zip(picks, request.videos, strict=True) if not is_frames(path)])
    given = _video_args({**processor_args, **request.processor_args})

    def fetch(paths: Any, sample_indices_fn: Any = None) -> Any:
        if not isinstance(paths, str):
            return list(zip(*(fetch(path, sample_indices_fn) for path in paths), strict=True))
        pick = next(waiting, Picked())
        pick["asked"] = bool(given.get("fps") or given.get("num_frames"))
        if sample_indices_fn is None and "do_sample_frames" not in given:
            pick["told"] = True
            return _read(paths, lambda metadata: _as_vllm(owner, metadata, request.video_sampling), pick)
        return _read(paths, sample_indices_fn or (lambda metadata: range(metadata.total_num_frames)), pick)

    with mock.patch.object(owner, "fetch_videos", fetch):
        yield picks


def with_times(picks: list[Picked], inputs: Mapping[str, Any], model: Any) -> list[Picked] | None:
    """Adds what the model makes of each video's times."""
    if picks and _overlaps_text(model, inputs):
        picks[0]["overlaps_text"] = True
    for pick, step in zip(picks, inputs.get("second_per_grid_ts", ()), strict=False):
        pick["step"] = float(step)
    return picks or None


def _overlaps_text(model: Any, inputs: Mapping[str, Any]) -> bool:
    place = getattr(getattr(model, "model", None), "get_rope_index", None)
    if place is None or "mm_token_type_ids" not in inputs:
        return False
    with suppress(Exception):  # It only adds a cause to a finding, and each model has its own arguments.
        given = {name: inputs[name] for name in inspect.signature(place).parameters if name in inputs}
        positions = place(**given)[0][:, 0].max(dim=0).values
        is_text = inputs["mm_token_type_ids"][0, 1:] == 0
        return bool((positions[1:] <= positions.cummax(dim=0).values[:-1])[is_text].any())
    return False


def _video_args(processor_args: Mapping[str, Any]) -> dict[str, Any]:
    return {**processor_args, **processor_args.get("videos_kwargs", {})}


def _as_vllm(video_processor: Any, metadata: Any, given: Mapping[str, Any]) -> Any:
    """For a processor that leaves the choice to its caller. vLLM's own picks play no part in this."""
    total = metadata.total_num_frames
    if type(video_processor).__name__ == "Qwen2VLVideoProcessor" and total > 1:
        limits = {name: given[name] for name in ("min_frames", "max_frames") if name in given}
        return video_processor.sample_frames(metadata, fps=given.get("fps", VLLM_FPS), **limits)
    limits = {
        "num_frames": given.get("num_frames", VLLM_FRAMES),
        "fps": given.get("fps", 0) * metadata.duration,
    }
    return spread(total, max(1, int(min([total, *(limit for limit in limits.values() if limit > 0)]))))


def _read(path: str, sample: Any, pick: Picked) -> tuple[np.ndarray, Any]:
    from transformers.video_utils import VideoMetadata

    try:
        facts = inspect_video(path)
        duration = facts.frames / facts.fps
        metadata = VideoMetadata(facts.frames, facts.fps, facts.width, facts.height, duration, "pyav")
        # Qwen2-VL's arithmetic in float32 can give one past the end.
        indices = [min(int(index), facts.frames - 1) for index in sample(metadata=metadata)]
        frames = _decoded(path, tuple(indices))
    except InputError as error:
        raise RuntimeError(str(error)) from None  # It is our limit, and no refusal by Transformers.
    metadata.frames_indices = list(indices)  # Qwen3-VL's processor pads this list in place.
    pick.update(Picked(indices=indices, total=facts.frames, fps=facts.fps))
    return frames, metadata


@functools.lru_cache(maxsize=1)  # A check prepares a case several times, and a long file is slow to decode.
def _decoded(path: str, indices: tuple[int, ...]) -> np.ndarray:
    facts = inspect_video(path)
    check_size(len(indices) * 3 * facts.width * facts.height, "What Transformers picks")
    frames = np.empty((len(indices), facts.height, facts.width, 3), np.uint8)
    for at, frame in zip(np.argsort(indices), read_frames(path, sorted(indices)), strict=True):
        frames[at] = frame
    return frames
