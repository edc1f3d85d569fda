"""Tokens as text, and where an output ends."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from harness.core.request import Request


def plain_messages(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages with a string as content wherever that says the same as their parts."""
    return [
        {**m, "content": "".join(part["text"] for part in m["content"])}
        if len(m["content"]) < 2 and all("text" in part for part in m["content"])
        else m
        for m in messages
    ]


def with_arguments(messages: Sequence[dict[str, Any]], as_text: bool) -> list[dict[str, Any]]:
    """A server takes a tool call's arguments as JSON text, and Transformers takes them as an object."""
    messages = copy.deepcopy(list(messages))
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        given = function.get("arguments", {})
        if as_text and not isinstance(given, str):
            function["arguments"] = json.dumps(given, ensure_ascii=False)
        elif not as_text and isinstance(given, str):
            with suppress(ValueError):
                function["arguments"] = json.loads(given or "{}")
    return messages


def template_arguments(request: Request) -> dict[str, Any]:
    """The keywords for `apply_chat_template`."""
    chat = {key: value for key, value in request.chat.items() if key != "tool_choice"}
    return {"add_generation_prompt": True, **chat.pop("chat_template_kwargs", {}), **chat}


def decode_output(tokenizer: Any, prompt_ids: list[int], output_ids: list[int], skip_special: bool) -> str:
    """The text that the output adds to the prompt. Decoded alone, it could lose a leading space."""

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)

    tail = prompt_ids[-8:]
    before, whole = decode(tail), decode(tail + output_ids)
    return whole[len(before) :] if whole.startswith(before) else decode(output_ids)


def find_end(
    tokenizer: Any,
    request: Request,
    prompt_ids: list[int],
    output_ids: list[int],
    end_tokens: Collection[int],
    limit: int,
) -> tuple[str, int, str]:
    """Why an engine would stop on these tokens, after how many, and with what text."""

    def text(count: int) -> str:
        return decode_output(
            tokenizer, prompt_ids, output_ids[:count], request.generation.skip_special_tokens
        )

    sampling = request.sampling
    least, keeps = sampling.get("min_tokens", 0), sampling.get("include_stop_str_in_output", False)
    ends = {*(() if sampling.get("ignore_eos") else end_tokens), *request.generation.stop_token_ids}
    for count, token in enumerate(output_ids, start=1):
        if token in ends:
            return "end token", count, text(count if keeps else count - 1)
        if request.stop and count > least:
            # A stop string that was complete within the first `min_tokens` does not count.
            so_far, passed = text(count), len(text(least)) if least else 0
            starts = {stop: so_far.find(stop, max(0, passed - len(stop) + 1)) for stop in request.stop}
            if found := [(start + len(stop), start) for stop, start in starts.items() if start >= 0]:
                # The first to be complete wins, as it would if the text came a character at a time.
                end, start = min(found, key=lambda span: span[0])
                return "stop string", count, so_far[: end if keeps else start]
        if count >= limit:
            return "length", count, text(count)
    return "unfinished", len(output_ids), text(len(output_ids))


def answer_ids(tokenizer: Any, request: Request) -> list[int]:
    """The labelled tokens of a case's own answer: all that follows the assistant's header."""
    answer = request.scoring.answer or ""
    if request.messages is not None:
        texts = ({**m, "content": "".join(p.get("text", "") for p in m["content"])} for m in request.messages)
        asked, arguments = with_arguments(list(texts), as_text=False), template_arguments(request)
        # Some tokenizers have no template of their own, or one that wants another form of content.
        with suppress(Exception):
            before = tokenizer.apply_chat_template(asked, tokenize=False, **arguments)
            answered = [*asked, {"role": "assistant", "content": answer}]
            whole = tokenizer.apply_chat_template(
                answered, tokenize=False, **{**arguments, "add_generation_prompt": False}
            )
            if whole.startswith(before) and answer.strip() in whole[len(before) :]:
                return list(tokenizer.encode(whole[len(before) :], add_special_tokens=False))
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return [*tokenizer.encode(answer, add_special_tokens=False), *ending]


def whole_pieces(tokenizer: Any, tokens: Collection[int]) -> dict[int, str]:
    """What each token adds to a text, by tokenizer.json, unless that is only a part of a character."""
    if tokenizer is None:
        return {}
    before = tokenizer.encode("a", add_special_tokens=False).ids[:1]
    start = len(tokenizer.decode(before))
    texts = {token: tokenizer.decode([*before, token], skip_special_tokens=False)[start:] for token in tokens}
    return {token: text for token, text in texts.items() if text and "\ufffd" not in text}
