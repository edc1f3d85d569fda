"""What vLLM did in each step, read off the counts that its scheduler keeps for each request."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness.engines.vllm.worker import api, old

NAMES = (
    "largest_batch",
    "cached_tokens",
    "split_prefills",
    "mixed_steps",
    "preemptions",
    "aborted",
    "drafts",
    "accepted_drafts",
)


class Tally:
    def __init__(self, llm: Any) -> None:
        self._scheduler = None if old.IN_USE else api.scheduler(llm)
        self.counts: Counter[str] = Counter()
        self._split: set[str] = set()

    @contextmanager
    def step(self) -> Iterator[None]:
        requests = self._scheduler.requests.values() if self._scheduler else ()
        before = [
            (r, r.num_computed_tokens, r.num_output_tokens, len(r.spec_token_ids), r.num_preemptions)
            for r in requests
        ]
        yield
        reading, decoding, counts = 0, 0, self.counts
        for request, computed, written, drafted, preempted in before:
            counts["preemptions"] += request.num_preemptions - preempted
            counts["accepted_drafts"] += max(0, request.num_output_tokens - written - 1)
            if request.num_computed_tokens <= computed:
                continue
            if computed < request.num_prompt_tokens:
                reading += 1
            else:
                decoding += 1
                counts["drafts"] += drafted
            if request.num_computed_tokens < request.num_prompt_tokens:
                self._split.add(request.request_id)
        counts["largest_batch"] = max(counts["largest_batch"], reading + decoding)
        counts["mixed_steps"] += bool(reading and decoding)
        counts["split_prefills"] = len(self._split)

    def finish(self, output: Any) -> None:
        self.counts["cached_tokens"] += output.num_cached_tokens or 0

    def report(self) -> dict[str, int]:
        return {name: self.counts[name] for name in NAMES} if self._scheduler else {}
