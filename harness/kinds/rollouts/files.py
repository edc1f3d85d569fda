"""Files of rollouts: token ids with the logprobs that were stored for them. They are read a row at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from harness.cases.files.records import BadLine, Record, read_records
from harness.cases.files.rows import pictures_of
from harness.cases.files.settings import DRAWING, Sampling, settled
from harness.cases.files.values import (
    Reference,
    as_list,
    describe,
    from_cell,
    is_blank,
    names_media,
    plain_name,
)
from harness.core.case import Picture
from harness.core.errors import InputError
from harness.core.secrets import without_credentials

_NAMES = {
    "prompt_token_ids": ("prompt_token_ids", "prompt_ids", "prompts"),
    "completion_token_ids": (
        "completion_token_ids",
        "completion_ids",
        "response_token_ids",
        "response_ids",
        "responses",
        "output_token_ids",
        "token_ids",
    ),
    "logprobs": (
        "logprobs",
        "sampling_per_token_logps",
        "rollout_log_probs",
        "rollout_logprobs",
        "response_logprobs",
        "completion_logprobs",
        "token_logprobs",
    ),
    "prompt_mask": ("prompt_mask",),
    "completion_mask": ("completion_mask", "response_mask"),
    "tool_mask": ("tool_mask", "env_mask"),
    "attention_mask": ("attention_mask",),
    "logprob_token_ids": ("logprob_token_ids",),
    "images": ("images", "image"),
    "name": ("name", "id", "custom_id", "request_id", "uid"),
    "logprobs_mode": ("logprobs_mode",),
    **{name: (name,) for name in Sampling.model_fields},
}
_FIELDS = {plain_name(name): field for field, names in _NAMES.items() for name in names}
_IDS = ("prompt_token_ids", "completion_token_ids")
_SHAPE = (
    'A row needs "prompt_token_ids", "completion_token_ids" and "logprobs", one for each completion token.'
)

Ids = Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(from_cell)]
Mask = Annotated[list[bool] | None, BeforeValidator(from_cell)]


@dataclass(frozen=True)
class Rollout:
    name: str
    place: str
    prompt_ids: list[int]
    tokens: list[int]
    logprobs: list[float | None]
    """None where a mask says that the model did not write the token."""
    sampling: dict[str, Any]
    logprobs_mode: str | None
    images: list[Picture]


class _Row(Sampling):
    model_config = ConfigDict(coerce_numbers_to_str=True, defer_build=True)

    prompt_token_ids: Ids
    completion_token_ids: Ids
    logprobs: list[float]
    prompt_mask: Mask = None
    completion_mask: Mask = None
    tool_mask: Mask = None
    attention_mask: Mask = None
    images: Annotated[list[Reference], BeforeValidator(as_list)] = []
    name: str = ""
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _plain_logprobs(cls, data: dict[str, Any]) -> dict[str, Any]:
        given, tokens = from_cell(data.get("logprobs")), from_cell(data.get("completion_token_ids"))
        if isinstance(given, dict):
            given = given.get("token_logprobs") or given.get("content")
        if not (isinstance(given, list) and isinstance(tokens, list)):
            return data
        if len(given) != len(tokens):
            raise InputError(
                f"It has {len(given)} logprobs for {len(tokens)} completion tokens. Store one for each "
                "completion token, and none for the prompt."
            )
        listed = data.get("logprob_token_ids") or [None] * len(given)
        return {**data, "logprobs": list(map(_own_logprob, given, tokens, listed))}

    @model_validator(mode="after")
    def _masks_fit(self) -> _Row:
        prompt, completion = len(self.prompt_token_ids), len(self.completion_token_ids)
        lengths = {
            "prompt": prompt,
            "completion": completion,
            "tool": completion,
            "attention": prompt + completion,
        }
        for name, length in lengths.items():
            if (mask := getattr(self, f"{name}_mask")) is not None and len(mask) != length:
                raise InputError(f"Its {name} mask has {len(mask)} entries for {length} tokens. Correct it.")
        return self


def read_rollouts(path: Path, defaults: dict[str, Any], tell: Callable[[str], None]) -> Iterator[Rollout]:
    """`defaults` is the sampling of a row that does not state its own."""
    unused: dict[str, None] = {}
    try:
        for line, data in _records(path, tell):
            place = f"{path}, line {line}"
            try:
                if not isinstance(data, dict):
                    raise InputError(f"The row is not an object. {_SHAPE}")
                rows = list(_single(data, unused))
                for number, (fields, keys) in enumerate(rows, 1):
                    suffix = f" #{number}" * (len(rows) > 1)
                    try:
                        row = _Row.model_validate({**defaults, **fields})
                    except ValidationError as error:
                        raise InputError(describe(error, keys)) from None
                    name = (row.name or f"{path.name}:{line}") + suffix
                    yield _rollout(row, name, place, path.absolute().parent)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
    except BadLine as error:
        raise InputError(f"{path}, line {error.line}: {error}") from None
    if unused:
        tell(f"These fields of {path.name} were set aside: {', '.join(unused)}.")


def _records(path: Path, tell: Callable[[str], None]) -> Iterator[Record]:
    """A large file of JSON Lines is streamed. Any other is read whole, in any form that a case file has."""
    if not path.is_file():
        shown = without_credentials(path)
        raise InputError(f"{shown} is not a file. Rollouts are read twice, so a pipe will not do either.")
    if path.suffix.lower() not in (".jsonl", ".ndjson") or path.stat().st_size < 2**20:
        yield from read_records(path, tell)
        return
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if text := line.strip("\ufeff \t\n"):
                    yield number, json.loads(text)
            except (ValueError, RecursionError) as error:
                raise BadLine(
                    number, f"Invalid JSON ({error}). Put one whole rollout on each line."
                ) from None


def _single(data: dict[str, Any], unused: dict[str, None]) -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
    """Each rollout of a row, as values by field and the key of each. A response or a batch holds several."""
    for wrapper in ("response", "body", "sampling_params"):
        if isinstance(inner := data.get(wrapper), dict):
            data = {**inner, **{key: value for key, value in data.items() if key != wrapper}}
    for name in ("choices", "outputs"):
        if (
            isinstance(outputs := data.get(name), list)
            and outputs
            and all(isinstance(o, dict) for o in outputs)
        ):
            shared = {key: value for key, value in data.items() if key != name}
            for output in outputs:
                yield from _single({**shared, **{k: v for k, v in output.items() if v is not None}}, unused)
            return
    fields, keys = _gather(data, unused)
    prompts, completions = (from_cell(fields[name]) for name in _IDS)
    if not (isinstance(completions, list) and all(isinstance(each, list) for each in completions)):
        yield fields, keys
        return
    prompts = (
        prompts if isinstance(prompts, list) and all(isinstance(p, list) for p in prompts) else [prompts]
    )
    columns = [
        name for name in fields if name.endswith(("_mask", "logprobs", "token_ids")) and name != _IDS[0]
    ]
    if (
        len(completions) % len(prompts)
        or "images" in fields
        or any(
            not isinstance(fields[name], list) or len(fields[name]) != len(completions) for name in columns
        )
    ):
        raise InputError(
            "The batch's lists do not line up, or it has images. Put each rollout in its own row."
        )
    for at in range(len(completions)):
        own = {name: fields[name][at] for name in columns}
        yield {**fields, **own, _IDS[0]: prompts[at * len(prompts) // len(completions)]}, keys


def _gather(data: dict[str, Any], unused: dict[str, None]) -> tuple[dict[str, Any], dict[str, str]]:
    fields: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for key, value in data.items():
        if key.startswith("_") or is_blank(value):
            continue
        field = _FIELDS.get(plain_name(key))
        if field in _IDS and isinstance(value, str) and not value.startswith("["):
            field = None  # Some trainers use the same names for the text.
        if field is None:
            if isinstance(value, str) and names_media(value) and " " not in value:
                raise InputError(f"The unknown field {key!r} names a media file. Use 'images'.")
            unused[key] = None
        elif field in fields and field != "name" and fields[field] != value:
            raise InputError(f"{keys[field]!r} and {key!r} are the same field. Keep one.")
        else:
            fields[field], keys[field] = value, key
    if missing := [name for name in (*_IDS, "logprobs") if name not in fields]:
        remedy = "A vLLM server gives them for return_token_ids and logprobs. For requests, use --cases."
        raise InputError(f"The row has no {missing[0]!r}. {_SHAPE} {remedy}")
    return fields, keys


def _own_logprob(entry: Any, token: Any, listed: Any) -> Any:
    """From a number, or from the top k in one of the forms that vLLM and TRL give it."""
    if isinstance(entry, list):
        named = isinstance(listed, list) and token in listed[: len(entry)]
        entry = entry[listed.index(token)] if named else entry[0] if len(entry) == 1 else entry
    if isinstance(entry, dict):
        entry = entry.get(str(token), entry)
    entry = entry.get("logprob", entry) if isinstance(entry, dict) else entry
    return math.nan if entry is None else entry  # TRL stores null for NaN.


def _rollout(row: _Row, name: str, place: str, folder: Path) -> Rollout:
    start, count = len(row.prompt_token_ids), len(row.completion_token_ids)
    attended = row.attention_mask or [True] * (start + count)
    real = zip(row.prompt_token_ids, row.prompt_mask or attended[:start], strict=True)
    masks = [mask for mask in (row.completion_mask, row.tool_mask, attended[start:]) if mask]
    logprobs = [value if all(kept) else None for value, *kept in zip(row.logprobs, *masks, strict=True)]
    while logprobs and logprobs[-1] is None:
        logprobs.pop()
    if not (prompt := [token for token, is_real in real if is_real]):
        raise InputError("Its mask leaves no prompt. Correct the mask.")
    if any(value is not None and value > 1e-3 for value in logprobs):
        raise InputError(
            "It has a logprob above 0, so these are logits, probabilities or losses, or padding with no "
            "mask. Store logprobs, with logprobs_mode raw_logprobs or processed_logprobs."
        )
    given = row.model_dump(mode="json", include=set(Sampling.model_fields), exclude_defaults=True)
    steering = [key for key in given if key.endswith(("_penalty", "_bias", "_words", "_outputs", "_ids"))]
    if steering and row.logprobs_mode != "raw_logprobs":
        raise InputError(
            f"It was drawn with {steering[0]}, which is not applied to rollouts. Store raw logprobs, and "
            'say so with "logprobs_mode": "raw_logprobs".'
        )
    sampling = settled({key: value for key, value in given.items() if key in DRAWING and key != "seed"})
    tokens = row.completion_token_ids[: len(logprobs)]
    return Rollout(
        name, place, prompt, tokens, logprobs, sampling, row.logprobs_mode, pictures_of(row.images, folder)
    )
