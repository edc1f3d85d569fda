"""Gives videos to vLLM's own loader, and sees which frames it picks."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import vllm

from harness.core.trace import Picked
from harness.engines.vllm.worker import api, old
from harness.media.frames import is_frames, load_frames
from harness.media.video import data_url

STAND_IN = "data:video/frames;base64,"
"""A chat has no part for exact frames. Where vLLM would load this URL, it is handed the frames."""


def video_part(path: str) -> dict[str, Any]:
    return {"type": "video_url", "video_url": {"url": _url(path)}}


def load(llm: Any, path: str) -> Any:
    """For a raw prompt, which takes only frames: those that the loader gives for a chat."""
    options = {}
    if "video_processor" in inspect.signature(_connector().fetch_video).parameters:
        name_of = pkgutil.resolve_name("vllm.transformers_utils.processor:get_video_processor_cls_name")
        options["video_processor"] = name_of(api.model_config(llm))
    return _connector()().fetch_video(_url(path), **options)


@contextmanager
def picking(llm: Any, paths: Sequence[str]) -> Iterator[list[Picked]]:
    """Gives an entry for each video, which is filled in when vLLM loads it."""
    picks = [Picked() for _ in paths]
    if not paths:
        yield picks
        return
    _require_video(llm)
    config = getattr(api.model_config(llm), "multimodal_config", None)
    fetch, waiting = _connector().fetch_video, zip(paths, picks, strict=True)

    def watched(connector: Any, *args: Any, **kwargs: Any) -> Any:
        path, pick = next(waiting)
        if is_frames(path):
            return load_frames(path)
        # The server applies this engine argument, and `LLM.chat` leaves it out.
        connector.media_io_kwargs = getattr(config, "media_io_kwargs", None) or {}
        video = fetch(connector, *args, **kwargs)
        loaded = getattr(video, "media", video)
        if isinstance(loaded, tuple) and "frames_indices" in (known := loaded[1]):
            pick["indices"] = [int(index) for index in known["frames_indices"]]
            pick["total"], pick["fps"] = int(known["total_num_frames"]), float(known["fps"])
            pick["may_resample"] = bool(known.get("do_sample_frames"))
        return video

    watched.__signature__ = inspect.signature(fetch)  # type: ignore[attr-defined]
    with mock.patch.object(_connector(), "fetch_video", watched):
        try:
            yield picks
        except Exception as error:
            if any(pick.get("indices") == [] for pick in picks):
                raise ValueError("vLLM's video loader read no frames from the file") from error
            raise


def with_steps(picks: list[Picked], rendered: api.Rendered) -> list[Picked] | None:
    """An item that vLLM takes from its cache shows no step."""
    items = (rendered.decoder.get("mm_kwargs") or {}).get("video", ()) if picks else ()
    for pick, item in zip(picks, items, strict=False):
        if item is not None and (step := item.get_data().get("second_per_grid_ts")) is not None:
            pick["step"] = float(step)
    return picks or None


def _url(path: str) -> str:
    return STAND_IN if is_frames(path) else data_url(path)


def _connector() -> Any:
    return (
        old.media_connector() if old.IN_USE else pkgutil.resolve_name("vllm.multimodal.media:MediaConnector")
    )


def _require_video(llm: Any) -> None:
    """vLLM's own words are that at most 0 videos may be provided."""
    processor = None if old.IN_USE else llm.renderer.mm_processor
    if processor is not None and "video" not in processor.info.get_supported_mm_limits():
        architecture = api.model_config(llm).architectures[0]
        raise ValueError(f"vLLM {vllm.__version__} takes no video for {architecture}")
