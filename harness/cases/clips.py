"""Cases with video: a user's own, their sweeps by frame count and size, and those of the `edge` suite."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.cases.assets import IMAGE_ASSETS, VIDEO_ASSETS, VideoAsset
from harness.core.case import IMAGE_MARK, VIDEO_MARK, VIDEO_TAG, Case, Clip, Turn
from harness.core.errors import InputError
from harness.media.decoding import inspect_video
from harness.media.frames import checked, is_one_frame

SCALED_FRAMES = 4
"""A file cannot be scaled, so at a size factor both sides get this many of its frames."""


def own_clips(videos: Sequence[Any]) -> list[Clip]:
    """`videos` may also be the frames of one video, or its frames and metadata."""
    if videos and (is_one_frame(videos[0]) or isinstance(videos[-1], Mapping)):
        videos = [tuple(videos)]
    return [_clip(video, number) for number, video in enumerate(videos, start=1)]


def default_clip() -> Clip:
    return _clip(VIDEO_ASSETS[0], 1)


def clip_grid(prompts: Mapping[str, str], clips: Sequence[Clip]) -> Iterator[Case]:
    """Every prompt with every video."""
    for name, text in prompts.items():
        turns = with_video_marks([Turn("user", text.replace(IMAGE_MARK, ""))], 1)
        for clip in clips:
            yield Case(f"{name}, {clip.name}" if len(prompts) > 1 else clip.name, turns, videos=(clip,))


def swept(case: Case, counts: Sequence[int] | None, factors: Sequence[float] | None) -> list[Case]:
    """The case at each frame count and size factor. With no count, a file at its own size stays a file."""
    if not case.videos:
        return [case]
    has_file = any(isinstance(clip.source, Path | bytes) for clip in case.videos)
    cases = []
    wanted: Sequence[int | None] = counts or [None]
    for count in wanted:
        for factor in factors or [1.0]:
            taken = count or (SCALED_FRAMES if has_file and factor != 1 else None)
            name = case.name + (f", {taken} frame{'s' * (taken > 1)}" if taken else "")
            name += f" x{factor:g}" if factors else ""
            cases.append(replace(case, name=name, frame_count=taken, size_factor=factor))
    return cases


def with_video_marks(turns: Sequence[Turn], count: int, open_parts: int = 0) -> tuple[Turn, ...]:
    """The turns with places for `count` more videos: each `<video>`, or else the first user turn's start.

    `open_parts` of the marks that they have already wait for one. With a count of 0, `<video>` is text.
    """
    marks = open_parts + (sum(turn.text.count(VIDEO_TAG) for turn in turns) if count else 0)
    if marks:
        check_marks(marks, count, "video")
    if not count:
        return tuple(turns)
    first = [turn.role for turn in turns].index("user")

    def marked(at: int, turn: Turn) -> Turn:
        start, *rest = (piece.replace(VIDEO_TAG, VIDEO_MARK) for piece in turn.pieces or [turn.text])
        pieces = (VIDEO_MARK * count * (at == first and not marks) + start, *rest)
        return replace(turn, text="\n".join(pieces), pieces=pieces if rest else ())

    return tuple(marked(at, turn) for at, turn in enumerate(turns))


def check_marks(marks: int, count: int, medium: str = "image") -> None:
    if marks != count:
        media = medium + "s" * (count != 1)
        raise InputError(
            f"The prompt has {marks} <{medium}> mark{'s' * (marks != 1)} for {count} {media}. "
            f"Give one mark for each {medium}, or none to put the {medium}s first."
        )


def edge_clips() -> Iterator[Case]:
    clip, sign = default_clip(), IMAGE_ASSETS[0].picture
    whole = Case("video", (Turn("user", VIDEO_MARK),), videos=(clip,), is_added=True)
    yield whole
    # Many models take frames in pairs.
    for count, factor in ((1, 0.1), (5, 0.3), (8, 0.5)):
        yield from swept(whole, [count], [factor])
    small = replace(whole, frame_count=4, size_factor=0.25)
    turns = (Turn("user", f"{IMAGE_MARK}Is that also in this?{VIDEO_MARK}Say why."),)
    yield replace(small, name="an image and a video", turns=turns, images=(sign,))
    turns = (Turn("user", f"First:{VIDEO_MARK}Second:{VIDEO_MARK}How do they differ?"),)
    some = replace(VIDEO_ASSETS[0], num_frames=4)
    metadata = {**some.metadata, "total_num_frames": VIDEO_ASSETS[0].metadata["total_num_frames"]}
    backwards = Clip("the clip backwards", (some.np_ndarrays[::-1], metadata))
    yield replace(small, name="two videos", turns=turns, videos=(clip, backwards))
    yield replace(small, name="video split across steps", schedule="split")
    yield replace(small, name="video forwards", schedule="warm")
    yield replace(small, name="the same video backwards", videos=(backwards,), schedule="warm")
    # More steps in time than patches across, as a long video has. Older recordings lack it, so it is last.
    yield from swept(whole, [8], [0.1])


def _clip(video: Any, number: int) -> Clip:
    if isinstance(video, VideoAsset):
        is_whole = video.num_frames <= 0
        return Clip(video.name, Path(video.video_path) if is_whole else (video.np_ndarrays, video.metadata))
    if isinstance(video, str | Path):
        inspect_video(video)
        return Clip(Path(video).stem, Path(video).expanduser().absolute())
    checked(video)
    return Clip(f"video {number}", video)
