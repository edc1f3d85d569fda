"""A request that generates or scores an answer, written back as a row of a case file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.cases.files.fields import parse_rows
from harness.cases.files.rows import cases_from_row
from harness.core.case import IMAGE_MARK, OWN_ANSWER, OWN_TOKENS
from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.request import Request
from harness.media.frames import is_frames


class NoRow(ValueError):
    def __init__(self, job: Job, reason: str) -> None:
        super().__init__(f"{job.name} cannot be written as a row of a case file: {reason}.")


def as_row(job: Job) -> dict[str, Any]:
    """The row that gives the job's request again, with the same model and options. Raises `NoRow`.

    It names the request's own media files. A row holds no schedule, so its case runs in a batch, and one
    that has answers gives a further job for each of them and for its last question.
    """
    request = job.request
    if reason := next(_obstacles(request), None):
        raise NoRow(job, reason)
    optional = {
        "audio": request.audio[0] if request.audio else None,
        "stop": request.stop,
        "stop_token_ids": request.generation.stop_token_ids,
        "add_special_tokens": request.add_special_tokens,
        "mm_processor_kwargs": request.processor_args,
    }
    body = {
        **_prompt(request),
        **request.chat,
        "max_tokens": request.max_tokens,
        "temperature": 0,
        **request.sampling,
        "skip_special_tokens": request.generation.skip_special_tokens,
        **{name: value for name, value in optional.items() if value not in (None, [], {})},
    }
    row = {"name": job.name, **({"url": "/v1/completions", "body": body} if "prompt" in body else body)}
    try:
        cases_from_row(parse_rows(row)[0], Path(), job.name)
    except InputError as error:
        raise NoRow(job, f"such a row is refused ({error})") from None
    return row


def _obstacles(request: Request) -> Iterator[str]:
    parts = [part for message in request.messages or () for part in message["content"]]
    text = "".join([request.prompt or "", *(part.get("text", "") for part in parts)])
    is_raw = request.messages is None
    scores_prompt = request.scoring.prompt_positions or request.generation.num_prompt_logprobs is not None
    # Reading such a row would put a placeholder before the prompt.
    is_unmarked = is_raw and request.images and text.count(IMAGE_MARK) != len(request.images)
    found = {
        "it is for a pooling model": request.pools,
        "it is a rollout": request.scoring.drawn_by is not None,
        "its prompt is padded to a length by the engine": request.length is not None,
        "its output is steered to certain tokens": request.generation.allowed_ids,
        "it scores the prompt's own tokens": scores_prompt,
        "it runs with another adapter than the first, or with none": request.adapter != 0,
        "it waits for an earlier answer of the candidate": OWN_ANSWER in text
        or OWN_TOKENS in (request.prompt_ids or ()),
        "it has several sounds": len(request.audio) > 1,
        "its video is a set of frames, and not a video file": any(map(is_frames, request.videos)),
        f"its raw prompt has no {IMAGE_MARK} mark for each image": is_unmarked,
        "its raw prompt has an empty answer": is_raw and request.scoring.answer == "",
    }
    return (reason for reason, applies in found.items() if applies)


def _prompt(request: Request) -> dict[str, Any]:
    if request.messages is None:
        given = {"prompt_token_ids": request.prompt_ids} if request.prompt_ids else {"prompt": request.prompt}
        beside = {"images": request.images, "videos": request.videos, "answer": request.scoring.answer}
        return given | {name: value for name, value in beside.items() if value}
    files = {"image": iter(request.images), "video": iter(request.videos)}

    def with_file(part: dict[str, Any]) -> dict[str, Any]:
        return {**part, part["type"]: next(files[part["type"]])} if part["type"] in files else part

    messages = [{**each, "content": list(map(with_file, each["content"]))} for each in request.messages]
    answer = (
        [] if request.scoring.answer is None else [{"role": "assistant", "content": request.scoring.answer}]
    )
    return {"messages": messages + answer}
