"""Files of rollouts: token ids with the logprobs that were stored for them. They are read a row at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from harness.cases.files.form import Fields, Form, validated
from harness.cases.files.reader import Entry, read_rows
from harness.cases.files.rows import pictures_of
from harness.cases.files.selection import Selection
from harness.cases.files.settings import DRAWING, Sampling, settled
from harness.cases.files.values import Reference, as_list, from_cell, names_media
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
_IDS = ("prompt_token_ids", "completion_token_ids")
_LABELS = ("name", "logprobs_mode", *DRAWING)
_SHAPE = (
    'A row needs "prompt_token_ids", "completion_token_ids" and "logprobs", one for each completion token.'
)


def _meaning(field: str, key: str, row: dict[str, Any]) -> str | None:
    """Some trainers use the names of the ids for the text."""
    is_text = field in _IDS and isinstance(row[key], str) and not row[key].startswith("[")
    return None if is_text else field


_FORM = Form(
    names=_NAMES,
    meaning=_meaning,
    label="name",
    content=frozenset(_IDS),
    header="prompt_token_ids,completion_token_ids,logprobs",
    envelopes=("response", "body", "sampling_params"),
    envelope_wins=False,
    # The text of a prompt or a completion may end in a file's name.
    names_media=lambda value: isinstance(value, str) and " " not in value and names_media(value),
    media_remedy="Use 'images'.",
    holds="rollouts",
    max_bytes=math.inf,
)

Ids = Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(from_cell)]
Mask = Annotated[list[bool] | None, BeforeValidator(from_cell)]


@dataclass(frozen=True)
class Rollout:
    name: str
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
        listed = from_cell(data.get("logprob_token_ids")) or [None] * len(given)
        return {**data, "logprobs": list(map(_own_logprob, given, tokens, listed))}

    @model_validator(mode="after")
    def _masks_fit(self) -> _Row:
        start, count = len(self.prompt_token_ids), len(self.completion_token_ids)
        lengths = {"prompt": start, "completion": count, "tool": count, "attention": start + count}
        for name, length in lengths.items():
            if (mask := getattr(self, f"{name}_mask")) is not None and len(mask) != length:
                raise InputError(f"Its {name} mask has {len(mask)} entries for {length} tokens. Correct it.")
        return self


def read_rollouts(
    path: Path,
    defaults: dict[str, Any],
    tell: Callable[[str], None],
    selection: Selection | None = None,
    check: Callable[[Rollout], None] = lambda rollout: None,
) -> Iterator[Rollout]:
    """`defaults` is the sampling of a row that does not state its own.

    `check` raises InputError for a rollout that cannot run, which makes its row a bad one.
    """

    def checked(entry: Entry) -> Iterator[Rollout]:
        for rollout in _rollouts(defaults, entry):
            check(rollout)
            yield rollout

    if not path.is_file():
        shown = without_credentials(path)
        raise InputError(f"{shown} is not a file. Rollouts are read twice, so a pipe will not do either.")
    yield from read_rows(path, _FORM, checked, tell, selection)


def _rollouts(defaults: dict[str, Any], entry: Entry) -> Iterator[Rollout]:
    if not isinstance(entry.data, dict):
        raise InputError(f"The row is not an object. {_SHAPE}")
    rows = list(_single(entry.data))
    for number, (fields, keys, set_aside) in enumerate(rows, 1):
        entry.set_aside.extend(set_aside)
        row = validated(_Row, {**defaults, **fields}, keys)
        name = (row.name or entry.name) + f" #{number}" * (len(rows) > 1)
        yield _rollout(row, name, entry.folder)


def _single(data: dict[str, Any]) -> Iterator[Fields]:
    """The fields of each rollout of a row. A response or a batch holds several."""
    data = _FORM.unwrapped(data)
    for name in ("choices", "outputs"):
        if _is_list_of(dict, outputs := data.get(name, [])) and outputs:
            shared = {key: value for key, value in data.items() if key != name}
            for output in outputs:
                yield from _single({**shared, **{k: v for k, v in output.items() if v is not None}})
            return
    found = _FORM.gather(data)
    fields = found.values
    if missing := [name for name in (*_IDS, "logprobs") if name not in fields]:
        remedy = "A vLLM server gives them for return_token_ids and logprobs. For requests, use --cases."
        raise InputError(f"The row has no {missing[0]!r}. {_SHAPE} {remedy}")
    prompts, completions = (from_cell(fields[name]) for name in _IDS)
    if not (completions and _is_list_of(list, completions)):
        yield found
        return
    prompts = prompts if prompts and _is_list_of(list, prompts) else [prompts]
    columns = [
        name for name in fields if name.endswith(("_mask", "logprobs", "token_ids")) and name != _IDS[0]
    ]
    is_even = all(isinstance(fields[n], list) and len(fields[n]) == len(completions) for n in columns)
    if len(completions) % len(prompts) or "images" in fields or not is_even:
        raise InputError(
            "The batch's lists do not line up, or it has images. Put each rollout in its own row."
        )
    # These have one value for the batch, or one for each prompt or completion.
    spread = {name: fields[name] for name in _LABELS if isinstance(fields.get(name), list)}
    spread[_IDS[0]] = prompts
    if odd := [
        name for name, values in spread.items() if len(values) not in (len(prompts), len(completions))
    ]:
        raise InputError(
            f"{found.keys[odd[0]]!r} has {len(spread[odd[0]])} entries for {len(completions)} rollouts. Give "
            "one for each."
        )
    for at in range(len(completions)):
        own = {name: fields[name][at] for name in columns}
        own |= {name: values[at * len(values) // len(completions)] for name, values in spread.items()}
        yield found._replace(values={**fields, **own})


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _own_logprob(entry: Any, token: Any, listed: Any) -> Any:
    """From a number, or from the top k in one of the forms that vLLM and TRL give it."""
    if isinstance(entry, list):
        named = isinstance(listed, list) and token in listed[: len(entry)]
        entry = entry[listed.index(token)] if named else entry[0] if len(entry) == 1 else entry
    if isinstance(entry, dict):
        entry = entry.get(str(token), entry)
    entry = entry.get("logprob", entry) if isinstance(entry, dict) else entry
    return math.nan if entry is None else entry  # TRL stores null for NaN.


def _rollout(row: _Row, name: str, folder: Path) -> Rollout:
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
        name, prompt, tokens, logprobs, sampling, row.logprobs_mode, pictures_of(row.images, folder)
    )
