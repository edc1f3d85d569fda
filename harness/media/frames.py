"""A video that is already frames. Both engines get exactly these, in the form in which they were given.

Workers load this file, and so it needs only NumPy and Pillow.
"""

from __future__ import annotations

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from harness.core.errors import InputError
from harness.core.system.files import store
from harness.media.pixels import normalise

SUFFIX = ".frames"
MAX_FRAME_BYTES = 1 << 30
"""Of the frames that one side holds of one video, as 8-bit RGB."""

_FORMS = "Give a path, an asset, an array of frames, a list of Pillow images, or (frames, metadata)."


def is_frames(path: str | Path) -> bool:
    """Whether a stored video is frames, where otherwise it is a file that each engine decodes."""
    return Path(path).suffix == SUFFIX


def is_one_frame(item: Any) -> bool:
    """Whether an item of a list is a frame, and not a whole video."""
    return isinstance(item, Image.Image) or getattr(item, "ndim", 0) == 3


def store_frames(video: Any, folder: Path) -> Path:
    """A line of JSON, and then each frame as NumPy saves it."""
    frames, metadata = checked(video)
    form = (
        "images" if isinstance(frames[0], Image.Image) else "arrays" if isinstance(frames, list) else "array"
    )
    buffer = io.BytesIO()
    header = {"form": form, "count": len(frames), "metadata": metadata}
    buffer.write(json.dumps(header, sort_keys=True).encode() + b"\n")
    for frame in frames:
        np.save(buffer, np.ascontiguousarray(frame), allow_pickle=False)
    return store(folder, buffer.getvalue(), SUFFIX)


def load_frames(path: str | Path) -> Any:
    """What `store_frames` was given."""
    with Path(path).open("rb") as file:
        header = json.loads(file.readline())
        frames: Any = [np.load(file, allow_pickle=False) for _ in range(header["count"])]
    if header["form"] != "arrays":
        frames = np.stack(frames) if header["form"] == "array" else list(map(Image.fromarray, frames))
    return frames if header["metadata"] is None else (frames, header["metadata"])


def count_frames(path: str | Path) -> int:
    with Path(path).open("rb") as file:
        return json.loads(file.readline())["count"]


def checked(video: Any) -> tuple[Any, dict[str, Any] | None]:
    """Its frames, as one array or as a list, and its metadata as plain data."""
    has_metadata = isinstance(video, tuple) and len(video) == 2 and isinstance(video[1], Mapping)
    frames, metadata = (video[0], _plain(video[1])) if has_metadata else (video, None)
    if isinstance(frames, list | tuple) and all(isinstance(frame, Image.Image) for frame in frames):
        frames = [frame if frame.mode in ("L", "RGB", "RGBA") else normalise(frame) for frame in frames]
    elif isinstance(frames, list | tuple):
        frames = [_array(frame, 3) for frame in frames]
    else:
        frames = _array(frames, 4)
    sizes = [np.asarray(frame).nbytes for frame in frames]
    if not sizes or not all(sizes):
        raise InputError("A video has no frames, or a frame has no pixels. Give at least one frame of 1x1.")
    check_size(sum(sizes), "A video")
    return frames, metadata


def check_size(size: float, label: str) -> None:
    if size > MAX_FRAME_BYTES:
        raise InputError(
            f"{label} comes to {size / 2**30:.3g} GiB of frames, and {MAX_FRAME_BYTES >> 30} is the limit. "
            "Take fewer with --frame-counts, or smaller ones with --size-factors."
        )


def spread(total: int, count: int) -> list[int]:
    """The numbers of `count` frames from the first to the last, or of all if there are fewer."""
    return np.linspace(0, total - 1, min(count, total)).astype(int).tolist()


def describe(indices: Sequence[int], total: int, fps: float) -> dict[str, Any]:
    """vLLM's metadata for frames that were picked from a clip, and are not to be picked from again."""
    return {
        "total_num_frames": total,
        "fps": fps,
        "duration": total / fps,
        "video_backend": "pyav",
        "frames_indices": list(indices),
        "do_sample_frames": False,
    }


def as_picture(frame: Any) -> Image.Image:
    """A frame in RGB, whichever way round its axes are."""
    if isinstance(frame, Image.Image):
        return normalise(frame)
    values = frame if frame.shape[-1] in (1, 3, 4) else np.moveaxis(frame, 0, -1)
    if values.dtype != np.uint8:
        values = np.nan_to_num(values * (255.0 if values.max() <= 1 else 1.0)).clip(0, 255).astype(np.uint8)
    return normalise(Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values))


def _array(value: Any, axes: int) -> np.ndarray:
    if not hasattr(value, "shape"):
        raise InputError(f"A video holds a {type(value).__name__}. {_FORMS}")
    array = np.asarray(value)
    has_colours = array.ndim == axes and {array.shape[-1], array.shape[-3]} & {1, 3, 4}
    if not has_colours or array.dtype.kind not in "fiu":
        raise InputError(
            f"A video holds an array of {array.dtype} with the shape {array.shape}. Give numbers, with the "
            "axes frames, height, width and colour."
        )
    return array


def _plain(metadata: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(metadata), default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"A video's metadata must be numbers, text and lists of them: {error}.") from None
