"""Has a server score tokens after a long prompt, with no logits for the prompt itself.

Asked for prompt logprobs, vLLM holds a row of logits for each prompt token, in memory that it has not set
aside. That can end a server which others are using.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Sequence

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.request import MOST_LOGITS
from harness.engines.server.client import Client

NOT_FINITE = -9999.0
"""What the server sends for minus infinity."""


def is_large(tokens: int, checkpoint: Checkpoint) -> bool:
    return tokens * checkpoint.text_config.get("vocab_size", 0) > MOST_LOGITS


def score_by_token(
    client: Client, model: str, ids: list[int], places: Sequence[int], count: int
) -> list[dict[int, float]] | None:
    """A request for each place, in which only its token is allowed. They share the server's prefix cache.

    None if the server reports logprobs after that restriction, and not before.
    """
    rows = []
    body = {"model": model, "max_tokens": 1, "temperature": 0, "logprobs": max(2, count)}
    body |= {"return_tokens_as_token_ids": True, "cache_salt": uuid.uuid4().hex}
    for at in places:
        answer = client.call("/v1/completions", {**body, "prompt": ids[:at], "allowed_token_ids": [ids[at]]})
        [named] = answer["choices"][0]["logprobs"]["top_logprobs"]
        row = by_token_id(named)
        if ids[at] not in row or sum(map(math.isfinite, row.values())) < 2:
            return None
        rows.append(row)
    return rows


def by_token_id(named: dict[str, float | None]) -> dict[int, float]:
    return {int(name.removeprefix("token_id:")): finite(value) for name, value in named.items()}


def finite(value: float | None) -> float:
    return -math.inf if value is None or value <= NOT_FINITE else float(value)
