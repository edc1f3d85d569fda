"""The fields of a case file's row. Each is applied, or refused with a reason, or named as set aside."""

from __future__ import annotations

import difflib
import re
from string import ascii_uppercase
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from harness.cases.files.messages import Message
from harness.cases.files.settings import REFUSED, Settings, Texts
from harness.cases.files.values import (
    TO_IGNORE,
    Reference,
    TokenIds,
    Whole,
    as_list,
    describe,
    from_cell,
    is_blank,
    names_media,
    plain_name,
)
from harness.core.errors import InputError
from harness.core.secrets import without_credentials

CONTENT_FIELDS = frozenset({"prompt", "images", "messages", "audio", "videos", "turns", "prompt_token_ids"})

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
    **{name: (name,) for name in (*Settings.model_fields, "turns", "n")},
    "options": ("options", "choices"),
    "prompt_token_ids": ("prompt_token_ids", "prompt_ids"),
}
_FIELDS = {plain_name(name): field for field, names in _NAMES.items() for name in names}
# A short name such as `tools` or `seed` is close to too many words that datasets use for other things.
_OFTEN_MISSPELT = {
    plain_name(name): name
    for field, names in _NAMES.items()
    for name in names
    if field in _COMMON or len(name) > 10
}
_REFUSED = {plain_name(name): reason for name, reason in REFUSED.items()}
_NESTED = ("body", "extra_body", "sampling_params")
_OF_THE_RESPONSE = {"returntokenids", "logprobtokenids", "prompttokens", "completiontokens", "outputtokens"}
"""These are close to a field's name, and say only what a response shows or held."""
_OF_ROLLOUTS = {"completion_token_ids", "completion_ids", "response_ids", "rollout_log_probs"}


class Row(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    prompt: str = ""
    prompt_token_ids: TokenIds = []
    system: str = ""
    answer: str = ""
    messages: Annotated[list[Message], BeforeValidator(as_list)] = []
    turns: Texts = []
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
    max_tokens: Annotated[Whole, Field(gt=0)] | None = None
    n: Annotated[Whole, Field(gt=0, le=1024)] = 1
    raw: bool = False
    set_aside: list[str] = []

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


def field_of(key: str) -> str | None:
    """The field that a key or a column's heading stands for, whatever its case and spacing."""
    if key.startswith("_"):
        return None
    plain = plain_name(key)
    return "images" if re.fullmatch(r"image\d{1,3}", plain) else _FIELDS.get(plain)


def parse_rows(data: Any, raw_prompts: bool = False) -> list[Row]:
    """One row, unless it is a completion request with a list of prompts."""
    if isinstance(data, str):
        data = {"prompt": data}
    if not isinstance(data, dict):
        raise InputError('A row must be a prompt or an object, such as {"prompt": "...", "image": "a.png"}.')
    is_request = isinstance(data.get("body"), dict)
    data = _flattened(data)
    _refuse_rollouts(data)
    route = str(data.pop("url", "")) if is_request or str(data.get("url")).startswith("/v1/") else ""
    if route and not route.rstrip("/").endswith("/completions"):
        raise InputError(
            f"The route {without_credentials(route)!r} is not compared. Keep only chat and completion "
            "requests."
        )
    fields, keys = _gather(data)
    is_completion = bool(route or is_request) and "/chat/" not in route and "messages" not in fields
    prompts: list[dict[str, Any]] = [{}]
    if isinstance(given := fields.get("prompt"), list) and (is_completion or _is_ids(given)):
        del fields["prompt"]
        prompts = [
            {"prompt_token_ids" if isinstance(p, list) else "prompt": p}
            for p in ([given] if _is_ids(given) else given)
        ]
        keys["prompt_token_ids"] = keys["prompt"]
    try:
        return [Row.model_validate({**fields, **one, "raw": is_completion or raw_prompts}) for one in prompts]
    except ValidationError as error:
        raise InputError(describe(error, keys)) from None


def _is_ids(prompt: list[Any]) -> bool:
    return all(isinstance(token, int) for token in prompt)


def _flattened(data: dict[str, Any]) -> dict[str, Any]:
    """A batch file keeps its request under `body`, and clients keep vLLM's own fields under other names."""
    data = dict(data)
    for name in _NESTED:
        if isinstance(data.get(name), dict):
            data |= data.pop(name)
    return data


def _refuse_rollouts(data: dict[str, Any]) -> None:
    if found := sorted(_OF_ROLLOUTS & data.keys()):
        raise InputError(
            f"The row has {found[0]!r}, so it is a rollout and not a request. Give the file as --rollouts."
        )


def _gather(data: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The row's values by field, and the key that the user gave each."""
    fields: dict[str, Any] = {"set_aside": [], "image_numbers": []}
    keys: dict[str, str] = {}
    has_messages = any(field_of(key) == "messages" and not is_blank(data[key]) for key in data)
    lettered = {key: data[key] for key in ascii_uppercase if not is_blank(data.get(key))}
    if list(lettered)[:2] == ["A", "B"] and not has_messages:
        data = {key: value for key, value in data.items() if key not in lettered} | {"Options": lettered}
    # Sorted by number, so that image_2 comes after image_1 and before image_10.
    for key in sorted(data, key=lambda key: re.sub(r"\D", "", key).zfill(3)):
        field, value = field_of(key), data[key]
        # Beside a whole conversation, or as a count, these only describe the row.
        if (field == "options" and has_messages) or (field == "turns" and str(value).isdigit()):
            field = None
        if is_blank(value):
            keys.setdefault(field or "", key)
        elif field is None:
            if not key.startswith("_"):
                _check_unknown(key, value)
                fields["set_aside"].append(key)
        elif field == "images" and (field not in fields or key[-1].isdigit()):
            fields[field], keys[field] = [*fields.get(field, []), *as_list(value)], key
            fields["image_numbers"] += map(int, re.findall(r"\d+$", key))
        elif field in fields and field != "id":
            raise InputError(f"{keys[field]!r} and {key!r} are the same field. Keep one.")
        else:
            fields[field], keys[field] = value, key
    texts = [key for key in fields["set_aside"] if isinstance(data[key], str | list | dict)]
    if texts and "prompt" not in keys and not {"messages", "turns", "prompt_token_ids"} & fields.keys():
        # The longest text is the likeliest prompt. A short one is more often a category or a label.
        likeliest = max(texts, key=lambda key: len(str(data[key])))
        raise InputError(
            f"The row has no 'prompt', 'messages' or 'conversations'. If {likeliest!r} is the prompt, "
            f"rename it to 'prompt'. {TO_IGNORE}"
        )
    return fields, keys


def _check_unknown(key: str, value: Any) -> None:
    """Other fields are the user's own notes, unless they look like a part of the request."""
    plain = plain_name(key)
    is_idle = str(value).lower() in (("false", "1") if plain in ("numbeams", "bestof") else ("false",))
    if plain in _REFUSED and not is_idle:
        raise InputError(f"The field {key!r} is not supported. {_REFUSED[plain]} {TO_IGNORE}")
    if names_media(value):
        raise InputError(
            f"The unknown field {key!r} names a media file. Use 'image', 'audio' or 'video'. {TO_IGNORE}"
        )
    is_known = plain.endswith(("id", "logprobs")) or plain in _REFUSED or plain in _OF_THE_RESPONSE
    if not is_known and (close := difflib.get_close_matches(plain, _OFTEN_MISSPELT, 1, 0.8)):
        raise InputError(f"Unknown field {key!r}. Did you mean {_OFTEN_MISSPELT[close[0]]!r}? {TO_IGNORE}")
