"""The sentences of the stage `response`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

LONGEST_QUOTE = 120
_GOT = "{got:quote}, where the model wrote {expected:quote}"

SENTENCES = {
    "response_usage": "{asked:asked}the usage counts are {got}, and its token ids give {expected}",
    "response_finish": "{asked:asked}the finish reason is {got}, and should be {expected}",
    "answer_as_reasoning": "{asked:asked}the answer came as reasoning, with the content {content:quote}. A "
    "reasoning parser does not fit this model's template",
    "response_arguments": "{asked:asked}the arguments of {name:quote} are no JSON object: {got:quote}",
    "response_invented": "{asked:asked}the call of {name:quote} has {got:quote}, which was never written",
    "response_part": f"{{asked:asked}}a client gets the {{part}} {_GOT}",
    "response_altered": f"{{asked:asked}}a client gets the {{part}} {_GOT}",
    "response_lost": f"{{asked:asked}}a client gets only {_GOT}",
    "response_error": "{asked:asked}the server answered {words}",
    "stream_differs": "{asked:asked}the {part} is {got:quote}, and without a stream {expected:quote}",
    "logprob_text": "{asked:asked}in {where} logprobs, token {id} reads {got:quote}, not {expected:quote}",
    "server_defaults": "a request that sets no sampling gets {settings:defaults}",
    "named_parser": "The server has --{flag} {name}.",
    "unforced": "The server could not be made to write these, so its parsers were not checked on "
    "them: {names}.",
    "defaults_unseen": "The server did not repeat its draws for one seed, so its sampling defaults were not "
    "checked. --serve knows them.",
}


def spell_asked(asked: tuple[str, int] | None) -> str:
    if asked is None:
        return ""
    name, chunk = asked
    return name + ", streamed" * bool(chunk) + f" {chunk} tokens at a time" * (chunk > 1) + ": "


def spell_quote(value: Any) -> str:
    return (
        f"{value[:LONGEST_QUOTE]!r}..."
        if isinstance(value, str) and len(value) > LONGEST_QUOTE
        else repr(value)
    )


def spell_defaults(settings: Sequence[tuple[str, float, float | None]]) -> str:
    parts = [
        f"{f'another {name}' if own is None else f'{name} {own:g}'} (the checkpoint's is {expected:g})"
        for name, expected, own in settings
    ]
    return " and ".join(parts) or "other values than the checkpoint's"
