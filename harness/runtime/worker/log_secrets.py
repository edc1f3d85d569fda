"""Hides a user's secrets in all that a worker prints. vLLM logs its arguments, and errors quote them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from harness.core.secrets import covered, keys_in_environment, places_of, secrets_in, spellings
from harness.core.secrets.patterns import secret_spans

_spelled: set[str] = set()


def keep_out_of_log(call: Mapping[str, Any]) -> None:
    """Learn the secrets of a call's arguments. Prompts, tools and schemas only speak of such things."""
    given = [call.get("arguments"), call.get("processor_args")]
    for request in call.get("requests") or ():
        given += [request.chat.get("chat_template_kwargs"), request.processor_args]
        given += [request.sampling.get("vllm_xargs")]
    _spelled.update(spellings({*secrets_in(given), *keys_in_environment()}, in_part=True))
    for stream in (sys.stdout, sys.stderr):
        # Logging's handlers already hold these objects, so they cannot be replaced by others.
        if "write" not in vars(stream):
            vars(stream)["write"] = partial(_write, stream.write)


def hidden(text: str) -> str:
    return covered(text, [*secret_spans(text), *places_of(_spelled, text)])


def _write(write: Callable[[str], int], text: str) -> int:
    write(hidden(text))
    return len(text)
