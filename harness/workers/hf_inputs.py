"""A request as the inputs of a Transformers model, by that library's own templating and processing."""

from __future__ import annotations

import difflib
import inspect
from contextlib import suppress
from typing import Any

import jinja2
import torch

from harness.core.case import IMAGE_MARK
from harness.core.trace import Request, pad_prompt
from harness.media import media_of
from harness.workers.text import plain_messages

_PARTS = ("image_processor", "feature_extractor")
_DECLARED = ("valid_processor_kwargs", "valid_kwargs")
_FOR_ANY = ("backend", "use_fast", "text_kwargs", "images_kwargs", "audio_kwargs", "common_kwargs")


def prepare(
    processor: Any, tokenizer: Any, request: Request, processor_args: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's inputs, and what the processor was called with."""
    if request.prompt_ids is not None:
        return _from_ids(request.prompt_ids), {}
    text = request.prompt
    options: dict[str, Any] = {}
    if request.messages is not None:
        text, options = _template(processor, tokenizer, request.messages)
    for medium, files in media_of(request):
        options.update(processor_args, **medium.processor_inputs([medium.load(path) for path in files]))
    if text or not request.audio:
        options["text"] = text
    inputs = {
        key: value for key, value in processor(**options, return_tensors="pt").items() if value is not None
    }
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
    nested = (name for key, value in arguments.items() if key.endswith("_kwargs") for name in value)
    for name in sorted({*arguments, *nested} - known):
        close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
        raise ValueError(f"{type(processor).__name__} has no argument {name}.{close} Check --processor-arg")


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


def _template(processor: Any, tokenizer: Any, messages: list[dict[str, Any]]) -> tuple[str, dict[str, Any]]:
    """The prompt, and the options with which `apply_chat_template(tokenize=True)` would tokenise it.

    That call is not used itself because it converts images on the way, which would hide raw ones.
    """
    has_images = any(part["type"] == "image" for message in messages for part in message["content"])
    if processor is not tokenizer and getattr(processor, "chat_template", None):
        content = _as_template_takes(processor, processor, messages)
        text = processor.apply_chat_template(content, tokenize=False, add_generation_prompt=True)
        has_start = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
        return text, {"add_special_tokens": False} if has_start else {}
    content = _as_template_takes(tokenizer, processor, messages) if has_images else plain_messages(messages)
    text = tokenizer.apply_chat_template(content, tokenize=False, add_generation_prompt=True)
    return text, {"add_special_tokens": False}


def _as_template_takes(owner: Any, processor: Any, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Some templates take only a string as content, and would print a list as Python does, or fail on it.

    Such a model has no stated way to join images and text, so this follows vLLM: images first, a line each.
    """
    probe = [{"role": "user", "content": [{"type": "text", "text": "probe"}]}]
    with suppress(TypeError, AttributeError, jinja2.UndefinedError):
        if (
            "'type'" not in (rendered := owner.apply_chat_template(probe, tokenize=False))
            and "probe" in rendered
        ):
            return messages
    image = str(getattr(processor, "image_token", IMAGE_MARK))
    in_order = (sorted(message["content"], key=lambda part: "text" in part) for message in messages)
    return [
        {**message, "content": "\n".join(part.get("text", image) for part in parts)}
        for message, parts in zip(messages, in_order, strict=True)
    ]


def _from_ids(ids: list[int]) -> dict[str, Any]:
    return {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
