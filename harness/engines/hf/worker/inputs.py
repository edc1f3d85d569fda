"""A request as the inputs of a Transformers model, by that library's own templating and processing."""

from __future__ import annotations

import difflib
import inspect
from contextlib import suppress
from typing import Any

import jinja2
import torch

from harness.core.case import IMAGE_MARK, VIDEO_TAG
from harness.core.errors import InputError
from harness.core.request import Request, pad_prompt
from harness.engines.hf.worker.video import sampling_options
from harness.engines.worker.text import plain_messages, template_arguments, with_arguments
from harness.media import media_of

_PARTS = ("image_processor", "feature_extractor", "video_processor")
_DECLARED = ("valid_processor_kwargs", "valid_kwargs")
_FOR_ANY = (
    "backend",
    "use_fast",
    "text_kwargs",
    "images_kwargs",
    "audio_kwargs",
    "videos_kwargs",
    "common_kwargs",
)


def prepare(
    processor: Any, tokenizer: Any, request: Request, processor_args: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's inputs, and what the processor was called with."""
    processor_args = {**processor_args, **request.processor_args}
    if request.scoring.drawn_by is not None and request.images:
        return _with_images(processor, request, processor_args), {}
    if request.prompt_ids is not None:
        return _from_ids(request.prompt_ids), {}
    text = request.prompt
    options: dict[str, Any] = {}
    if request.messages is not None:
        text, options = _template(processor, tokenizer, request)
    if request.add_special_tokens is not None:
        options["add_special_tokens"] = request.add_special_tokens
    for medium, files in media_of(request):
        options.update(processor_args, **medium.processor_inputs([medium.load(path) for path in files]))
    sampling_options(request, processor_args, options)
    if text or not request.audio:
        options["text"] = text
    made = processor(**options, return_tensors="pt")
    # PaliGemma's processor adds labels for training, whose loss fails once tokens are appended.
    inputs = {key: value for key, value in made.items() if value is not None and key != "labels"}
    if request.length is not None:
        inputs = _from_ids(pad_prompt(inputs["input_ids"][0].tolist(), request.length))
    return inputs, options


def check_arguments(processor: Any, arguments: dict[str, Any]) -> None:
    """A processor only warns of an argument that it does not know, and vLLM drops it as quietly."""
    parts = [part for name in _PARTS if (part := getattr(processor, name, None)) is not None]
    if not parts:
        return  # It takes no media, or is a family's own, which says for itself what it takes.
    groups = [getattr(owner, name, None) for owner in (processor, *parts) for name in _DECLARED]
    groups += [group for outer in groups for group in getattr(outer, "__annotations__", {}).values()]
    known = {*_FOR_ANY, *(name for group in groups for name in getattr(group, "__annotations__", ()))}
    for owner in (processor, *parts):
        calls = (owner.__init__, getattr(owner, "preprocess", owner))
        known.update(vars(owner), *(inspect.signature(call).parameters for call in calls))
    inner = (value for key, value in arguments.items() if key.endswith("_kwargs") and isinstance(value, dict))
    nested = (name for group in inner for name in group)
    for name in sorted({*arguments, *nested} - known):
        close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
        raise InputError(
            f"{type(processor).__name__} has no argument {name}.{close} "
            "Correct or remove that --processor-arg, or that key of mm_processor_kwargs."
        )


def extend(inputs: dict[str, Any], tokens: list[int], model_type: str) -> dict[str, Any]:
    """Append text tokens to a decoder's inputs, and to each input that has an entry per token."""
    ids = inputs["input_ids"]
    extended = {**inputs, "input_ids": torch.cat([ids, ids.new_tensor([tokens])], dim=1)}
    # PaliGemma marks its output with type 1. For other models, 0 is text.
    fills = {"attention_mask": 1, "mm_token_type_ids": 0, "token_type_ids": int(model_type == "paligemma")}
    for key, fill in fills.items():
        if key in inputs:
            extended[key] = torch.cat([inputs[key], inputs[key].new_full((1, len(tokens)), fill)], dim=1)
    if (mask := inputs.get("cross_attention_mask")) is not None:
        extended["cross_attention_mask"] = torch.cat([mask, *[mask[:, -1:]] * len(tokens)], dim=1)
    return extended


def to_model(value: Any, device: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, dict):
        return {key: to_model(item, device, dtype) for key, item in value.items()}
    if isinstance(value, list):
        return [to_model(item, device, dtype) for item in value]
    if isinstance(value, torch.Tensor):
        return value.to(device, dtype if value.is_floating_point() else value.dtype)
    return value


def _template(processor: Any, tokenizer: Any, request: Request) -> tuple[str, dict[str, Any]]:
    """The prompt, and the options with which `apply_chat_template(tokenize=True)` would tokenise it.

    That call is not used itself because it converts images on the way, which would hide raw ones.
    """
    messages, arguments = with_arguments(request.messages or [], as_text=False), template_arguments(request)
    has_template = getattr(processor, "chat_template", None) or "chat_template" in arguments
    owner = processor if processor is not tokenizer and has_template else tokenizer
    plain = plain_messages(messages)
    if owner is tokenizer and all(isinstance(message["content"], str) for message in plain):
        content = plain
    elif _takes_parts(owner, arguments.get("chat_template")):
        # A tool's result is a string, and so is any single text for a model that takes no images.
        is_text = owner is tokenizer and not (request.images or request.videos)
        content = [b if is_text or a["role"] == "tool" else a for a, b in zip(messages, plain, strict=True)]
    else:
        marks = {"image": IMAGE_MARK, "video": VIDEO_TAG}
        marks = {kind: str(getattr(processor, f"{kind}_token", mark)) for kind, mark in marks.items()}
        content = [_as_string(message, marks) for message in messages]
    text = owner.apply_chat_template(content, tokenize=False, **arguments)
    has_start = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
    return text, {"add_special_tokens": False} if has_start or owner is tokenizer else {}


def _takes_parts(owner: Any, template: str | None) -> bool:
    """Some templates take only a string as content, and print a list as Python does, or fail on it."""
    probe = [{"role": "user", "content": [{"type": "text", "text": "probe"}]}]
    with suppress(TypeError, AttributeError, jinja2.UndefinedError):
        rendered = owner.apply_chat_template(probe, tokenize=False, chat_template=template)
        return "'type'" not in rendered and "probe" in rendered
    return False


def _as_string(message: dict[str, Any], marks: dict[str, str]) -> dict[str, Any]:
    """Transformers' own server joins text parts with spaces.

    It has no way to join images and text for such a template, so we follow vLLM: images first, a line each.
    """
    parts = sorted(message["content"], key=lambda part: "text" in part)
    between = " " if all("text" in part for part in parts) else "\n"
    return {**message, "content": between.join(part.get("text", marks.get(part["type"])) for part in parts)}


def _with_images(processor: Any, request: Request, processor_args: dict[str, Any]) -> dict[str, Any]:
    """A rollout's own ids, with the tensors that the processor makes of its images."""
    placeholder = str(processor.image_token)
    [(medium, files)] = media_of(request)
    images = medium.processor_inputs([medium.load(path) for path in files])
    made = dict(processor(text=placeholder * len(files), **images, **processor_args, return_tensors="pt"))
    inputs, token = (
        _from_ids(request.prompt_ids or []),
        processor.tokenizer.convert_tokens_to_ids(placeholder),
    )
    is_image = inputs["input_ids"] == token
    if (has := int(is_image.sum())) != (needs := int((made["input_ids"] == token).sum())):
        raise ValueError(
            f"its ids have {has} image placeholders, and its images make {needs}. Store the prompt ids that "
            "vLLM returned, and give the --processor-arg that it had"
        )
    for key in {"mm_token_type_ids", "token_type_ids"} & made.keys():
        made[key] = is_image.long() * made[key].max()
    return {**{key: value for key, value in made.items() if value is not None}, **inputs}


def _from_ids(ids: list[int]) -> dict[str, Any]:
    return {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
