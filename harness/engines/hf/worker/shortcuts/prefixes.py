"""Scores prompts that share a long prefix with one pass over it.

The longest runs whole, as any other case does, and its keys and values are kept. That is used for the others
only if it also gives the longest's own last logits again, so a fault in Transformers' cache does no harm.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import transformers

from harness.core.trace import common_length

SHORTEST = 200
"""A shorter prefix is not worth keeping."""
CONFIRMING_TOKENS = 16
ROUNDING = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""The mean error of the logits that still confirms, as a share of their spread."""
PLAIN_INPUTS = {"input_ids", "attention_mask", "logits_to_keep"}


def can_share(model: Any) -> bool:
    """Not where a token's keys depend on the length of the whole, or a state stands for the past."""
    config = model.config.get_text_config() if hasattr(model.config, "get_text_config") else model.config
    ropes = str([getattr(module, "rope_type", "") for module in model.modules()])
    kinds = set(getattr(config, "layer_types", None) or ())
    is_plain = kinds <= {"full_attention", "sliding_attention", "chunked_attention"}
    is_stateful = getattr(model, "_is_stateful", False)
    return is_plain and not is_stateful and "dynamic" not in ropes and "longrope" not in ropes


def confirms(plain: Any, other: Any) -> bool:
    """Whether logits that were got another way differ from the plain ones only by rounding."""
    error = (plain.float() - other.float()).abs().mean() / plain.float().std()
    return bool(error <= ROUNDING.get(plain.dtype, 0))


def sharing_order(sequences: Sequence[list[int]]) -> list[tuple[int, bool]]:
    """Each place, and whether a later one builds on it. What shares the most with a longest comes next."""
    left, found = sorted(range(len(sequences)), key=lambda at: -len(sequences[at])), []
    while left:
        first, *left = left
        head = sequences[first][:SHORTEST]
        alike = [at for at in left if len(head) == SHORTEST and sequences[at][:SHORTEST] == head]
        alike.sort(key=lambda at: -common_length(sequences[first], sequences[at]))
        found += [(first, bool(alike)), *((at, False) for at in alike)]
        left = [at for at in left if at not in alike] if alike else left
    return found


class SharedPrefix:
    def __init__(self) -> None:
        self.is_wanted = False
        """The next pass is one that others build on."""
        self._ids: list[int] = []
        self._cache: Any = None

    def logits(self, run: Callable[..., Any], inputs: dict[str, Any], rows: int) -> Any:
        """At least the last `rows` rows. `run` gives the model's logits for a batch."""
        if not inputs.keys() <= PLAIN_INPUTS:
            return run(**inputs, use_cache=False)[0]
        ids = inputs["input_ids"][0].tolist()
        # Whatever goes wrong with a cache, the plain pass still gives the answer, or the model's own error.
        with suppress(Exception):
            if self.is_wanted:
                return self._keep(run, inputs, ids)
            if (shared := min(common_length(self._ids, ids), len(ids) - rows)) >= SHORTEST:
                return self._after(run, inputs, shared)
        self._ids, self._cache = [], None
        return run(**inputs, use_cache=False)[0]

    def _keep(self, run: Callable[..., Any], inputs: dict[str, Any], ids: list[int]) -> Any:
        # With no config, the cache keeps all tokens also for layers that have a window.
        self._ids, self._cache = ids, transformers.DynamicCache()
        whole = run(**inputs, past_key_values=self._cache, use_cache=True)[0]
        again = self._after(run, inputs, len(ids) - CONFIRMING_TOKENS)
        rows = min(len(whole), len(again))
        if not confirms(whole[-rows:], again[-rows:]):
            raise ValueError("the cache changes the logits")
        self._ids = ids
        return whole

    def _after(self, run: Callable[..., Any], inputs: dict[str, Any], shared: int) -> Any:
        if extra := self._cache.get_seq_length() - shared:
            self._cache.crop(-extra)
        self._ids = self._ids[:shared]
        rest = {**inputs, "input_ids": inputs["input_ids"][:, shared:]}
        return run(**rest, past_key_values=self._cache, use_cache=True)[0]
