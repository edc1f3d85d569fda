"""The `model` stage's measure: how far apart two sides' logprobs are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.core.trace import Logprobs


@dataclass(frozen=True, eq=False)
class Errors:
    """One value for each position. A position with NaN or infinity on either side has infinite errors."""

    means: np.ndarray
    """The mean absolute difference over the candidate's top k."""
    worsts: np.ndarray
    """The largest over both sides' top k and the output's own token."""
    worst_tokens: np.ndarray
    agreements: np.ndarray
    """Whether both sides rank the same token first."""
    divergences: np.ndarray
    """KL from the reference to the candidate, over the candidate's top k, with all other tokens as one."""

    def __len__(self) -> int:
        return len(self.means)

    @property
    def mean(self) -> float:
        return float(self.means.mean()) if len(self) else 0.0

    @property
    def worst(self) -> float:
        return float(self.worsts.max(initial=0.0))


def measure(reference: Logprobs, candidate: Logprobs, k: int, tokens: Sequence[int] = ()) -> Errors:
    """`tokens` is the output itself, which for a given answer may lie outside both sides' top k."""
    both = zip(reference.rows(), candidate.rows(), strict=True)
    rows = [_position(ours, theirs, k, tokens[at : at + 1]) for at, (ours, theirs) in enumerate(both)]
    return Errors(*np.array(rows, dtype=float).reshape(-1, 5).T)


def value_of(row: dict[int, float], token: int, k: int) -> float:
    """A token's logprob, or the most that it can be if the row, which holds a top k, leaves it out."""
    return row[token] if token in row else list(row.values())[min(k, len(row)) - 1]


def _position(
    reference: dict[int, float], candidate: dict[int, float], k: int, own: Sequence[int]
) -> tuple[float, ...]:
    if not all(map(math.isfinite, [*reference.values(), *candidate.values()])):
        return math.inf, math.inf, next(iter(candidate)), False, math.inf

    def gap(token: int) -> float:
        """For a token that one side leaves out, only the least that the gap can be is known."""
        difference = value_of(candidate, token, k) - value_of(reference, token, k)
        if token not in reference:
            return max(0.0, difference)
        return abs(difference) if token in candidate else max(0.0, -difference)

    top = list(candidate)[:k]
    known_own = [token for token in own if token in reference and token in candidate]
    gaps = {token: gap(token) for token in [*top, *list(reference)[:k], *known_own]}
    worst = max(gaps, key=gaps.__getitem__)
    # A tie for first place has no wrong order.
    agree = candidate.get(next(iter(reference))) == candidate[top[0]]
    known = [token for token in top if token in reference]
    divergence = _kl([reference[token] for token in known], [candidate[token] for token in known])
    return sum(gaps[token] for token in top) / len(top), gaps[worst], worst, agree, divergence


def _kl(reference: list[float], candidate: list[float]) -> float:
    p, q = ([math.exp(min(value, 0.0)) for value in side] for side in (reference, candidate))
    buckets = zip([*p, 1 - sum(p)], [*q, 1 - sum(q)], strict=True)
    return max(0.0, sum(a * math.log(max(a, 1e-7) / max(b, 1e-7)) for a, b in buckets))
