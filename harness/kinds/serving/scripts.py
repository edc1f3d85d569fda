"""Answers, reasoning and tool calls as the chat template writes them, and how a server is made to write one.

A grammar forces the text. But vLLM holds a grammar back until its reasoning parser has seen the reasoning
end. So there the reasoning is one token between its marks, in an order that biases and a penalty force.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from harness.core.responses import REASONING_MARK, Call, Script
from harness.core.trace import common_length
from harness.engines.base import Session

QUESTION = {"role": "user", "content": "When is high tide in Brest?"}
ANSWER = 'At 14:05, "à Brest".\n\n  - low: 1 < 2 m'
REMARK = "Let me look."
THOUGHT = "The table has it."
PARAMETERS = {
    "port": {"type": "string", "description": "Its name."},
    "days": {"type": "integer", "description": "How many."},
    "low": {"type": "boolean", "description": "Low tides too."},
    "hours": {"type": "array", "items": {"type": "integer"}, "description": "Which."},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"The next {name}.",
            "parameters": {"type": "object", "properties": PARAMETERS, "required": ["port"]},
        },
    }
    for name in ("high_tide", "ferry")
]
CALLS = [
    Call("high_tide", json.dumps({"port": "Île de Sein, {29}", "days": 12, "low": True, "hours": [6, 18]})),
    Call("ferry", json.dumps({"port": "007"})),
]
PRELUDE_BIASES = (60, 80, 100)
"""For the closing mark, the reasoning, and the opening mark. A token that has been used falls to 0."""
MARK_BIAS = 30
UNUSED_WORDS = ("Zq", "Q", "X", "%", "~")


@dataclass(frozen=True)
class Scene:
    name: str
    body: dict[str, Any]
    prompt_ids: list[int]
    script: Script


class Playwright:
    def __init__(self, server: Session) -> None:
        self._server, checkpoint = server, server.side.checkpoint
        self._tokenizer = checkpoint.tokenizer
        ends = {*checkpoint.end_tokens, *checkpoint.tokenizer_end_tokens}
        self._ends = [checkpoint.token_text(token) for token in ends]
        self._added = {t.content: at for at, t in self._tokenizer.get_added_tokens_decoder().items()}

    def scenes(self) -> Iterator[Scene]:
        """Those that the template can write."""
        plain, offered = {"messages": [QUESTION]}, {"messages": [QUESTION], "tools": TOOLS}
        result = {"role": "tool", "content": "14:05", "tool_call_id": _call_id(0)}
        answered = offered | {"messages": [QUESTION, _message(Script("", calls=CALLS[1:])), result]}
        unthinking = plain | {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}
        wanted: dict[str, tuple[dict[str, Any], Script]] = {
            "an answer": (plain, Script("", ANSWER)),
            "reasoning and an answer": (plain, Script("", ANSWER, THOUGHT)),
            "an answer with thinking off": (unthinking, Script("", ANSWER)),
            "an answer with tools on offer": (offered, Script("", REMARK)),
            "a tool call": (offered, Script("", calls=CALLS[:1])),
            "two tool calls": (offered, Script("", calls=CALLS)),
            "a remark and a tool call": (offered, Script("", REMARK, calls=CALLS[1:])),
            "reasoning and a tool call": (offered, Script("", reasoning=THOUGHT, calls=CALLS[1:])),
            "an answer after a tool's result": (answered, Script("", REMARK)),
            "reasoning after a tool's result": (answered, Script("", REMARK, THOUGHT)),
        }
        found: set[tuple[str, str]] = set()
        for name, (body, parts) in wanted.items():
            prompt_ids = self._server.render({**body, "add_generation_prompt": True})
            prompt = self._text(prompt_ids)
            is_offered = "tools" not in body or CALLS[0].name in prompt
            script = self._written(body, prompt, parts) if prompt_ids and is_offered else None
            if script and (prompt, script.text) not in found:
                found.add((prompt, script.text))
                yield Scene(name, body, prompt_ids, script)

    def forcings(self, scene: Scene) -> Iterator[tuple[Script, dict[str, Any]]]:
        """Each way to force it, with what the model then writes. Speculative decoding refuses biases."""
        script = scene.script
        yield script, self._grammar(script.text) | {"logit_bias": self._whole_marks(script.text)}
        yield script, self._grammar(script.text)
        marks = [*REASONING_MARK.finditer(script.text)][:2]
        ids = [self._added.get(mark[0]) for mark in marks]
        words = (self._tokenizer.encode(word, add_special_tokens=False).ids for word in UNUSED_WORDS)
        word = next((token for tokens in words for token in tokens if token not in scene.prompt_ids), None)
        if not marks or None in ids or word is None:
            return
        order, rest = [*ids[:-1], word, ids[-1]], script.text[marks[-1].end() :]
        biases = self._whole_marks(rest) | dict(zip(order[::-1], PRELUDE_BIASES, strict=False))
        thought, prelude = self._text([word]).strip(), self._text([*scene.prompt_ids[-1:], *order])
        text = prelude.removeprefix(self._text(scene.prompt_ids[-1:])) + rest
        forced = replace(script, text=text, reasoning=thought, is_parsed=True)
        yield forced, self._grammar(rest) | {"logit_bias": biases, "repetition_penalty": 1e4}

    def _written(self, body: dict[str, Any], prompt: str, parts: Script) -> Script | None:
        turn = {**body, "messages": [*body["messages"], _message(parts)], "add_generation_prompt": False}
        whole = self._text(self._server.render(turn))
        shared = prompt[: common_length(prompt, whole)]
        shared = shared[: shared.rfind("<")] if shared != prompt and shared.endswith("<") else shared
        text, opening = whole[len(shared) :], prompt[len(shared) :].strip()
        if opening:
            # The prompt opens the reasoning, which the template leaves out of a finished turn.
            closing = opening.replace("<", "</", 1)
            if not (REASONING_MARK.fullmatch(opening) and closing in self._added):
                return None
            parts, text = replace(parts, reasoning=THOUGHT), THOUGHT + closing + text
        text = text[: min((text.index(end) for end in self._ends if end in text), default=len(text))]
        is_whole = all(
            part in text for part in (parts.content, parts.reasoning, *(c.name for c in parts.calls))
        )
        return replace(parts, text=text) if is_whole else None

    def _grammar(self, text: str) -> dict[str, Any]:
        return {"structured_outputs": {"choice": [text]}, "max_tokens": len(text.encode()) + 8}

    def _whole_marks(self, text: str) -> dict[Any, int]:
        """Biases by which an added token is written as itself, and is not spelled out."""
        marks = [mark for mark in self._added if mark in text and mark.strip()]
        starts = (self._tokenizer.token_to_id(mark[:end]) for mark in marks for end in range(1, len(mark)))
        return {token: -100 for token in starts if token is not None} | {
            self._added[m]: MARK_BIAS for m in marks
        }

    def _text(self, ids: list[Any]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


def _message(parts: Script) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": parts.content}
    if parts.reasoning:
        message |= dict.fromkeys(("reasoning", "reasoning_content"), parts.reasoning)
    calls = [{"id": _call_id(n), "type": "function", "function": vars(c)} for n, c in enumerate(parts.calls)]
    return message | ({"tool_calls": calls} if calls else {})


def _call_id(number: int) -> str:
    """Mistral's templates take only ids of nine characters."""
    return f"call{number:05}"
