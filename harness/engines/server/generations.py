"""From a server's answer to the traces of its choices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.request import Request
from harness.core.responses import REASONING_MARK, TAG, Response
from harness.core.trace import Logprobs, Trace
from harness.engines.server.responses import read_choice
from harness.engines.server.scoring import by_token_id


def read_generations(
    answer: Mapping[str, Any], request: Request, n: int, checkpoint: Checkpoint
) -> list[Trace]:
    numbers = [choice.get("index", at) for at, choice in enumerate(answer["choices"])]
    if sorted(numbers) != list(range(n)):
        return [Trace.failed(f"the server gave the choices {numbers} where n is {n}")]
    places = map(numbers.index, range(n))
    return [_trace(answer, at, request, checkpoint) for at in places]


def _may_be_parsed(request: Request, response: Response, checkpoint: Checkpoint) -> bool:
    """A server may have a parser for the marks that its template writes, even where no tool is on offer."""
    template = request.chat.get("chat_template") or checkpoint.chat_templates
    printed = checkpoint.tokenizer.decode(response.token_ids) if checkpoint.tokenizer else ""
    marks = [tag for tag in TAG.findall(printed) if tag in template]
    marks += [found[0] for found in REASONING_MARK.finditer(response.written)]
    lacks_mark = any(mark not in response.content for mark in marks)
    return bool(response.reasoning or response.calls or lacks_mark or "tools" in request.chat)


def _trace(answer: Mapping[str, Any], number: int, request: Request, checkpoint: Checkpoint) -> Trace:
    choice, response = answer["choices"][number], read_choice(answer, number, checkpoint)
    if "message" in choice:
        prompt_ids = answer["prompt_token_ids"]
        text = None if _may_be_parsed(request, response, checkpoint) else response.content
        entries = [[entry, *entry["top_logprobs"]] for entry in choice["logprobs"]["content"]]
        named = [{entry["token"]: entry["logprob"] for entry in row} for row in entries]
    else:
        prompt_ids, text = choice["prompt_token_ids"], choice["text"]
        named = choice["logprobs"]["top_logprobs"]
    rows = [by_token_id(row) for row in named]
    ids, stop = list(choice["token_ids"]), choice["finish_reason"]
    if len(rows) != len(ids) or stop not in ("stop", "length", "tool_calls"):
        return Trace.failed(
            f"the server gave {len(rows)} logprobs for {len(ids)} tokens, and ended with {stop!r}"
        )
    if stop != "length":
        stop = "stop string" if isinstance(choice.get("stop_reason"), str) else "end token"
    logprobs = Logprobs.from_rows(rows).best(request.num_logprobs, ids)
    logprobs = logprobs.without_masked() if request.reports_masked else logprobs
    trace = Trace(list(prompt_ids), output_ids=ids, logprobs=logprobs, stop=stop, stop_at=len(ids), text=text)
    return replace(trace, response=response)
