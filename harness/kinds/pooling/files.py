"""Users' cases for a pooling model: texts, pairs, and embedding, classify, score and rerank requests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from harness.cases.files.form import Form, validated
from harness.cases.files.formats.logs import out_of_log
from harness.cases.files.reader import Entry, read_rows
from harness.cases.files.selection import Selection
from harness.cases.files.values import Whole, as_list, plain_name
from harness.cases.files.write import NoRow
from harness.core.errors import InputError
from harness.core.job import Job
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
    "prompt_name": ("prompt_name", "input_type"),
}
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


def _meaning(field: str, key: str, row: dict[str, Any]) -> str:
    """Beside a query, a `text` is the document."""
    is_text = plain_name(key) in ("text", "texts")
    return "document" if is_text and {"query", "question"} & set(map(plain_name, row)) else field


_FORM = Form(
    names={
        **{name: (name,) for name in _Settings.model_fields},
        **{field: (*names, *_OF_REQUESTS.get(field, ())) for field, names in _OF_TABLES.items()},
    },
    meaning=_meaning,
    may_be_empty=_OF_REQUESTS,
    content=frozenset(_OF_REQUESTS),
    header="query,document",
    envelopes=("body", "extra_body"),
    refused=_REFUSED,
    idle={"max_tokens_per_query": ("0",), "max_tokens_per_doc": ("0",), "padding": ("do_not_pad",)},
    media_remedy=_REFUSED["image"],
    often_misspelt=list(_Settings.model_fields),
    closeness=0.85,
    has_pairs=True,
)
_REQUEST_KEYS = {"model", "url", *(name for names in _OF_REQUESTS.values() for name in names)}


def read_pooling_cases(
    path: str | Path,
    tell: Callable[[str], None],
    selection: Selection | None = None,
    check: Callable[[PoolingCase], object] = lambda case: None,
) -> list[PoolingCase]:
    """`check` raises InputError for a case that cannot run, which makes its row a bad one."""

    def checked(entry: Entry) -> Iterator[PoolingCase]:
        for case in _cases(entry):
            check(case)
            yield case

    return list(read_rows(path, _FORM, checked, tell, selection))


def as_row(job: Job, prompts: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The row that gives the job's request again, with the same model and options.

    A request with a prefix has a row only if `prompts`, the checkpoint's, has a name for it.
    """
    request = job.request
    row: dict[str, Any] = {"name": job.name}
    if request.pooling.document is None:
        row["input"] = request.prompt_ids or request.prompt
    else:
        row |= {"queries": request.prompt, "documents": request.pooling.document}
    settings = {**vars(request.pooling), "add_special_tokens": request.add_special_tokens}
    settings["task"] = settings["task"].replace("-", "_")
    if settings["prefix"] is not None:
        names = {text: name for name, text in (prompts or {}).items()}
        if settings["prefix"] not in names:
            raise NoRow(job, "its prefix is none of the checkpoint's named prompts")
        settings["prompt_name"] = names[settings["prefix"]]
    return row | {name: settings[name] for name in _Settings.model_fields if settings.get(name) is not None}


def _as_object(row: Any, set_aside: list[str]) -> dict[str, Any]:
    if isinstance(row, list) and len(row) == 2:
        return {"query": row[0], "document": row[1]}
    if not isinstance(row, str | dict):
        raise InputError('A row must be a text, a pair of texts or an object, such as {"input": "..."}.')
    if isinstance(row, str):
        return {"text": row}
    row, unused = out_of_log(row, _FORM)
    set_aside += unused
    return _FORM.unwrapped(row)


def _with_task(row: dict[str, Any]) -> dict[str, Any]:
    """A request's route stands for its task."""
    if not (route := str(row.get("url"))).startswith("/"):
        return row
    if (last := route.rstrip("/").rpartition("/")[2]) not in _ROUTES:
        raise InputError(f"The route {route!r} is not a pooling model's. Keep only {', '.join(_ROUTES)}.")
    return {"task": _ROUTES[last], **{key: row[key] for key in row if key not in ("url", "method")}}


def _cases(entry: Entry) -> Iterator[PoolingCase]:
    row = _as_object(entry.data, entry.set_aside)
    is_request = bool(_REQUEST_KEYS & row.keys()) and not entry.is_table
    fields, keys, set_aside = _FORM.gather(_with_task(row), entry.is_table)
    entry.set_aside.extend(set_aside)
    if "text" not in fields:
        raise InputError("The row has no text. Give it an 'input', or a 'query' and its 'documents'.")
    for field in _OF_REQUESTS:
        if entry.is_table and field in fields and plain_name(keys[field]).endswith("s"):
            fields[field] = as_list(fields[field])
    settings = validated(_Settings, fields, keys).model_dump(exclude_none=True)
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
    name = str(fields.get("name") or fields.get("id") or entry.name)
    for number, (text, document) in enumerate(zip(texts, documents, strict=True), 1):
        given: dict[str, Any] = {"text": text} if isinstance(text, str) else {"ids": tuple(text)}
        numbered = f"{name} [{number}]" if len(texts) > 1 else name
        yield PoolingCase(numbered, document=document, settings=settings, is_request=is_request, **given)


def _inputs(value: Any, key: str, takes_ids: bool = False) -> list[Any]:
    def is_ids(item: Any) -> bool:
        is_list = takes_ids and isinstance(item, list) and bool(item)
        return is_list and all(type(token) is int and token >= 0 for token in item)

    if value == []:
        raise InputError(f"{key} is empty. Give it a text, or remove the row.")
    items = value if isinstance(value, list) and not is_ids(value) else [value]
    if odd := [item for item in items if not isinstance(item, str) and not is_ids(item)]:
        wanted = "text or token ids" if takes_ids else "text"
        raise InputError(f"{key} holds {repr(odd[0])[:60]}. Give {wanted}, or a list of such.")
    return items
