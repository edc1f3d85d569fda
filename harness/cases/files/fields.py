"""The fields of a case file's row. Each is applied, or refused with a reason, or named as set aside."""

from __future__ import annotations

import re
from string import ascii_uppercase
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, field_validator

from harness.cases.files.form import Form, validated
from harness.cases.files.formats.datasets import from_dataset
from harness.cases.files.formats.logs import out_of_log, route_of
from harness.cases.files.formats.responses import as_chat_request, is_responses_request
from harness.cases.files.messages import Message
from harness.cases.files.settings import REFUSED, Settings, Texts
from harness.cases.files.values import (
    TO_IGNORE,
    Reference,
    TokenIds,
    Whole,
    as_list,
    from_cell,
    is_blank,
    is_conversation,
    plain_name,
)
from harness.core.errors import InputError
from harness.core.secrets import without_credentials

_COMMON = {
    "prompt": ("prompt", "prompts", "question", "text"),
    "images": ("image", "images", "image_path", "image_paths", "image_file", "image_url", "img", "file_name"),
    "messages": ("messages", "conversations", "conversation"),
    "audio": ("audio", "audio_path", "audio_file"),
    "videos": ("video", "videos", "video_path", "video_paths", "video_file", "video_url"),
    "system": ("system", "system_prompt"),
    "answer": ("answer",),
    "name": ("name",),
    "id": ("id", "custom_id", "question_id"),
    "stop": ("stop", "stop_sequences"),
    "max_tokens": ("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens"),
}
_NAMES = {
    **_COMMON,
    **{name: (name,) for name in (*Settings.model_fields, "turns", "n", "history", "instruction")},
    "options": ("options", "choices"),
    "prompt_token_ids": ("prompt_token_ids", "prompt_ids"),
}
_OF_ROLLOUTS = {"completion_token_ids", "completion_ids", "response_ids", "rollout_log_probs"}


def _meaning(field: str, key: str, row: dict[str, Any]) -> str | None:
    """Beside a whole conversation, or as a count, these only describe the row."""
    describes = (field == "options" and _has_messages(row)) or (field == "turns" and str(row[key]).isdigit())
    return None if describes else field


FORM = Form(
    names=_NAMES,
    numbered={"image": "images"},
    meaning=_meaning,
    content=frozenset(
        {"prompt", "images", "messages", "audio", "videos", "turns", "prompt_token_ids", "instruction"}
    ),
    header="prompt,image",
    envelopes=("body", "extra_body", "sampling_params"),
    refused=REFUSED,
    idle=dict.fromkeys(REFUSED, ("false",)) | dict.fromkeys(("num_beams", "best_of"), ("false", "1")),
    media_remedy="Use 'image', 'audio' or 'video'.",
    # A short name such as `tools` or `seed` is close to too many words that datasets use for other things.
    often_misspelt=[
        n
        for field, names in _NAMES.items()
        for n in names
        if field in _COMMON or (len(n) > 10 and n != "instruction")
    ],
    # These say only what a response shows or held.
    never_misspelt=r".*(id|logprobs)|(return|logprob)tokenids|(prompt|completion|output)tokens",
)


