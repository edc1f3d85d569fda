"""What vLLM is asked for a request, and the trace that its output makes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from harness.core.request import Request
from harness.core.trace import Logprobs, Trace
from harness.engines.vllm.worker import api


@dataclass
class Pending:
    index: int
    request: Request
    trace: Trace
    media: list[dict[str, Any]]
    scored: list[int] | None
    n: int = 1


def sampling_for(llm: Any, pending: Pending) -> dict[str, Any]:
    request = pending.request
    if pending.scored:
        # vLLM cannot be asked about given tokens, so it is asked for as many as it will give.
        most = api.model_config(llm).max_logprobs
        return {"max_tokens": 1, "logprobs": most, "prompt_logprobs": most}
    if request.scoring.prompt_positions:
        return {"max_tokens": 1, "prompt_logprobs": request.num_logprobs}
    return {
        "max_tokens": request.max_tokens,
        "logprobs": request.num_logprobs,
        "prompt_logprobs": request.generation.num_prompt_logprobs,
        "stop": request.stop,
        "stop_token_ids": request.generation.stop_token_ids,
        "allowed_token_ids": request.generation.allowed_ids or None,
        "skip_special_tokens": request.generation.skip_special_tokens,
        "spaces_between_special_tokens": request.generation.skip_special_tokens,
        "n": pending.n,
        **request.sampling,
    }


def finished_items(pending: Pending, trace: Trace, output: Any) -> list[tuple[Any, ...]]:
    """Its index with each trace. Where it has several samples, each has its number too."""
    numbers = sorted(completion.index for completion in output.outputs)
    if numbers != list(range(pending.n)):
        return [(pending.index, Trace.failed(f"vLLM gave the samples {numbers} where n is {pending.n}"))]
    return [
        (pending.index, _finished_trace(pending, trace, output, one), *[one.index] * (pending.n > 1))
        for one in output.outputs
    ]


def _finished_trace(pending: Pending, trace: Trace, output: Any, completion: Any) -> Trace:
    # What the engine says that it ran, in case anything after the renderer changed it.
    ran = list(output.prompt_token_ids)
    rows, prompt_rows = rows_of(completion.logprobs), rows_of(output.prompt_logprobs)
    if pending.request.scoring.prompt_positions:
        places = pending.request.scoring.places(len(ran))
        own = [ran[at] for at in places if at < len(ran)]
        chosen = Logprobs.from_rows([prompt_rows[at] for at in places if at < len(prompt_rows)])
        given = output.prompt_logprobs or []
        entries = (given[at].get(ran[at]) for at in places if at < len(given))
        texts = [(entry and entry.decoded_token) or "" for entry in entries]
        trace = replace(trace, stop="answer", stop_at=len(own), token_texts=texts)
        return replace(trace, prompt_ids=ran, output_ids=own, logprobs=chosen)
    if tokens := pending.scored:
        trace = replace(trace, prompt_ids=ran[: len(ran) - len(tokens) + 1])
        return scored_trace(pending, trace, [*prompt_rows, *rows][-len(tokens) :])
    stop, logprobs = completion.finish_reason, Logprobs.from_rows(rows)
    if stop == "stop":
        stop = "stop string" if isinstance(completion.stop_reason, str) else "end token"
    elif stop != "length":
        return Trace.failed(f"vLLM ended the request with the reason {stop!r}")
    return replace(
        trace,
        prompt_ids=ran,
        output_ids=list(completion.token_ids),
        logprobs=logprobs.without_masked() if pending.request.reports_masked else logprobs,
        prompt_logprobs=Logprobs.from_rows(prompt_rows) if prompt_rows else None,
        stop=stop,
        stop_at=len(completion.token_ids),
        text=completion.text,
    )


def scored_trace(pending: Pending, trace: Trace, rows: list[dict[int, float]]) -> Trace:
    tokens, stop = pending.scored or [], None if pending.request.scoring.answer is None else "answer"
    return replace(
        trace, output_ids=tokens, logprobs=Logprobs.from_rows(rows), stop=stop, stop_at=len(tokens)
    )


def rows_of(positions: Any) -> list[dict[int, float]]:
    return [{token: entry.logprob for token, entry in (row or {}).items()} for row in positions or []]
