"""Rows of Alpaca, ShareGPT and BFCL, read as those who train or test on them do."""

from __future__ import annotations

import json
import re
from typing import Any

from harness.cases.files.form import Form
from harness.cases.files.values import TO_IGNORE, as_list, from_cell, is_blank, is_conversation, plain_name
from harness.core.case import OWN_ANSWER
from harness.core.errors import InputError

_CALLS = ("function_call", "tool_call")
_RESULTS = ("observation", "function_response", "tool_response")
_SCHEMA_TYPES = {
    **dict.fromkeys(("dict", "hashmap", "hashtable"), "object"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("int", "long", "short", "byte", "bigint"), "integer"),
    **dict.fromkeys(("array", "list", "tuple", "arraylist", "queue", "stack"), "array"),
    **dict.fromkeys(("string", "str", "char", "any"), "string"),
    **dict.fromkeys(("boolean", "bool"), "boolean"),
}
"""BFCL names types as Python, Java or JavaScript does. A tool names them as JSON Schema does."""


def from_dataset(row: dict[str, Any], form: Form, set_aside: list[str], notes: list[str]) -> dict[str, Any]:
    row = dict(row)
    _alpaca(row, form, set_aside)
    _asked_in_messages(row, form)
    _functions(row, notes)
    _sharegpt(row, form)
    return row


def _filled(row: dict[str, Any], *names: str) -> list[str]:
    return [k for k in row if plain_name(k) in names and not k.startswith("_") and not is_blank(row[k])]


def _keys_of(field: str, row: dict[str, Any], form: Form) -> list[str]:
    return [key for key in row if form.field_of(key) == field and not is_blank(row[key])]


def _alpaca(row: dict[str, Any], form: Form, set_aside: list[str]) -> None:
    if not any(form.field_of(key) == "instruction" for key in row):
        return
    instructions = _keys_of("instruction", row, form)
    # Alpaca's own `text` is the whole row again, in the prompt form of its first model.
    whole = [k for k in _filled(row, "text") if any(str(row[i]) in str(row[k]) for i in instructions)]
    others = [k for k in row if form.field_of(k) in ("prompt", "messages", "turns") and k not in whole]
    if given := [key for key in others if not is_blank(row[key])]:
        if instructions:
            raise InputError(f"The row has both {instructions[0]!r} and {given[0]!r}. Join them. {TO_IGNORE}")
        return
    parts = [*instructions, *_filled(row, "input", "context")]
    if odd := [key for key in parts if isinstance(row[key], list | dict)]:
        raise InputError(f"{odd[0]!r} is not text. Write it as the model is to read it.")
    set_aside += whole
    for key in (*whole, *others):
        del row[key]
    row["prompt"] = "\n".join([str(row.pop(key)) for key in parts])
    if (outputs := _filled(row, "output") or _filled(row, "response")) and not _keys_of("answer", row, form):
        row["answer"] = row.pop(outputs[0])


def _asked_in_messages(row: dict[str, Any], form: Form) -> None:
    """A prompt may be a conversation, or a list of turns of which the model is to answer each."""
    for key in _keys_of("prompt", row, form):
        given = row[key]
        if isinstance(given, str) and re.match(r"""\[\s*\[?\s*\{\s*["'](role|content)["']\s*:.*\]$""", given):
            given = from_cell(given)
        turns = [given] if is_conversation(given) else given
        if not (isinstance(turns, list) and any(map(is_conversation, turns))):
            continue
        if not all(map(is_conversation, turns)):
            raise InputError(f"A turn of {key!r} has no messages. Give it a question, or remove it.")
        if both := _keys_of("messages", row, form):
            raise InputError(f"The row has a conversation in both {key!r} and {both[0]!r}. Keep one.")
        del row[key]
        answer = {"role": "assistant", "content": OWN_ANSWER}
        row["messages"] = [message for turn in turns for message in (answer, *turn)][1:]


def _functions(row: dict[str, Any], notes: list[str]) -> None:
    functions = as_list(row.get("function") or [])
    if not (functions and all(isinstance(one, dict) and "name" in one for one in functions)):
        return
    if not is_blank(row.get("tools")):
        raise InputError("The row has both 'function' and 'tools'. Keep one.")
    del row["function"]
    typed = [{k: _as_schema(v) if k == "parameters" else v for k, v in one.items()} for one in functions]
    row["tools"] = [{"type": "function", "function": one} for one in typed]
    if typed != functions:
        notes.append("each 'function' became a tool, with types such as dict named as in JSON Schema.")


def _as_schema(described: Any) -> Any:
    if not isinstance(described, dict):
        return described
    schema = dict(described)
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = _SCHEMA_TYPES.get(kind.lower(), kind)
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {name: _as_schema(one) for name, one in schema["properties"].items()}
    return schema | {
        key: _as_schema(schema[key]) for key in ("items", "additionalProperties") if key in schema
    }


def _sharegpt(row: dict[str, Any], form: Form) -> None:
    """Its calls and their results are turns with roles of their own, and its tools are bare functions."""
    for key in _keys_of("messages", row, form):
        given = as_list(row[key])
        if not is_conversation(given):
            continue
        row[key] = _with_tool_calls(given)
        is_sharegpt = row[key] != given or "from" in given[0]
        if is_sharegpt and isinstance(tools := from_cell(row.get("tools")), list):
            row["tools"] = [
                {"type": "function", "function": tool}
                if isinstance(tool, dict) and "name" in tool and "type" not in tool
                else tool
                for tool in tools
            ]


def _with_tool_calls(given: list[dict[str, Any]]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    unanswered: list[str] = []
    count, previous = 0, ""
    for message in given:
        role = str(message.get("from") or message.get("role")).strip().lower()
        text = message.get("value", message.get("content"))
        rest = {k: v for k, v in message.items() if k not in ("from", "role", "value", "content")}
        if role in _CALLS:
            if previous not in _CALLS:
                messages.append({"role": "assistant", **rest, "tool_calls": []})
                unanswered = []
            for function in _called(text, role):
                count += 1
                unanswered.append(f"call{count:05}")  # Mistral's templates take only nine characters.
                messages[-1]["tool_calls"].append(
                    {"id": unanswered[-1], "type": "function", "function": function}
                )
        elif role in _RESULTS or (role == "tool" and unanswered):
            answered = {"tool_call_id": unanswered.pop(0)} if unanswered else {}
            messages.append({"role": "tool", "content": text, **answered, **rest})
        else:
            messages.append(message)
        previous = role
    return messages


def _called(text: Any, role: str) -> list[dict[str, Any]]:
    parsed = from_cell(text.strip() if isinstance(text, str) else text)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not (
        calls and all(isinstance(c, dict) and {"name"} <= c.keys() <= {"name", "arguments"} for c in calls)
    ):
        raise InputError(
            f'A {role!r} turn holds no call. Write {{"name": "f", "arguments": {{}}}}, or a list.'
        )
    given = [call.get("arguments", {}) for call in calls]
    texts = [one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in given]
    return [{"name": call["name"], "arguments": text} for call, text in zip(calls, texts, strict=True)]
