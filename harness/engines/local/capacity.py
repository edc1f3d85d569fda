"""How large an engine has to be for its requests."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

from harness.core.job import BATCH_SIZE
from harness.core.request import Request

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
SMALLEST_CONTEXT = 4096
ROOMY_VIDEOS = 2
TEMPLATE_TOKENS = 32
GIB = 1 << 30


@dataclass(frozen=True)
class Capacity:
    """The least values are roomy, so that most tests can share one start."""

    context: int = SMALLEST_CONTEXT
    images: int = 4
    logprobs: int = 20
    sequences: int = 16
    kv_factor: int = 1
    videos: int = 0
    """With none, vLLM does not size itself for video."""
    longest: int = 0
    """The most tokens that a request is expected to have, with its output."""

    def covering(self, requests: Sequence[Request], tokenizer: Any = None) -> Capacity:
        """An image's tokens are known only once it is processed. The engine asks for more if need be.

        With no `tokenizer` each byte counts as a token, which is quick and never too few.
        """
        found, sequences = [astuple(self)], BATCH_SIZE if len(requests) > self.sequences else 1
        for request in requests:
            second = request.pooling.document if request.pools else request.scoring.answer
            text = json.dumps([request.messages, request.prompt, request.chat, second], ensure_ascii=False)
            data = text.encode(errors="replace")
            count = len(tokenizer.encode(data.decode())) + TEMPLATE_TOKENS if tokenizer else len(data)
            total = max(count, len(request.prompt_ids or ()), request.length or 0) + request.max_tokens
            logprobs = max(request.num_logprobs, request.generation.num_prompt_logprobs or 0)
            videos = max(ROOMY_VIDEOS, len(request.videos)) if request.videos else 0
            found.append((round_up(total), len(request.images), logprobs, sequences, 1, videos, total))
        return Capacity(*map(max, zip(*found, strict=True)))


def round_up(tokens: int) -> int:
    return (tokens // SMALLEST_CONTEXT + 1) * SMALLEST_CONTEXT
