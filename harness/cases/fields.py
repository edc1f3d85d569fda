"""The fields of a case file's row: the names that they go by, and the values that they take."""

from __future__ import annotations

import ast
import difflib
import json
import re
import warnings
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from harness.core.errors import InputError

CONTENT_FIELDS = frozenset({"prompt", "images", "messages", "audio"})

_NAMES = {
    "prompt": ("prompt", "prompts", "question", "text"),
    "images": ("image", "images", "image_path", "image_paths", "image_file", "image_url", "img", "file_name"),
    "messages": ("messages", "conversations", "conversation"),
    "audio": ("audio", "audio_path", "audio_file"),
    "system": ("system", "system_prompt"),
    "answer": ("answer",),
    "name": ("name",),
    "id": ("id", "custom_id", "question_id"),
    "stop": ("stop",),
    "max_tokens": ("max_tokens", "max_new_tokens", "max_completion_tokens"),
}
_FIELDS = {name.replace("_", ""): field for field, names in _NAMES.items() for name in names}
# Other tools put these into the request, so a case without them would not be the user's case.
_UNSUPPORTED = {"instruction", "input", "context", "history", "tools", "toolcalls", "video", "videos"}
_MEDIA = re.compile(
    r"^data:(image|audio|video)/|\.(jpe?g|png|webp|gif|tiff?|bmp|avif|heic|wav|flac|mp3|ogg|mp4)(\?\S*)?$",
    re.IGNORECASE,
)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_TO_IGNORE = "To have it ignored, start its name with _."


def field_of(key: str) -> str | None:
    """The field that a key or a column's heading stands for, whatever its case and spacing."""
    if key.startswith("_"):
        return None
    plain = _plain(key)
    return "images" if re.fullmatch(r"image\d{1,3}", plain) else _FIELDS.get(plain)


def _plain(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower()


def _is_blank(value: Any) -> bool:
    # pandas writes a missing value as NaN, which alone differs from itself.
    return value in (None, "", [], {}) or value != value


def _as_list(value: Any) -> Any:
    """One value, a list, or a list in a table's cell, written as JSON or as Python prints it."""
    if isinstance(value, str) and re.fullmatch(r"""\[\s*(["'{].*)?\]""", value, re.DOTALL):
        for parse in (json.loads, ast.literal_eval):
            try:
                with warnings.catch_warnings(action="ignore"):
                    return parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
        raise InputError(f'{value[:40]!r} is not a valid list. Write it as JSON, such as ["a", "b"].')
    return value if isinstance(value, list) else [value]


def _url(value: Any) -> Any:
    return value.get("url") or value.get("path") or value if isinstance(value, dict) else value


def _names_media(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_names_media, value))
    return isinstance(value, str) and bool(_MEDIA.search(value.strip("[]'\" ")))


def _check_unknown(key: str, value: Any) -> None:
    """Other fields are the user's own notes, unless they look like a part of the request."""
    if key.startswith("_") or _is_blank(value):
        return
    plain = _plain(key)
    if plain in _UNSUPPORTED:
        raise InputError(f"The field {key!r} is not supported. Move its text into 'prompt'. {_TO_IGNORE}")
    if _names_media(value):
        raise InputError(
            f"The unknown field {key!r} names a media file. Use the row's 'image' or 'audio'. {_TO_IGNORE}"
        )
    if not plain.endswith("id") and (close := difflib.get_close_matches(plain, _FIELDS, 1, 0.8)):
        meant = next(name for name in _NAMES[_FIELDS[close[0]]] if _plain(name) == close[0])
        raise InputError(f"Unknown field {key!r}. Did you mean {meant!r}? {_TO_IGNORE}")


Reference = Annotated[str, BeforeValidator(_url), Field(min_length=1)]


