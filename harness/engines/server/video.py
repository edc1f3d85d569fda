"""Videos as the parts of a request to a server."""

from __future__ import annotations

import base64
import io
from typing import Any

from harness.core.errors import InputError
from harness.core.job import Job
from harness.media.frames import count_frames, describe, is_frames, load_frames
from harness.media.video import VLLM_FRAMES, data_url, some_frames


def check_videos(job: Job) -> None:
    """By default, a server drops the frames past its loader's number without a word."""
    for path in filter(is_frames, job.request.videos):
        count, video = count_frames(path), load_frames(path)
        is_timed_as_served = isinstance(video, tuple) and video[1] == describe(range(count), count, 1.0)
        if count > VLLM_FRAMES or not is_timed_as_served:
            raise InputError(
                f"A server cannot run {job.name}: it takes exact frames only one second apart, and at most "
                f"{VLLM_FRAMES}. Give it a video file, or a lower --frame-counts."
            )


def video_part(path: str) -> dict[str, Any]:
    """vLLM calls a list of frames `video/jpeg`, and opens each as whatever it is. PNG loses nothing."""
    if not is_frames(path):
        return {"type": "video_url", "video_url": {"url": data_url(path)}}
    frames = []
    for frame in some_frames(path, VLLM_FRAMES):
        frame.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        frames.append(base64.b64encode(buffer.getvalue()).decode())
    return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{','.join(frames)}"}}
