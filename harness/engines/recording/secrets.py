"""A recording keeps no secret of its requests, and says which ones a replay needs again."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.cases.templates import template_variables
from harness.checkpoints.checkpoint import Checkpoint
from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.request import Request
from harness.core.secrets import hide, places_of, secrets_in, spellings
from harness.core.secrets.patterns import HIDDEN
from harness.core.trace import Trace
from harness.engines.base import Side

TEMPLATE_ARGUMENTS = "chat_template_kwargs"
_variables = lru_cache(8)(template_variables)


def without_secrets(request: Request) -> Request:
    """Only its free arguments can hold one. Its messages, tools and schemas are what is being checked."""

    def hidden_under(name: str, fields: dict[str, Any]) -> dict[str, Any]:
        return {**fields, name: hide(fields[name])} if name in fields else fields

    return replace(
        request.generating(sampling=hidden_under("vllm_xargs", request.sampling)),
        chat=hidden_under(TEMPLATE_ARGUMENTS, request.chat),
        processor_args=hide(request.processor_args),
    )


def secrets_of(jobs: Sequence[Job]) -> set[str]:
    requests = (job.request for job in jobs)
    given = [
        [r.chat.get(TEMPLATE_ARGUMENTS), r.sampling.get("vllm_xargs"), r.processor_args] for r in requests
    ]
    return set(secrets_in(given))


def refuse_printed(checkpoint: Checkpoint, traced: Sequence[tuple[Job, Trace]]) -> None:
    """A recording must keep each prompt's token ids, and anyone can decode those."""
    for job, trace in traced:
        for name, value in _read_by_template(job.request, checkpoint).items():
            if not (secrets := spellings(secrets_in({name: value}))) or not checkpoint.tokenizer:
                continue
            prompt = checkpoint.tokenizer.decode(trace.prompt_ids, skip_special_tokens=False)
            if any(places_of(secrets, prompt)):
                raise InputError(
                    f"Nothing was recorded. The chat template writes the secret in {name} into the prompt of "
                    f"{job.name}, whose tokens a recording keeps. Give a stand-in, of at most three letters."
                )


def refuse_hidden(path: Path, side: Side, jobs: Sequence[Job]) -> None:
    """The other side would be given the mark in place of the secret, and differ for that reason."""
    for name, flag in _lacking(side, jobs):
        raise InputError(
            f"{path} does not keep the secret in {name}, which these cases need. Give it again with {flag}, "
            "beside any options that chose the recording's cases."
        )


def _lacking(side: Side, jobs: Sequence[Job]) -> Iterator[tuple[str, str]]:
    for request in (job.request for job in jobs):
        for arguments, flag in (
            (_read_by_template(request, side.checkpoint), "--template-arg {}=VALUE"),
            (side.processor_args if request.files else {}, "--processor-arg {}=VALUE"),
            (request.processor_args if request.files else {}, "--cases"),
            (request.sampling.get("vllm_xargs") or {}, "--cases"),
        ):
            yield from ((k, flag.format(k)) for k, v in arguments.items() if HIDDEN in json.dumps(v))


def _read_by_template(request: Request, checkpoint: Checkpoint) -> dict[str, Any]:
    if not (given := request.chat.get(TEMPLATE_ARGUMENTS)):
        return {}
    read = _variables(request.chat.get("chat_template") or checkpoint.chat_templates)
    return {name: value for name, value in given.items() if name in read}
