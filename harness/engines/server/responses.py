"""Reads a server's answers and streams as a client does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.responses import Call, Response, Spelling

USAGE = ("prompt_tokens", "completion_tokens", "total_tokens")
PROMPT_END = 12


def read_choice(answer: Mapping[str, Any], number: int, checkpoint: Checkpoint) -> Response:
    choice = answer["choices"][number]
    message = choice.get("message") or {"content": choice.get("text")}
    prompt = answer.get("prompt_token_ids") or answer["choices"][0].get("prompt_token_ids") or []
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    written = sum(len(one.get("token_ids") or ()) for one in answer["choices"])
    response = Response(
        message.get("content") or "",
        _reasoning(message),
        [Call(call.get("name") or "", call.get("arguments") or "") for call in calls],
        choice.get("finish_reason"),
        list(choice.get("token_ids") or ()),
        [answer["usage"].get(name) for name in USAGE] if answer.get("usage") else None,
        [len(prompt), written, len(prompt) + written],
    )
    if not (tokenizer := checkpoint.tokenizer):
        return response
    ids, ends = response.token_ids, {*checkpoint.end_tokens, *checkpoint.tokenizer_end_tokens}
    ids = ids[:-1] if ids and ids[-1] in ends else ids
    before, whole = (tokenizer.decode(prompt[-PROMPT_END:] + some, False) for some in ([], ids))
    return replace(response, written=whole.removeprefix(before), prompt_end=before)


def with_logprobs(response: Response, answer: Mapping[str, Any], echoes: bool) -> Response:
    choice = answer["choices"][0]
    entries = (choice.get("logprobs") or {}).get("content") or []
    rows = [[one["logprob"] for one in (entry, *entry["top_logprobs"])] for entry in entries]
    rows = rows or [
        [*(row or {}).values()] for row in (choice.get("logprobs") or {}).get("top_logprobs") or ()
    ]
    return replace(response, spellings=list(_spellings(answer, response.token_ids, echoes)), logprobs=rows)


def added_up(chunks: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """A stream of one choice, in the form of a whole answer."""
    message: dict[str, Any] = {"content": "", "reasoning": ""}
    calls: dict[int, dict[str, str]] = {}
    whole: dict[str, Any] = {"message": message, "token_ids": []}
    answer: dict[str, Any] = {"choices": [whole]}
    logprobs: dict[str, list[Any]] = {
        key: [] for key in ("content", "tokens", "token_logprobs", "top_logprobs")
    }
    for chunk in chunks:
        answer |= {key: chunk[key] for key in ("usage", "prompt_token_ids", "error") if chunk.get(key)}
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {"content": choice.get("text")}
            message["content"] += delta.get("content") or ""
            message["reasoning"] += _reasoning(delta)
            for call in delta.get("tool_calls") or ():
                own = calls.setdefault(call["index"], {"name": "", "arguments": ""})
                for part in own:
                    own[part] += (call.get("function") or {}).get(part) or ""
            whole["token_ids"] += choice.get("token_ids") or ()
            for key, entries in logprobs.items():
                entries += (choice.get("logprobs") or {}).get(key) or ()
            whole |= {key: choice[key] for key in ("finish_reason", "prompt_token_ids") if choice.get(key)}
    message["tool_calls"] = [{"function": calls[index]} for index in sorted(calls)]
    whole["logprobs"] = logprobs
    return answer


def _reasoning(message: Mapping[str, Any]) -> str:
    return message.get("reasoning") or message.get("reasoning_content") or ""


def _spellings(answer: Mapping[str, Any], ids: Sequence[int], echoes: bool) -> Iterator[Spelling]:
    choice = answer["choices"][0]
    logprobs = choice.get("logprobs") or {}
    for token, entry in zip(ids, logprobs.get("content") or (), strict=False):
        # Of the alternatives, only the token's own is known by its id.
        own = [one for one in entry["top_logprobs"][:1] if one["logprob"] == entry["logprob"]]
        is_tied = sum(one["logprob"] == entry["logprob"] for one in entry["top_logprobs"]) > 1
        yield from (Spelling(token, one["token"], one.get("bytes")) for one in [entry, *own * (not is_tied)])
    prompt = (choice.get("prompt_token_ids") or []) * echoes
    for at, (token, text) in enumerate(zip([*prompt, *ids], logprobs.get("tokens") or (), strict=False)):
        # A row of the best tokens has only their texts, so the token's own is known there by its value.
        row, value = logprobs["top_logprobs"][at] or {}, logprobs["token_logprobs"][at]
        names = [name for name in row if row[name] == value]
        for name in [text, *names * (len(names) == 1)]:
            yield Spelling(token, name, in_prompt=at < len(prompt), is_first=not at)
    for row in choice.get("prompt_logprobs") or answer.get("prompt_logprobs") or ():
        for token, entry in (row or {}).items():
            yield Spelling(int(token), entry.get("decoded_token") or "", in_prompt=True)
