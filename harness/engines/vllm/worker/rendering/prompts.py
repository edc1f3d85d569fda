"""A request's prompt in the form in which vLLM's users give it."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from harness.core.request import Request
from harness.engines.vllm.worker import api
from harness.engines.vllm.worker.rendering import video
from harness.engines.worker.text import plain_messages
from harness.media import media_of


def render(llm: Any, request: Request) -> api.Rendered:
    return api.render(llm, **_prompt(llm, request), **_prompt_options(request))


def _prompt(llm: Any, request: Request) -> dict[str, Any]:
    media = {
        medium.name: [medium.load(path) for path in files]
        for medium, files in media_of(replace(request, videos=[]))
    }
    images = media.get("image", [])
    if request.messages is not None:
        parts = {
            "image": map(api.image_part, images),
            "video": map(video.video_part, request.videos),
        }
        messages = [
            {
                **copy.deepcopy(message),  # vLLM parses a tool call's arguments in place.
                "content": [next(parts[p["type"]]) if p["type"] in parts else p for p in message["content"]],
            }
            for message in request.messages
        ]
        for message in messages:  # As its server does, since `LLM.chat` knows only the newer name.
            if "reasoning_content" in message:
                message.setdefault("reasoning", message["reasoning_content"])
        return {"messages": messages if images or request.videos else plain_messages(messages)}
    prompt = _text_or_ids(request.prompt if request.prompt_ids is None else request.prompt_ids)
    if request.videos:
        media["video"] = [video.load(llm, path) for path in request.videos]
    if media:
        prompt["multi_modal_data"] = media
    if request.decoder_prompt is not None:
        prompt = {"encoder_prompt": prompt, "decoder_prompt": _text_or_ids(request.decoder_prompt)}
    return {"prompt": prompt}


def _prompt_options(request: Request) -> dict[str, Any]:
    """`LLM.chat` has no argument for some fields of a chat request. They are handed on as the server does."""
    options = {key: value for key, value in request.chat.items() if key != "tool_choice"}
    handed_on = {key: options.pop(key) for key in ("documents", "reasoning_effort") if key in options}
    if handed_on:
        effort = handed_on.get("reasoning_effort")
        implied = {} if effort is None else {"enable_thinking": effort != "none"}
        options["chat_template_kwargs"] = {**implied, **options.get("chat_template_kwargs", {}), **handed_on}
    if request.processor_args and request.files:
        options["mm_processor_kwargs"] = request.processor_args
    if request.add_special_tokens is not None:
        options["tokenization_kwargs"] = {"add_special_tokens": request.add_special_tokens}
    return options


def _text_or_ids(prompt: Any) -> dict[str, Any]:
    return {"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": list(prompt)}
