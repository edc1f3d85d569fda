"""The sentences about an engine under load, and about what a run covered."""

from __future__ import annotations

from harness.core.result import Coverage

IDLE = {
    "prefix caching": "no prompt was found in the cache",
    "chunked prefill": "no prompt was split across steps",
    "speculative decoding": "no draft was accepted",
}
COUNTED = {
    "cached_tokens": "cache hits",
    "split_prefills": "split prefills",
    "mixed_steps": "prefill beside decoding",
    "preemptions": "preemption",
    "aborted": "aborted requests",
    "accepted_drafts": "accepted drafts",
}

SENTENCES = {
    "only_traffic": "It shows only among other requests: alone and on cold caches, this case agrees.",
    "seeded_split": "A known fault may be the cause: on a CPU, vLLM 0.32.0 crashes when it splits the prompt "
    "of a request with a seed across steps. See seeded-split-prompt in docs/known-differences.md.",
    "drafts_lose_sampling": "A known fault may be the cause: on a CPU, vLLM 0.32.0 cannot sample rightly "
    "with speculative decoding on. See drafts-lose-sampling in docs/known-differences.md.",
    "idle_feature": "The candidate has {name} on, and it never ran, so agreement says nothing of it. Try "
    "another --seed, longer outputs or a larger max_model_len, or turn it off.",
    "not_invariant": "VLLM_BATCH_INVARIANT is set, and yet one request gave logprobs {gap:.2g} nats apart at "
    "token {position}, as {names[0]} and as {names[1]}",
    "samples_alike": "the samples of one request are not independent: {names[0]} and {names[1]} begin with "
    "the same {count} tokens, whose chance is 10^{power:.0f}",
}


def covered(coverage: Coverage) -> str:
    whole = f" of {coverage.context:,}" if coverage.context else ""
    parts = [f"prompts to {coverage.longest_prompt or 0:,}{whole} tokens"]
    parts += [f"batches to {coverage.largest_batch}"] if coverage.largest_batch else []
    return "; ".join([*parts, *(words for name, words in COUNTED.items() if getattr(coverage, name))])


def not_run(coverage: Coverage) -> list[str]:
    return [f"{name} is on, but {IDLE.get(name, 'it never ran')}." for name in coverage.not_run]
