"""Users' cases for a pooling model: texts, pairs, and vLLM's embedding, classify, score and rerank requests.

Each field is applied, or refused with a reason, or named as set aside.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from harness.cases.files.case_files import read_rows
from harness.cases.files.values import TO_IGNORE, Whole, as_list, describe, is_blank, names_media, plain_name
from harness.core.errors import InputError
from harness.kinds.pooling.suites import PoolingCase

_OF_REQUESTS = {
    "text": ("input", "queries", "text_1", "data_1"),
    "document": ("documents", "items", "text_2", "data_2"),
}
_OF_TABLES = {
    "text": ("prompt", "prompts", "text", "texts", "sentence", "question", "query", "sentence1", "premise"),
    "document": ("document", "passage", "passages", "text_pair", "sentence2", "hypothesis"),
    "name": ("name",),
    "id": ("id", "custom_id"),
    "prompt_name": ("input_type",),
}
_QUERIES = ("query", "question")
"""Beside one of these, a `text` is the document."""
_NO_CHAT = "Chat templates are not applied for a pooling model. Give the rendered text as 'input'."
_REFUSED = {
    **dict.fromkeys(("messages", "conversations", "chat_template", "chat_template_kwargs"), _NO_CHAT),
    **dict.fromkeys(("instruction", "system"), _NO_CHAT),
    **dict.fromkeys(
        ("max_tokens_per_query", "max_tokens_per_doc"),
        "The reference has no such limit. Shorten the texts, or use truncate_prompt_tokens.",
    ),
    **dict.fromkeys(
        ("temperature", "top_p", "top_k", "max_tokens", "stop", "logprobs"),
        "A pooling model generates nothing.",
    ),
    **dict.fromkeys(("image", "images", "audio", "video", "mm_processor_kwargs"), "Only text is compared."),
    "normalize": "vLLM has removed it. Use use_activation.",
    "padding": "vLLM attends to its padding and the reference does not.",
}
_ROUTES = {
    "embeddings": "embed",
    "classify": "classify",
    "score": "score",
    "rerank": "score",
    "pooling": None,
}


class _Settings(BaseModel):
    truncate_prompt_tokens: Annotated[Whole, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    dimensions: Annotated[Whole, Field(gt=0)] | None = None
    prompt_name: str | None = None
    task: Literal["embed", "classify", "score", "token_embed", "token_classify"] | None = None


_FIELDS = {
    **{plain_name(name): name for name in _Settings.model_fields},
    **{
        plain_name(n): field
        for table in (_OF_TABLES, _OF_REQUESTS)
        for field, ns in table.items()
        for n in ns
    },
}
_REQUEST_KEYS = {"model", "url", *(name for names in _OF_REQUESTS.values() for name in names)}


def read_pooling_cases(path: str | Path, tell: Callable[[str], None]) -> list[PoolingCase]:
    path, unused = Path(path).expanduser(), {}
    cases: list[PoolingCase] = []
    for place, line, row in read_rows(path, tell, _column):
        try:
            fields, keys, set_aside = _gather(row, is_table=path.suffix.lower() in (".csv", ".tsv"))
            cases += _cases(fields, keys, f"{path.name}:{line}")
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        unused.update(dict.fromkeys(set_aside))
    if unused:
        tell(f"These fields of {path.name} were set aside, and reached neither side: {', '.join(unused)}.")
    return cases


def _column(heading: str) -> str | None:
    """As the reader of tables knows fields, by which it finds the header."""
    field = None if heading.startswith("_") else _FIELDS.get(plain_name(heading))
    return "prompt" if field in ("text", "document") else field


def _gather(row: Any, is_table: bool) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    """The row's values by field, the key that the user gave each, and the keys that stand for none."""
    if isinstance(row, list) and len(row) == 2:
        row = {"query": row[0], "document": row[1]}
    row = {"text": row} if isinstance(row, str) else row
    if not isinstance(row, dict):
        raise InputError('A row must be a text, a pair of texts or an object, such as {"input": "..."}.')
    row = dict(row)
    for name in ("body", "extra_body"):
        row |= row.pop(name) if isinstance(row.get(name), dict) else {}
    fields: dict[str, Any] = {"is_request": bool(_REQUEST_KEYS & row.keys()) and not is_table}
    keys: dict[str, str] = {}
    set_aside = []
    if str(row.get("url")).startswith("/"):
        route = row.pop("url")
        if (last := route.rstrip("/").rpartition("/")[2]) not in _ROUTES:
            raise InputError(f"The route {route!r} is not a pooling model's. Keep only {', '.join(_ROUTES)}.")
        row = {"task": _ROUTES[last], **row}
        row.pop("method", None)
    has_query = any(plain_name(key) in _QUERIES for key in row)
    for key, value in row.items():
        if key.startswith("_"):
            continue
        field = _FIELDS.get(plain := plain_name(key))
        if has_query and plain in ("text", "texts"):
            field = "document"
        if field in _OF_REQUESTS and value == []:
            raise InputError(f"{key} is empty. Give it a text, or remove the row.")
        # In JSON an empty text is an input like any other. In a table it is a blank cell.
        if is_blank(value) and not (field in _OF_REQUESTS and value == "" and not is_table):
            continue
        if field is None:
            _check_unknown(key, value)
            set_aside.append(key)
        elif field in fields and field != "id":
            raise InputError(f"{keys[field]!r} and {key!r} are the same field. Keep one.")
        else:
            is_listed = is_table and field in _OF_REQUESTS and plain.endswith("s")
            fields[field], keys[field] = as_list(value) if is_listed else value, key
    return fields, keys, set_aside


