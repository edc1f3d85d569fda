"""Reads a video file with PyAV, one frame at a time, so that memory does not grow with its length."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.core.errors import InputError, out_of_memory
from harness.core.system.extras import require_extra
from harness.media.base import find_file, unreadable

MAX_FILE_BYTES = 500 * 10**6
MAX_SECONDS = 3600
MAX_FRAMES = 250_000
MAX_FRAME_PIXELS = 36 * 10**6

# Playlists are left out, since they would have FFmpeg open other files.
_CONTAINERS = "mov,matroska,avi,gif,apng,mpegts,mpeg,flv,ogg,asf,ivf,nut,yuv4mpegpipe"
# FFmpeg's ways to convert colours lie some levels apart at odd sizes and in 10 bits. This one is OpenCV's.
_BGR = {"format": "bgr24", "interpolation": "BICUBIC"}
_SAVE_AS = "Save it as MP4, MOV, WebM, MKV, AVI or GIF."


@dataclass(frozen=True)
class Facts:
    """What a viewer would show of a file."""

    frames: int
    fps: float
    """On average."""
    width: int
    height: int
    quirks: tuple[str, ...]
    """What it has that decoders are known to treat differently, or that no engine is given."""


def inspect_video(path: str | Path) -> Facts:
    """Decodes all of it once, so that a bad file stops the run before any model loads."""
    require_extra("video", "Video")
    file, version = find_file(path, "Video")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise _over(path, f"{MAX_FILE_BYTES // 10**6} MB")
    return _inspect(file, version)


def read_frames(path: str | Path, indices: Sequence[int]) -> Iterator[np.ndarray]:
    """The frames of these numbers, which do not fall. They are upright, RGB, and of the first one's size."""
    left = list(reversed(indices))
    with _opened(Path(path)) as (container, stream):
        for number, frame in enumerate(container.decode(stream)):
            if number == 0:
                size, turns = {"width": frame.width, "height": frame.height}, _turns(frame)
            while left and left[-1] == number:
                left.pop()
                yield np.ascontiguousarray(np.rot90(frame.to_ndarray(**_BGR, **size)[..., ::-1], turns))
            if not left:
                return


@functools.lru_cache(maxsize=4096)
def _inspect(path: Path, version: tuple[int, ...]) -> Facts:
    with _opened(path) as (container, stream):
        if stream.width * stream.height > MAX_FRAME_PIXELS:
            raise _over(path, f"{MAX_FRAME_PIXELS // 10**6} megapixels a frame")
        stated = (container.duration or 0) / 1e6
        if stated > MAX_SECONDS:
            raise _over(path, "one hour")
        times: list[float] = []
        first, packets, end = None, 0, 0.0
        for packet in container.demux():
            if packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not stream:
                continue
            packets += packet.size > 0
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise _damaged(path, f"frame {len(times)} is incomplete")
                first = first or frame
                times.append(frame.time or 0.0)
            if len(times) > MAX_FRAMES or (times and times[-1] - times[0] > MAX_SECONDS):
                raise _over(path, f"one hour and {MAX_FRAMES:,} frames")
        if first is None:
            raise _damaged(path, "it has no frames")
        gaps = np.diff(times)
        fps = float(1 / gaps.mean() if gaps.sum() > 0 else stream.average_rate or stream.guessed_rate or 1)
        # An AVI counts the frames that it leaves out, and an MP4 those that an edit hides.
        is_short = stated - end > max(0.25, 2 / fps)
        if is_short and (packets < stream.frames or not stream.frames):
            raise _damaged(path, f"it ends after {end:.1f} of its {stated:.1f} seconds")
        is_varying = bool(len(gaps)) and np.ptp(gaps) > max(0.002, 0.1 / fps)
        # The times are often rounded. But the stated rate is only nominal if the frames are not counted too.
        if stream.average_rate and (stream.frames == len(times) or abs(stream.average_rate / fps - 1) < 0.01):
            fps = float(stream.average_rate)
        quirks = {
            "rotation": _turns(first) != 0,
            "variable frame rate": is_varying,
            "sound": bool(container.streams.audio),
        }
        width, height = (first.height, first.width) if _turns(first) % 2 else (first.width, first.height)
        return Facts(len(times), fps, width, height, tuple(name for name, has in quirks.items() if has))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    require_extra("video", "Video")
    import av

    try:
        file = path.open("rb")
    except OSError as error:
        raise unreadable("Video", path, error) from None
    with file:
        try:
            container = av.open(
                file, "r", options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore"
            )
        except (av.FFmpegError, OSError):
            raise InputError(f"{path} is not a video that can be read, or is truncated. {_SAVE_AS}") from None
        with container:
            cover = av.stream.Disposition.attached_pic
            stream = next((s for s in container.streams.video if not s.disposition & cover), None)
            if stream is None:
                raise InputError(f"{path} has no video stream. Give sound as --audio, and images as --image.")
            if stream.codec_context is None:
                raise InputError(f"Video {path} has a codec that PyAV cannot decode. Export it as H.264.")
            try:
                yield container, stream
            except MemoryError:
                raise out_of_memory(f"Video {path}") from None
            except av.FFmpegError as error:
                raise _damaged(path, error.strerror) from None


def _turns(frame: Any) -> int:
    """Quarter turns to the left that set it upright."""
    return round(frame.rotation / 90) % 4


def _over(path: str | Path, limit: str) -> InputError:
    return InputError(f"Video {path} is over the limit of {limit}. Export a shorter or smaller one.")


def _damaged(path: Path, reason: str | None) -> InputError:
    return InputError(f"Video {path} is truncated or damaged ({reason}). Copy or export it again.")
