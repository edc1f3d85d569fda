"""Faults in how vLLM samples, times and lays out a video."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from benchmarks import patches as p
from benchmarks.faults import FIRST, Fault
from harness.cases.assets import VIDEO_ASSETS

QWEN2, QWEN2_5, QWEN3, ONEVISION = "tiny qwen2-vl", "tiny qwen2_5_vl", "tiny qwen3_vl", "tiny llava-onevision"
LOADERS = "vllm.multimodal.video"


def change_picks(loader: str, change: Callable[[list[int]], list[int]]) -> p.Patch:
    path = f"{LOADERS}:{loader}.compute_frames_index_to_sample"
    return p.wrap(path, lambda original, *args, **kwargs: change(original(*args, **kwargs)))


def change_loaded(change: Callable[[Any, dict[str, Any]], tuple[Any, dict[str, Any]]]) -> p.Patch:
    """`change` gets the frames and the metadata that any loader gives."""

    def around(original: Any, *args: Any) -> Any:
        video = original(*args)
        video.media = change(*video.media)
        return video

    return p.wrap("vllm.multimodal.media.video:VideoMediaIO.load_bytes", around)


def timestamps_by_place(original: Any, info: Any, indices: Any, *rest: Any) -> Any:
    """As if the frames that were picked had followed one another in the file."""
    return original(info, list(range(len(indices))), *rest)


def temporal_rope(model: Any) -> None:
    model.config.vision_config.tokens_per_second = 1


def _fault(name: str, model: str, where: str, patch: p.Patch) -> Fault:
    return Fault(name, model, where, patch, suite=None, options={"videos": VIDEO_ASSETS[0].video_path})


VIDEO_FAULTS = [
    _fault(
        "video frames one off",
        QWEN2,
        "pixels",
        change_picks("Qwen2VLVideoBackend", lambda indices: [index + 1 for index in indices]),
    ),
    _fault(
        "video frames reversed",
        ONEVISION,
        "pixels",
        p.change_media(lambda frames: frames.flip(-4), "pixel_values_videos"),
    ),
    _fault(
        "a video's last frame dropped", ONEVISION, "prompt", change_picks("VideoBackend", lambda i: i[:-1])
    ),
    _fault(
        "video decoded as BGR",
        QWEN2,
        "pixels",
        change_loaded(lambda frames, metadata: (frames[..., ::-1].copy(), metadata)),
    ),
    _fault(
        "a video's frame rate taken as 24",
        QWEN2_5,
        "pixels",
        change_loaded(lambda frames, metadata: (frames, {**metadata, "fps": 24.0})),
    ),
    _fault(
        "timestamps that ignore the sampling",
        QWEN3,
        "prompt",
        p.wrap(
            "vllm.model_executor.models.qwen3_vl:Qwen3VLProcessingInfo._calculate_timestamps",
            timestamps_by_place,
        ),
    ),
    _fault("temporal rope at half speed", QWEN2_5, FIRST, temporal_rope),
]
