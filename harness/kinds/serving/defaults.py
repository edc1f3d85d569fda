"""Sees a server's own sampling defaults.

With one seed, a request that sets no sampling field draws just what one with the checkpoint's values draws,
unless the server has other defaults.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from harness.core.responses import Defaults, Response
from harness.core.trace import common_length
from harness.engines.base import Session

NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
NEUTRAL |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
TOKENS = 32
ENOUGH = 2 * TOKENS
SEEDS = 6


def probe_defaults(server: Session, prompt: dict[str, Any], is_told: bool) -> Defaults:
    """If the server `is_told` to us, its values need not be searched for."""
    config = server.side.checkpoint.generation_config
    expected = {
        name: neutral if config.get(name) is None else config[name] for name, neutral in NEUTRAL.items()
    }
    agreeing = 0
    for seed in range(1 if is_told else SEEDS):
        bare = {**prompt, "max_tokens": TOKENS, "seed": seed, "ignore_eos": True}
        stated = server.respond(bare | expected)
        count, parts = _draws_alike(server, bare, bare | expected, stated)
        if parts and is_told:
            return Defaults(expected, differing=[])
        if parts:
            without = {name: bare | {k: v for k, v in expected.items() if k != name} for name in expected}
            causes = [
                n for n, body in without.items() if _draws_alike(server, body, bare | expected, stated)[1]
            ]
            return Defaults(expected, differing=causes)
        if (agreeing := agreeing + count) >= ENOUGH:
            break
    return Defaults(expected, agreeing)


def as_compared(defaults: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: defaults.get(name, neutral) for name, neutral in NEUTRAL.items()}
    return found | {"top_k": max(0, found["top_k"])}


def _draws_alike(
    server: Session, one: dict[str, Any], other: dict[str, Any], known: Response
) -> tuple[int, bool]:
    """For how many tokens, and whether they then part for a reason that is neither rounding nor chance."""
    answer = server.respond(one)
    at = common_length(answer.token_ids, known.token_ids)
    if answer.error or known.error or answer.token_ids == known.token_ids:
        return at, False
    pairs = [(answer, server.respond(one)), (known, server.respond(other))]
    if any(first.token_ids[: at + 1] != again.token_ids[: at + 1] for first, again in pairs):
        return at, False
    is_quiet = all(first.logprobs[: at + 1] == again.logprobs[: at + 1] for first, again in pairs)
    return at, is_quiet and bool(answer.logprobs)
