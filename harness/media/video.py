"""Video as engines get it: a file that each decodes and samples by itself, or the same frames for both."""

from __future__ import annotations

import base64
import hashlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from harness.core.system.files import atomic_file
from harness.media import frames as stored
from harness.media.base import Medium
from harness.media.decoding import inspect_video, read_frames
from harness.media.image import thumbnail

VLLM_FRAMES, VLLM_FPS, VLLM_MOST_FRAMES = 32, 2, 768
"""By default, vLLM's loaders take a number of frames, or else some a second up to a limit."""
PROBE_FRAMES = 4
SHEET_SIDE = 240


def store_video(video: Any, folder: Path, _raw: bool = False) -> Path:
    """A file is copied as it is, under a name made from its content."""
    if not isinstance(video, str | Path):
        return stored.store_frames(video, folder)
    inspect_video(video)
    source = Path(video).expanduser()
    suffix = source.suffix.lower()
    if not re.fullmatch(r"\.[a-z0-9]{1,5}", suffix) or suffix == ".npy":
        suffix = ".video"
    with source.open("rb") as file:
        path = folder / f"{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}{suffix}"
        if not path.exists():
            file.seek(0)
            with atomic_file(path) as copy:
                shutil.copyfileobj(file, copy)
    return path


def load_video(path: str) -> Any:
    """Frames as they were given. A file stays a path, for an engine's own decoder."""
    return stored.load_frames(path) if stored.is_frames(path) else path


def data_url(path: str) -> str:
    """A stored file, as a request to vLLM brings it."""
    return f"data:video/{Path(path).suffix[1:]};base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


def some_frames(path: str, count: int, among: Sequence[int] | None = None) -> list[Image.Image]:
    """Up to `count` frames of a stored video, spread over it, or over these frames of a file."""
    if stored.is_frames(path):
        frames, _ = stored.checked(stored.load_frames(path))
        return [stored.as_picture(frames[at]) for at in stored.spread(len(frames), count)]
    numbers = sorted(set(among)) if among else range(inspect_video(path).frames)
    indices = [numbers[at] for at in stored.spread(len(numbers), count)]
    return [Image.fromarray(frame) for frame in read_frames(path, indices)]


def store_altered(frames: Sequence[Image.Image], changed: slice, folder: Path) -> Path:
    """A short video of the frames, in which the `changed` ones are mirrored and half the range away."""
    values = np.stack([np.asarray(frame.resize(frames[0].size)) for frame in frames])
    values[changed] = values[changed, :, ::-1] + np.uint8(128)
    return stored.store_frames((values, stored.describe(range(len(values)), len(values), 1.0)), folder)


def _processor_inputs(videos: list[Any]) -> dict[str, Any]:
    """vLLM keeps `do_sample_frames` in the metadata, and Transformers takes it as an argument."""
    if not all(isinstance(video, tuple) for video in videos):
        return {"videos": [video[0] if isinstance(video, tuple) else video for video in videos]}
    metadata = [dict(known) for _, known in videos]
    samples = [known.pop("do_sample_frames", None) for known in metadata]
    inputs = {"videos": [frames for frames, _ in videos], "video_metadata": metadata}
    return {**inputs, "do_sample_frames": False} if False in samples else inputs


def _contact_sheet(path: str) -> str:
    """Four frames from the first to the last, two by two."""
    frames = some_frames(path, 4)
    for frame in frames:
        frame.thumbnail((SHEET_SIDE // 2, SHEET_SIDE // 2))
    width, height = frames[0].size
    sheet = Image.new("RGB", (width * min(2, len(frames)), height * ((len(frames) + 1) // 2)), "white")
    for at, frame in enumerate(frames):
        sheet.paste(frame, (at % 2 * width, at // 2 * height))
    return thumbnail(sheet, SHEET_SIDE)


VIDEO = Medium(
    name="video",
    field="videos",
    store=store_video,
    load=load_video,
    processor_inputs=_processor_inputs,
    altered=lambda path, folder: store_altered(some_frames(path, PROBE_FRAMES), slice(None), folder),
    thumbnail=_contact_sheet,
)
