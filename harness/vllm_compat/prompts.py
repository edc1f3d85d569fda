"""The forms in which vLLM's tests give a prompt, as vLLM's own input and as our `Request`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from harness.core.errors import InputError
from harness.core.request import Request
from harness.families import Family
from harness.media import MEDIA
from harness.media.frames import is_one_frame
from harness.media.pixels import normalise, quirks

Input = dict[str, Any]
"""A prompt with its media, as `LLM.generate` takes it."""

_KEYS = {"prompt", "prompt_token_ids", "multi_modal_data", "encoder_prompt", "decoder_prompt"}


def as_inputs(prompts: Sequence[Any], images: Any, videos: Any, audios: Any, raw: bool) -> list[Input]:
    """Each of the media has an entry for each prompt: one item, a list of them, or None."""
    if isinstance(prompts, str):
        raise InputError("The prompts are one string. Give a list of them.")
    given = {"image": images, "video": videos, "audio": audios}
    media = {name: entries for name, entries in given.items() if entries is not None}
    for name, entries in media.items():
        if len(entries) != len(prompts):
            raise InputError(
                f"There are {len(prompts)} prompts and {len(entries)} entries of {name}. Give one each."
            )
    return [
        _with_media(as_input(prompt), {name: entries[at] for name, entries in media.items()}, raw)
        for at, prompt in enumerate(prompts)
    ]


def as_input(prompt: Any) -> Input:
    if isinstance(prompt, Mapping):
        return dict(prompt)
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return (
        {"prompt_token_ids": list(prompt)} if isinstance(prompt, list | tuple) else {"prompt_embeds": prompt}
    )


def media_in(one: Input) -> dict[str, list[Any]]:
    """By medium, the items of a prompt."""
    data = as_input(one.get("encoder_prompt", one)).get("multi_modal_data") or {}
    return {name: items for name, entry in data.items() if (items := listed(name, entry))}


def listed(name: str, entry: Any) -> list[Any]:
    if not isinstance(entry, list):
        return [] if entry is None else [entry]
    is_frames = name == "video" and entry and is_one_frame(entry[0])
    return [entry] if is_frames else entry


def beyond_request(one: Input) -> str | None:
    """What a prompt has that a `Request` cannot hold, if anything."""
    parts = [one, *(as_input(one[key]) for key in ("encoder_prompt", "decoder_prompt") if one.get(key))]
    for key, value in (item for part in parts for item in part.items()):
        if key not in _KEYS and (key == "prompt_embeds" or value):
            return f"its own {key}"
    for name, items in media_in(one).items():
        if name not in MEDIA:
            return f"{name} data"
        if strange := [item for item in items if not _is_storable(name, item)]:
            return f"{name} data as a {type(strange[0]).__name__}"
    return "token ids and media" if media_in(one) and "prompt_token_ids" in one else None


def as_request(one: Input, family: Family, folder: Path, raw: bool, **fields: Any) -> Request:
    """The media are stored in `folder`. A decoder prompt stays None if the test gave none."""
    if beyond := beyond_request(one):
        raise InputError(
            f"A prompt has {beyond}, which this engine cannot be given. Give text with Pillow images, video "
            "or (samples, rate), and mm_processor_kwargs to the runner."
        )
    for name, items in media_in(one).items():
        fields[MEDIA[name].field] = [str(MEDIA[name].store(item, folder, raw)) for item in items]
    content, decoder_prompt = _content(one.get("encoder_prompt", one)), _content(one.get("decoder_prompt"))
    request = Request.of(decoder_prompt=decoder_prompt, **fields)
    if isinstance(content, list):
        return replace(request, prompt_ids=content)
    if request.audio and content and family.checkpoint.config.get("is_encoder_decoder"):
        # The encoder takes only the audio, so the text is what the decoder starts from.
        return replace(request, prompt="", decoder_prompt=decoder_prompt or content)
    return replace(request, prompt=content)


def _with_media(one: Input, media: dict[str, Any], raw: bool) -> Input:
    if "encoder_prompt" in one:
        return {**one, "encoder_prompt": _with_media(as_input(one["encoder_prompt"]), media, raw)}
    data = {**(one.pop("multi_modal_data", None) or {}), **{k: v for k, v in media.items() if v is not None}}
    if "image" in data and not raw:
        data["image"] = _upright(data["image"])
    return {**one, "multi_modal_data": data} if data else one


def _upright(entry: Any) -> Any:
    if isinstance(entry, list):
        return [*map(_upright, entry)]
    is_odd = isinstance(entry, Image.Image) and (entry.mode != "RGB" or quirks(entry))
    return normalise(entry) if is_odd else entry


def _content(prompt: Any) -> Any:
    if isinstance(prompt, Mapping):
        return list(prompt["prompt_token_ids"]) if "prompt_token_ids" in prompt else prompt["prompt"]
    return prompt


def _is_storable(name: str, item: Any) -> bool:
    if name == "image":
        return isinstance(item, Image.Image)
    if name == "audio":
        return isinstance(item, tuple | str | Path)
    return not isinstance(item, Mapping) and not hasattr(item, "requires_grad")
