"""A gateway's log, in which each request is wrapped in a record of who sent it and what came back."""

from __future__ import annotations

import re
from typing import Any

from harness.cases.files.form import Form
from harness.cases.files.values import from_cell, is_blank, plain_name

_WRAPPERS = re.compile(
    r"(proxyserver|http|raw)?req(uest)?(body|data|json|payload)?|body|payload|params|kwargs|input"
)
_ROUTES = ("url", "path", "route", "endpoint", "uri", "requestpath", "requesturl", "requesturi")
_IDS = ("id", "customid", "requestid")
_PROMPTS = {"messages", "prompt", "input"}


def route_of(url: object) -> str:
    """The path alone, since a URL's host and query may hold a key."""
    return re.sub(r"(?s)^(\w+ +)?(\w+://[^/]*)?|[?#].*", "", str(url)).rstrip("/")


def out_of_log(row: dict[str, Any], form: Form) -> tuple[dict[str, Any], list[str]]:
    """The request as a batch file's row, and the keys of the record around it. Other rows are unchanged."""
    if isinstance(row.get("body"), dict):
        return row, []
    # Beside a request, a `text` is the log's own message.
    layers = _layers({key: value for key, value in row.items() if key != "text"}, form)
    if len(layers) < 2:
        return row, []
    found: dict[str, Any] = {"body": layers.pop()[1]}
    unused = ["text"] * (not is_blank(row.get("text")))
    for wrapper, layer in layers:
        for key, value in layer.items():
            plain = plain_name(key)
            if key == wrapper or key.startswith("_") or is_blank(value):
                continue
            if plain in _ROUTES and (route := route_of(value)).startswith("/"):
                found["url"] = route
            elif plain in _IDS and isinstance(value, str | int) and "id" not in found:
                found["id"] = value
            else:
                unused.append(key)
    return found, unused


def _asks(row: dict[str, Any], form: Form) -> bool:
    """Whether it has a prompt of its own."""
    return any(
        (key in _PROMPTS or form.field_of(key) in form.content)
        and not is_blank(value)
        and not (key == "input" and isinstance(value, dict))
        for key, value in row.items()
    )


def _layers(row: dict[str, Any], form: Form) -> list[tuple[str, dict[str, Any]]]:
    """From the record in to the request, each with the key of the next. Empty if it holds no request."""
    if _asks(row, form):
        return [("", row)]
    for key, value in row.items():
        if not key.startswith("_") and _WRAPPERS.fullmatch(plain_name(key)):
            inner = from_cell(value)
            if isinstance(inner, dict) and (layers := _layers(inner, form)):
                return [(key, row), *layers]
    return []
