"""From a case's clip to the stored video that both engines are given."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from harness.core.case import Clip
from harness.core.errors import InputError
from harness.core.system.files import store
from harness.media.decoding import Facts, inspect_video, read_frames
from harness.media.frames import as_picture, check_size, checked, describe, spread, store_frames
from harness.media.pixels import rescale_image_size
from harness.media.video import store_video


def clip_preparer(
    folder: Path, quirks: set[str], most: Callable[[Facts], float]
) -> Callable[[Clip, int | None, float], Path]:
    """For a clip, a frame count and a size factor: the stored video. Files add to `quirks`.

    `most` tells how many frames of a file an engine may pick.
    """

    @functools.cache
    def prepare(clip: Clip, count: int | None, factor: float) -> Path:
        source = store(folder, clip.source, ".video") if isinstance(clip.source, bytes) else clip.source
        if not isinstance(source, Path):
            is_whole = (count, factor) == (None, 1)
            return store_frames(source if is_whole else _some(source, count, factor), folder)
        try:
            facts = inspect_video(source)
        except InputError as error:
            raise InputError(str(error).replace(str(source), clip.name)) from None
        quirks.update(facts.quirks)
        size = 3 * facts.width * facts.height
        if count is None:
            check_size(most(facts) * size, f"Sampled by the engines, video {clip.name}")
            return store_video(source, folder)
        indices = spread(facts.frames, count)
        check_size(len(indices) * size * factor * factor, f"Video {clip.name}")
        frames = np.stack([_scaled(Image.fromarray(frame), factor) for frame in read_frames(source, indices)])
        return store_frames((frames, describe(indices, facts.frames, facts.fps)), folder)

    return prepare


def _some(video: Any, count: int | None, factor: float) -> Any:
    frames, metadata = checked(video)
    places = spread(len(frames), count or len(frames))
    first = as_picture(frames[0])
    check_size(len(places) * 3 * first.width * first.height * factor * factor, "A video")
    taken = np.stack([_scaled(as_picture(frames[at]).resize(first.size), factor) for at in places])
    if metadata and len(places) < len(frames):
        indices = metadata.get("frames_indices") or range(len(frames))
        if len(indices) != len(frames):
            raise InputError(
                f"A video has {len(frames)} frames and {len(indices)} frames_indices. Match them."
            )
        metadata |= {"frames_indices": [indices[at] for at in places], "do_sample_frames": False}
    return taken if metadata is None else (taken, metadata)


def _scaled(frame: Image.Image, factor: float) -> np.ndarray:
    return np.asarray(frame if factor == 1 else rescale_image_size(frame, factor))
