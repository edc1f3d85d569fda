"""Keeps small the logits that vLLM makes for a prompt's logprobs.

It makes a row of them for each prompt token of a step, though only the last few may be wanted. So a long
prompt is split across steps. Where it cannot be, the tokens after it are asked for one at a time.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from harness.core.request import MOST_LOGITS, Request
from harness.engines.vllm.worker import api, old
from harness.engines.vllm.worker.stepping import steps


def most_rows(llm: Any) -> int:
    return MOST_LOGITS // max(1, api.model_config(llm).get_vocab_size())


def can_go_by_token(llm: Any, request: Request) -> bool:
    """With no prefix cache, each token would cost the whole prompt again."""
    facts = api.engine_facts(llm)
    is_plain = not request.files and request.decoder_prompt is None and not old.IN_USE
    return is_plain and bool(facts.prefix_caching) and facts.logprobs_mode == "raw_logprobs"


def by_token(
    llm: Any, name: str, rendered: api.Rendered, lora: Any, prompt: list[int], tokens: list[int]
) -> Generator[None, None, list[Any]]:
    """Each token's logprobs, from a request in which only that token is allowed."""
    rows, most = [], api.model_config(llm).max_logprobs
    for at, token in enumerate(tokens):
        inputs = {**rendered.inputs, "prompt_token_ids": prompt + tokens[:at]}
        sampling = {"max_tokens": 1, "logprobs": most, "allowed_token_ids": [token]}
        api.add_request(llm, f"{name}+{at}", api.Rendered(inputs, inputs), lora, **sampling)
        for finished in steps.Stepper(llm).steps():
            rows += [row for output in finished for row in output.outputs[0].logprobs]
            yield None
    return rows
