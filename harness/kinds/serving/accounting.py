"""Whether one response accounts for what the model wrote."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from harness.core.responses import REASONING_MARK, TAG, Call, Response, Script, ServingEvidence
from harness.core.result import Remark

_CALL_START = re.compile(r"\s*(<|\[|\{|```)")


def faults(
    response: Response, text: str | None, serving: ServingEvidence, has_tools: bool
) -> Iterator[Remark]:
    """`text` is the output as the reference reads it, if a parser may have taken it apart."""
    if response.usage != response.sizes and (response.usage or response.chunk):
        yield Remark("response_usage", {"got": response.usage, "expected": response.sizes})
    if response.finish == "tool_calls" and not response.calls:
        yield Remark("response_finish", {"got": response.finish, "expected": "stop"})
    marks = REASONING_MARK.findall(response.prompt_end + response.written)
    if response.reasoning.strip() and serving.answers_plainly and not marks:
        yield Remark("answer_as_reasoning", {"got": response.reasoning, "content": response.content})
    for call in response.calls if response.finish != "length" and response.written else ():
        if (given := arguments_of(call)) is None and _has_object(response.written):
            yield Remark("response_arguments", {"name": call.name, "got": call.arguments})
        elif strays := [
            word for word in [call.name, *_words(given)] if word not in _spelled(response.written)
        ]:
            yield Remark("response_invented", {"name": call.name, "got": strays[0]})
    if text is not None and _is_well_marked(response) and (lost := _lost(response, text, serving, has_tools)):
        yield lost


def script_faults(response: Response, script: Script, is_parsed: bool) -> Iterator[Remark]:
    """Space at the ends of a part belongs to the template."""
    wanted = {"reasoning": script.reasoning, "content": script.content}
    got = {"reasoning": response.reasoning.strip(), "content": response.content.strip()}
    if not (is_parsed or script.is_parsed or response.reasoning) and REASONING_MARK.search(script.text):
        # With no reasoning parser, it is all content.
        wanted = {"content": "".join((script.reasoning + script.content).split())}
        got = {"content": "".join(REASONING_MARK.sub("", response.content).split())}
    calls = [[(call.name, _typed(arguments_of(call))) for call in side.calls] for side in (script, response)]
    if calls[0] != calls[1]:
        yield Remark(
            "response_part", {"part": "tool calls", "expected": _shown(script), "got": _shown(response)}
        )
    for part, expected in wanted.items():
        if got[part] != expected:
            facts = {"part": part, "expected": getattr(script, part), "got": getattr(response, part)}
            yield Remark("response_part", facts)
    if response.finish != (finish := "tool_calls" if script.calls else "stop"):
        yield Remark("response_finish", {"got": response.finish, "expected": finish})


def cut_faults(response: Response) -> Iterator[Remark]:
    """A parser may give the call as far as it goes, or nothing. But a broken one must not pass as whole."""
    if response.finish != "length" and any(arguments_of(call) is None for call in response.calls):
        yield Remark("response_finish", {"got": response.finish, "expected": "length"})


def stream_faults(stream: Response, whole: Response) -> Iterator[Remark]:
    """Under rounding the model may go another way in a stream. Fewer of the same tokens are none."""
    shared = min(len(stream.token_ids), len(whole.token_ids))
    if stream.token_ids[:shared] != whole.token_ids[:shared]:
        return
    is_parsed = bool(whole.reasoning or whole.calls or stream.reasoning or stream.calls)
    for part in ("content", "reasoning", "finish"):
        got, expected = ((getattr(side, part) or "").rstrip("\ufffd") for side in (stream, whole))
        if (got.strip() != expected.strip()) if is_parsed else got != expected:
            name = part.replace("finish", "finish reason")
            yield Remark("stream_differs", {"part": name, "got": got, "expected": expected})
    if len(stream.logprobs) != len(stream.token_ids) and whole.logprobs:
        facts = {"part": "number of logprobs", "got": len(stream.logprobs), "expected": len(whole.logprobs)}
        yield Remark("stream_differs", facts)


def spelling_faults(response: Response, pieces: Mapping[int, str]) -> Iterator[Remark]:
    """A prompt's first token may lack the space that its tokenizer put before it."""
    for one in (one for one in response.spellings if one.token in pieces):
        own, where = pieces[one.token], "a prompt's" if one.in_prompt else "an output's"
        if one.text not in (own, own.lstrip(" ") if one.is_first else own):
            yield Remark("logprob_text", {"where": where, "id": one.token, "got": one.text, "expected": own})
        elif one.data is not None and one.data != list(one.text.encode()):
            facts = {"where": where, "id": one.token, "got": one.data, "expected": [*own.encode()]}
            yield Remark("logprob_text", facts)