class Row(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    prompt: str = ""
    prompt_token_ids: TokenIds = []
    system: str = ""
    answer: str = ""
    messages: Annotated[list[Message], BeforeValidator(as_list)] = []
    turns: Texts = []
    history: Annotated[list[tuple[str, str]], BeforeValidator(from_cell)] = []
    """Earlier questions, each with its answer."""
    options: dict[str, str] = {}
    """The choices of a multiple-choice question, by their labels."""
    images: list[Reference] = []
    image_numbers: list[int] = []
    """The numbers in the names of columns such as `image_3`."""
    audio: Reference | None = None
    videos: Annotated[list[Reference], BeforeValidator(as_list)] = []
    name: str = ""
    id: str = ""
    stop: Texts = []
    max_tokens: Annotated[Whole, Field(ge=0)] | None = None
    n: Annotated[Whole, Field(gt=0, le=1024)] = 1
    raw: bool = False
    scores_prompt: bool = False
    set_aside: list[str] = []
    notes: list[str] = []
    """See `Entry.notes`."""

    @field_validator("options", mode="before")
    @classmethod
    def _by_label(cls, value: Any) -> Any:
        if isinstance(value := from_cell(value), str):
            return {"": value}
        if isinstance(value, dict) and value.keys() == {"label", "text"}:
            return dict(zip(as_list(value["label"]), as_list(value["text"]), strict=True))
        if isinstance(value, list) and len(value) <= len(ascii_uppercase):
            return dict(zip(ascii_uppercase, value, strict=False))
        if isinstance(value, dict) and all(len(label) == 1 for label in value):
            return value
        raise InputError(f'Give a list of up to 26 choices, such as ["red", "blue"]. {TO_IGNORE}')


def parse_rows(data: Any, raw_prompts: bool = False) -> list[Row]:
    """One row, unless it is a completion request with a list of prompts."""
    if isinstance(data, str):
        data = {"prompt": data}
    if is_conversation(data):
        data = {"messages": data}
    if not isinstance(data, dict):
        raise InputError('A row must be a prompt or an object, such as {"prompt": "...", "image": "a.png"}.')
    data, unused = out_of_log(data, FORM)
    is_request = isinstance(data.get("body"), dict)
    data = FORM.unwrapped(data)
    if found := sorted(_OF_ROLLOUTS & data.keys()):
        raise InputError(
            f"The row has {found[0]!r}, so it is a rollout and not a request. Give the file as --rollouts."
        )
    route = route_of(data.pop("url", "")) if is_request or str(data.get("url")).startswith("/v1/") else ""
    notes: list[str] = []
    if route.endswith("/responses") or (not route and is_responses_request(data)):
        data = as_chat_request(data, unused)
    elif route and not route.endswith("/completions"):
        raise InputError(
            f"The route {without_credentials(route)!r} is not compared. Keep only requests for chat, "
            "completions and responses."
        )
    elif not route or "/chat/" in route:
        data = from_dataset(data, FORM, unused, notes)
    scoring = _scoring_keys(data)
    fields, keys = _fields({key: value for key, value in data.items() if key not in scoring})
    fields["scores_prompt"] = bool(scoring)
    if "instruction" in fields:
        raise InputError(
            f"A completion has no {keys['instruction']!r}. Move its text into 'prompt'. {TO_IGNORE}"
        )
    fields |= {"set_aside": [*fields["set_aside"], *unused], "notes": notes}
    is_completion = bool(route or is_request) and "/chat/" not in route and "messages" not in fields
    prompts: list[dict[str, Any]] = [{}]
    if isinstance(given := fields.get("prompt"), list) and (is_completion or _is_ids(given)):
        del fields["prompt"]
        prompts = [
            {"prompt_token_ids" if isinstance(p, list) else "prompt": p}
            for p in ([given] if _is_ids(given) else given)
        ]
        keys["prompt_token_ids"] = keys["prompt"]
    return [validated(Row, {**fields, **one, "raw": is_completion or raw_prompts}, keys) for one in prompts]


def _scoring_keys(data: dict[str, Any]) -> list[str]:
    """Those by which a request asks for the logprobs of its prompt."""
    given = {key for key in ("echo", "logprobs", "prompt_logprobs") if not is_blank(data.get(key))}
    given = {key for key in given if from_cell(data[key]) is not False}
    return [*given & {"prompt_logprobs"}, *["echo", "logprobs"] * ({"echo", "logprobs"} <= given)]


def _is_ids(prompt: list[Any]) -> bool:
    return all(isinstance(token, int) for token in prompt)


def _has_messages(data: dict[str, Any]) -> bool:
    return any(FORM.field_of(key) == "messages" and not is_blank(data[key]) for key in data)


def _fields(data: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The row's values by field, and the key of each. Choices and images may have a column each."""
    lettered = {key: data[key] for key in ascii_uppercase if not is_blank(data.get(key))}
    if list(lettered)[:2] == ["A", "B"] and not _has_messages(data):
        data = {key: value for key, value in data.items() if key not in lettered} | {"Options": lettered}
    numbers = {
        key: int(digits[0])
        for key in data
        if FORM.field_of(key) == "images" and (digits := re.search(r"\d+$", plain_name(key)))
    }
    fields, keys, set_aside = FORM.gather({key: data[key] for key in data if key not in numbers})
    fields |= {"set_aside": set_aside, "images": as_list(fields.get("images", [])), "image_numbers": []}
    for key in sorted(numbers, key=numbers.__getitem__):
        if not is_blank(data[key]):
            fields["images"], keys["images"] = [*fields["images"], *as_list(data[key])], key
            fields["image_numbers"].append(numbers[key])
    texts = [key for key in set_aside if isinstance(data[key], str | list | dict)]
    if texts and "prompt" not in keys and not {"messages", "turns", "prompt_token_ids"} & fields.keys():
        # The longest text is the likeliest prompt. A short one is more often a category or a label.
        likeliest = max(texts, key=lambda key: len(str(data[key])))
        raise InputError(
            f"The row has no 'prompt', 'messages' or 'conversations'. If {likeliest!r} is the prompt, "
            f"rename it to 'prompt'. {TO_IGNORE}"
        )
    return fields, keys