def _check_unknown(key: str, value: Any) -> None:
    plain = plain_name(key)
    refused = next((reason for name, reason in _REFUSED.items() if plain_name(name) == plain), None)
    is_idle = (plain.startswith("maxtokensper") and str(value) == "0") or value == "do_not_pad"
    if (refused and not is_idle) or names_media(value):
        raise InputError(f"The field {key!r} is not supported. {refused or _REFUSED['image']} {TO_IGNORE}")
    if close := difflib.get_close_matches(key.lower(), list(_Settings.model_fields), 1, 0.85):
        raise InputError(f"Unknown field {key!r}. Did you mean {close[0]!r}? {TO_IGNORE}")


def _cases(fields: dict[str, Any], keys: dict[str, str], place: str) -> Iterator[PoolingCase]:
    if "text" not in fields:
        raise InputError("The row has no text. Give it an 'input', or a 'query' and its 'documents'.")
    try:
        settings = _Settings.model_validate(fields).model_dump(exclude_none=True)
    except ValidationError as error:
        raise InputError(describe(error, keys)) from None
    if settings.get("truncate_prompt_tokens") == 0:
        raise InputError(
            "A truncate_prompt_tokens of 0 leaves nothing. Give more, or -1 for the model's limit."
        )
    has_pairs = "document" in fields
    texts = _inputs(fields["text"], keys["text"], takes_ids=not has_pairs)
    documents = _inputs(fields["document"], keys["document"]) if has_pairs else [None] * len(texts)
    texts *= len(documents) if len(texts) == 1 else 1
    if len(texts) != len(documents):
        raise InputError(
            f"There are {len(texts)} queries and {len(documents)} documents. Give one, or one each."
        )
    name = str(fields.get("name") or fields.get("id") or place)
    for number, (text, document) in enumerate(zip(texts, documents, strict=True), 1):
        given: dict[str, Any] = {"text": text} if isinstance(text, str) else {"ids": tuple(text)}
        numbered = f"{name} [{number}]" if len(texts) > 1 else name
        yield PoolingCase(
            numbered, document=document, settings=settings, is_request=fields["is_request"], **given
        )


def _inputs(value: Any, key: str, takes_ids: bool = False) -> list[Any]:
    def is_ids(item: Any) -> bool:
        return (
            takes_ids
            and isinstance(item, list)
            and bool(item)
            and all(type(t) is int and t >= 0 for t in item)
        )

    items = value if isinstance(value, list) and not is_ids(value) else [value]
    if odd := [item for item in items if not isinstance(item, str) and not is_ids(item)]:
        wanted = "text or token ids" if takes_ids else "text"
        raise InputError(f"{key} holds {repr(odd[0])[:60]}. Give {wanted}, or a list of such.")
    return items
