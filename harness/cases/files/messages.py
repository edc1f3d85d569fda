"""The messages of a row. What a chat template may read in them is kept as it was written."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from harness.cases.files.values import TO_IGNORE, Reference, is_blank, names_media
from harness.core.errors import InputError

_SHAREGPT_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")}
_IN_PLACE_OF_TEXT = {"tool_calls", "function_call", "reasoning", "reasoning_content", "refusal"}
_CONTENT = {"prompt", "question", "text", "audio"}
_CONTENT |= {"image", "images", "image_url", "video", "videos", "video_url"}


class _Nested(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _usual_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {str(key).strip().lower(): value for key, value in data.items() if value is not None}
        has_no_text = "content" not in data and "value" not in data
        if has_no_text and _IN_PLACE_OF_TEXT & data.keys():
            data["content"] = []
        return data

    @model_validator(mode="after")
    def _nothing_lost(self) -> _Nested:
        for key, value in self.others.items():
            if key in _CONTENT or (key != "tool_calls" and names_media(value)):
                raise InputError(
                    f"The field {key!r} is not read here. Make it a part of 'content'. {TO_IGNORE}"
                )
            if key == "function_call":
                raise InputError("vLLM no longer reads 'function_call'. Give the call in 'tool_calls'.")
        return self

    @property
    def others(self) -> dict[str, Any]:
        extra = (self.model_extra or {}).items()
        return {key: value for key, value in extra if not key.startswith("_") and not is_blank(value)}


class Part(_Nested):
    type: Literal[
        "text", "input_text", "output_text", "image", "image_url", "input_image", "video", "video_url"
    ]
    text: str | None = None
    image: Reference | None = Field(None, validation_alias=AliasChoices("image_url", "image", "url", "path"))
    """An image part without one takes the next of the row's images."""
    video: Reference | None = Field(None, validation_alias=AliasChoices("video_url", "video"))

    @property
    def is_video(self) -> bool:
        return self.type.startswith("video")

    @model_validator(mode="before")
    @classmethod
    def _file_of_video(cls, data: Any) -> Any:
        """In a video part, `url` and `path` name the video."""
        if not (isinstance(data, dict) and str(data.get("type")).startswith("video")):
            return data
        return {"video" if key in ("url", "path") else key: value for key, value in data.items()}

    @model_validator(mode="after")
    def _fits_its_type(self) -> Part:
        if self.type.endswith("text") != (self.text is not None) or (self.text is not None and self.image):
            raise InputError("A text part needs 'text' and an image part has none. Give each its own part.")
        if self.image if self.is_video else self.video:
            raise InputError(
                f"A part of type {self.type!r} names another kind of file. Give each its own part."
            )
        return self


class Message(_Nested):
    role: Literal["system", "developer", "user", "assistant", "tool"] = Field(
        validation_alias=AliasChoices("role", "from")
    )
    content: list[Part] = Field(validation_alias=AliasChoices("content", "value"))

    @field_validator("role", mode="before")
    @classmethod
    def _usual_role(cls, value: Any) -> Any:
        role = str(value).strip().lower()
        return _SHAREGPT_ROLES.get(role, role)

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, value: Any) -> Any:
        parts = value if isinstance(value, list) else [value]
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]

    @model_validator(mode="after")
    def _calls_are_whole(self) -> Message:
        calls = self.others.get("tool_calls", [])
        if not (isinstance(calls, list) and all(map(_names_a_function, calls))):
            raise InputError(
                "'tool_calls' must be a list such as "
                '[{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}].'
            )
        return self


def _names_a_function(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function"), dict) and "name" in call["function"]