def arguments_of(call: Call) -> dict[str, Any] | None:
    with suppress(ValueError):
        return found if isinstance(found := json.loads(call.arguments or "{}"), dict) else None
    return None


def _typed(arguments: Any) -> str:
    """In Python, `1 == True`."""
    return json.dumps(arguments, sort_keys=True)


def _shown(side: Script | Response) -> str:
    found = ((call.name, arguments_of(call), call.arguments) for call in side.calls)
    return "; ".join(
        name + (raw if given is None else json.dumps(given, ensure_ascii=False)) for name, given, raw in found
    )


def _has_object(written: str) -> bool:
    """Whether the model wrote valid JSON from its first brace on. If not, the parser is not to blame."""
    with suppress(ValueError):
        return bool(json.JSONDecoder().raw_decode(written, written.index("{")))
    return "{" not in written


def _words(value: Any) -> Iterator[str]:
    """The plain words of the strings in some arguments, which no escape can have changed."""
    if isinstance(value, dict | list):
        yield from (
            word for item in (value.values() if isinstance(value, dict) else value) for word in _words(item)
        )
    elif isinstance(value, str):
        yield from re.findall(r"[A-Za-z0-9]+", value)


def _spelled(written: str) -> str:
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda found: chr(int(found[1], 16)), written)


def _is_well_marked(response: Response) -> bool:
    """Nothing says what a parser should make of marks in the wrong places."""
    marks = [*REASONING_MARK.finditer(response.written)]
    is_open = bool(REASONING_MARK.search(response.prompt_end))
    if not marks or is_open:
        return len(marks) < 2
    is_closing = ["/" in mark[0] or "end" in mark[0].lower() for mark in marks]
    return is_closing in ([False], [False, True]) and not response.written[: marks[0].start()].strip()


def _lost(response: Response, text: str, serving: ServingEvidence, has_tools: bool) -> Remark | None:
    """The parts are in the text, in order. What lies around them is the template's own, or a call."""
    rest = _bare(text)
    around: list[str] = []
    for part in ("reasoning", "content"):
        own = _bare(getattr(response, part)).strip()
        before, found, after = rest.partition(own) if own else ("", "", rest)
        if own and not found:
            # Text on both sides of a call is joined.
            is_joined = response.calls and all(word in rest for word in own.split())
            facts = {"part": part, "got": own, "expected": text}
            return None if is_joined else Remark("response_altered", facts)
        around, rest = [*around, before], after
    # A parser may drop a call that was not asked for, or that was cut short.
    tags = (tag for tag in TAG.findall(response.written) if not REASONING_MARK.match(tag))
    may_be_call = (has_tools and _CALL_START.match(rest)) or any(
        has_tools or t in serving.template for t in tags
    )
    if response.calls or may_be_call:
        return None
    is_parsed = bool(response.reasoning or REASONING_MARK.search(response.written))
    words = re.findall(r"\w+|[^\w\s]", REASONING_MARK.sub(" ", " ".join([*around, rest])))
    if any(not is_parsed or word not in serving.template for word in words):
        return Remark("response_lost", {"got": response.reasoning + response.content, "expected": text})
    return None


def _bare(text: str) -> str:
    """A tool parser has special tokens printed, which the reference leaves out."""
    return TAG.sub("", text).replace("\ufffd", "")
