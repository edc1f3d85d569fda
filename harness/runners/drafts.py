"""The runners' recent outputs, as guesses that Transformers can confirm in one pass instead of generating.

Only tokens are kept. The logprobs always come from the model at hand, and a wrong guess is thrown away.
"""

from __future__ import annotations

from dataclasses import replace

from harness.trace import Request, Trace

KEPT = 1024
_drafts: dict[tuple[str, str], list[int]] = {}


def remember(model: str, request: Request, trace: Trace) -> None:
    _drafts[_key(model, request)] = list(trace.output_ids)
    if len(_drafts) > KEPT:
        del _drafts[next(iter(_drafts))]


def recall(model: str, request: Request) -> list[int] | None:
    return _drafts.get(_key(model, request))


def is_greedy(scored: Trace) -> bool:
    """Whether generating would have given these tokens: each is the best, and it ends where they do."""
    return (
        scored.stop not in (None, "unfinished")
        and scored.stop_at == len(scored.output_ids)
        and scored.logprobs.ids[:, 0].tolist() == scored.output_ids
    )


def _key(model: str, request: Request) -> tuple[str, str]:
    return model, replace(request, num_logprobs=0, num_prompt_logprobs=None, skip_special_tokens=True).key()
