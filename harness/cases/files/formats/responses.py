"""A request to /v1/responses, as the chat request that vLLM's server makes of it."""

from __future__ import annotations

from typing import Any

from harness.cases.files.values import is_blank
from harness.core.errors import InputError

_STORED = "It names what only its server had stored. Give the whole conversation in 'input'."
_REFUSED = {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _STORED),
    **dict.fromkeys(("previous_input_messages", "messages"), "Give the whole conversation in 'input'."),
}
_OF_AN_ITEM = ("type", "id", "status")


def is_responses_request(row: dict[str, Any]) -> bool:
    """For a row with no route. A bare `input` may as well be a text to embed."""
    given = row.get("input")
    if is_blank(given) or {"instruction", "messages", "prompt"} & row.keys():
        return False
    has_items = isinstance(given, list) and isinstance(given[0], dict)
    return has_items or bool({"instructions", "max_output_tokens", "previous_response_id"} & row.keys())


def as_chat_request(request: dict[str, Any], set_aside: list[str]) -> dict[str, Any]:
    row = {key: value for key, value in request.items() if not is_blank(value)}
    if refused := [key for key in _REFUSED if key in row]:
        raise InputError(f"The field {refused[0]!r} is not supported. {_REFUSED[refused[0]]}")
    if row.pop("truncation", "disabled") != "disabled":
        raise InputError("The field 'truncation' is not supported. Remove it, and shorten a long input.")
    items = row.pop("input", None)
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not _are_objects(items):
        raise InputError("A request to /v1/responses needs an 'input': a text, or a list of items.")
    row["messages"] = (
        [{"role": "system", "content": row.pop("instructions")}] if "instructions" in row else []
    )
    for item in items:
        _add(item, row["messages"], set_aside)
    last = items[-1]
    is_unfinished = last.get("status") in ("in_progress", "incomplete")
    if is_unfinished and last.get("type", "message") in ("message", "reasoning"):
        row["continue_final_message"] = True
    if effort := _inner(row, "reasoning", "effort", set_aside):
        row["reasoning_effort"] = effort
    if form := _inner(row, "text", "format", set_aside):
        is_schema = isinstance(form, dict) and form.get("type") == "json_schema"
        row["response_format"] = _nested(form) if is_schema else form
    if "tools" in row:
        if not (_are_objects(row["tools"]) and all(tool.get("type") == "function" for tool in row["tools"])):
            raise InputError("Only tools of the type 'function' are compared. Remove the others.")
        row["tools"] = list(map(_nested, row["tools"]))
    if isinstance(row.get("tool_choice"), dict):
        row["tool_choice"] = _nested(row["tool_choice"])
    return row


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """A chat request keeps the details under the name of their type."""
    kind = str(flat.get("type"))
    return flat if kind in flat else {"type": kind, kind: {k: v for k, v in flat.items() if k != "type"}}


def _inner(row: dict[str, Any], key: str, wanted: str, set_aside: list[str]) -> Any:
    outer = row.pop(key, {})
    if not isinstance(outer, dict):
        raise InputError(f"In a request to /v1/responses, {key!r} must be an object with {wanted!r}.")
    set_aside += [f"{key}.{name}" for name in outer if name != wanted and not is_blank(outer[name])]
    return outer.get(wanted)


def _add(item: dict[str, Any], messages: list[dict[str, Any]], set_aside: list[str]) -> None:
    kind = item.get("type") or "message"
    if kind == "function_call":
        if item.get("namespace") or not all(
            isinstance(item.get(k), str) for k in ("call_id", "name", "arguments")
        ):
            raise InputError(
                "A function_call needs 'call_id', 'name' and 'arguments' as text, and no 'namespace'."
            )
        function = {"name": item["name"], "arguments": item["arguments"]}
        call = {"id": item["call_id"], "type": "function", "function": function}
        _assistant(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
    elif kind == "reasoning":
        if item.get("encrypted_content"):
            raise InputError("vLLM cannot read a reasoning item's 'encrypted_content'. Remove it.")
        text = _first_text(item.get("content") or item.get("summary") or "", set_aside)
        _assistant(messages, "reasoning")["reasoning"] = text
    elif kind != "message":
        raise InputError(f"An input item of the type {kind!r} is not compared. Remove it.")
    elif item.get("role") == "assistant":
        text = _first_text(item.get("content"), set_aside)
        set_aside += [k for k in item if k not in (*_OF_AN_ITEM, "role", "content") and not is_blank(item[k])]
        _assistant(messages, "content")["content"] = text
    else:
        messages.append({key: value for key, value in item.items() if key not in _OF_AN_ITEM})


def _assistant(messages: list[dict[str, Any]], lacking: str = "") -> dict[str, Any]:
    """Reasoning, text and calls that follow one another are one turn, until one of the first two repeats."""
    if not messages or messages[-1].get("role") != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _first_text(content: Any, set_aside: list[str]) -> str:
    """vLLM reads no more of an assistant's item."""
    if isinstance(content, str):
        return content
    if not (content and _are_objects(content) and isinstance(content[0].get("text"), str)):
        raise InputError("An assistant's item in 'input' has no text. Add it, or remove the item.")
    set_aside += ["an assistant's parts after the first"] * (len(content) > 1)
    return content[0]["text"]
