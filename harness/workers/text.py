"""Tokens as text, and where an output ends."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from harness.core.trace import Request


def plain_messages(messages: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """Messages with their text alone, as a text model's template expects them."""
    return [
        {"role": message["role"], "content": "".join(part.get("text", "") for part in message["content"])}
        for message in messages
    ]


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
        return decode_output(tokenizer, prompt_ids, output_ids[:count], request.skip_special_tokens)

    for count, token in enumerate(output_ids, start=1):
        if token in end_tokens or token in request.stop_token_ids:
            return "end token", count, text(count - 1)
        if request.stop:
            so_far = text(count)
            if found := [stop for stop in request.stop if stop in so_far]:
                # The first to be complete wins, as it would if the text came a character at a time.
                first = min(found, key=lambda stop: so_far.index(stop) + len(stop))
                return "stop string", count, so_far[: so_far.index(first)]
        if count >= limit:
            return "length", count, text(count)
    return "unfinished", len(output_ids), text(len(output_ids))


def answer_ids(tokenizer: Any, request: Request) -> list[int]:
    """The labelled tokens of a case's own answer: all that follows the assistant's header."""
    answer = request.answer or ""
    if request.messages is not None:
        asked = plain_messages(request.messages)
        # Some tokenizers have no template of their own, or one that wants another form of content.
        with suppress(Exception):
            before = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
            answered = [*asked, {"role": "assistant", "content": answer}]
            whole = tokenizer.apply_chat_template(answered, tokenize=False)
            if whole.startswith(before) and answer.strip() in whole[len(before) :]:
                return list(tokenizer.encode(whole[len(before) :], add_special_tokens=False))
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return [*tokenizer.encode(answer, add_special_tokens=False), *ending]