class _Nested(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {str(key).strip().lower(): value for key, value in data.items() if value is not None}

    @model_validator(mode="after")
    def _nothing_lost(self) -> _Nested:
        for key, value in (self.model_extra or {}).items():
            if field_of(key) in CONTENT_FIELDS and not _is_blank(value):
                raise InputError(f"The field {key!r} is not read here. Make it a part of 'content'.")
            _check_unknown(key, value)
        return self


class Part(_Nested):
    type: Literal["text", "input_text", "output_text", "image", "image_url", "input_image"]
    text: str | None = None
    image: Reference | None = Field(None, validation_alias=AliasChoices("image_url", "image", "url", "path"))
    """An image part without one takes the next of the row's images."""

    @model_validator(mode="after")
    def _fits_its_type(self) -> Part:
        if self.type.endswith("text") != (self.text is not None) or (self.text is not None and self.image):
            raise InputError("A text part needs 'text' and an image part has none. Give each its own part.")
        return self


class Message(_Nested):
    role: Literal["system", "user", "assistant"] = Field(validation_alias=AliasChoices("role", "from"))
    content: list[Part] = Field(validation_alias=AliasChoices("content", "value"))

    @field_validator("role", mode="before")
    @classmethod
    def _usual_role(cls, value: Any) -> Any:
        role = str(value).strip().lower()
        return _ROLES.get(role, role)

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, value: Any) -> Any:
        parts = value if isinstance(value, list) else [value]
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


class Row(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    prompt: str = ""
    system: str = ""
    answer: str = ""
    messages: Annotated[list[Message], BeforeValidator(_as_list)] = []
    images: list[Reference] = []
    audio: Reference | None = None
    name: str = ""
    id: str = ""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = []
    max_tokens: int | None = Field(None, gt=0)

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _as_number(cls, value: Any) -> Any:
        # Through text, so that a spreadsheet's 1.6E+01 counts and true does not.
        try:
            number = float(str(value))
        except ValueError:
            return str(value)
        return int(number) if number.is_integer() else number


def parse_row(data: Any) -> Row:
    if isinstance(data, str):
        data = {"prompt": data}
    if not isinstance(data, dict):
        raise InputError('A row must be a prompt or an object, such as {"prompt": "...", "image": "a.png"}.')
    if isinstance(data.get("body"), dict):  # A request in an OpenAI batch file.
        data = {key: value for key, value in data.items() if key != "body"} | data["body"]
    fields, keys = _gather(data)
    try:
        return Row.model_validate(fields)
    except ValidationError as error:
        raise InputError(_describe(error, keys)) from None


def _gather(data: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The row's values by field, and the key that the user gave each."""
    fields: dict[str, Any] = {}
    keys: dict[str, str] = {}
    notes = []
    # Sorted by number, so that image_2 comes after image_1 and before image_10.
    for key in sorted(data, key=lambda key: re.sub(r"\D", "", key).zfill(3)):
        field, value = field_of(key), data[key]
        if field is None:
            _check_unknown(key, value)
            if isinstance(value, str | list | dict) and value and not key.startswith("_"):
                notes.append(key)
            continue
        if _is_blank(value):
            keys.setdefault(field, key)
            continue
        if field == "images" and (field not in fields or key[-1].isdigit()):
            fields[field] = [*fields.get(field, []), *_as_list(value)]
        elif field in fields and field != "id":
            raise InputError(f"{keys[field]!r} and {key!r} are the same field. Keep one.")
        else:
            fields[field] = value
        keys[field] = key
    if notes and "prompt" not in keys and "messages" not in fields:
        raise InputError(
            f"The row has no 'prompt', 'messages' or 'conversations'. If {notes[0]!r} is the prompt, "
            f"rename it to 'prompt'. {_TO_IGNORE}"
        )
    return fields, keys


def _describe(error: ValidationError, keys: dict[str, str]) -> str:
    first = error.errors()[0]
    field, *inner = first["loc"]
    place = keys[str(field)] + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in inner)
    if first["type"] == "value_error":
        return f"{place}: {first['ctx']['error']}"
    if first["type"] == "missing":
        return f"{place} is missing. Add it."
    expected = "Input should be an object" if first["type"] == "model_type" else first["msg"]
    return f"{place} is {repr(first['input'])[:60]}. {expected}."
