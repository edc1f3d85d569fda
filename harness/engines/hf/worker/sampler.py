"""vLLM's rule for choosing a token, applied to the reference's logits.

The order is vLLM's: allowed tokens, min_tokens, logit_bias, penalties, temperature, min_p, top_k, top_p.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

TIE = 1e-5
EDGE = 1e-4
"""Within this share of top_p, float32's sums decide whether a token is kept."""
ADJUSTING = ("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias")


@dataclass(frozen=True)
class Rule:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[str, float] = field(default_factory=dict)
    min_tokens: int = 0
    allowed_token_ids: Sequence[int] = ()

    @classmethod
    def of(cls, sampling: Mapping[str, Any]) -> Rule:
        return cls(**{item.name: sampling[item.name] for item in fields(cls) if item.name in sampling})

    def adjusted(
        self, logits: np.ndarray, prompt: Sequence[int], output: Sequence[int], ends: Iterable[int]
    ) -> np.ndarray:
        """The logits as they stand before the temperature. `output` is what has been chosen so far."""
        values = logits.astype(np.float64)
        if allowed := list(self.allowed_token_ids):
            values = np.full_like(values, -np.inf)
            values[allowed] = logits[allowed]
        if len(output) < self.min_tokens:
            values[[token for token in ends if token < len(values)]] = -np.inf
        for token, bias in self.logit_bias.items():
            values[int(token)] += min(100, max(-100, bias))
        if (penalty := self.repetition_penalty) != 1:
            seen = [token for token in {*prompt, *output} if token < len(values)]
            values[seen] = np.where(values[seen] > 0, values[seen] / penalty, values[seen] * penalty)
        if self.presence_penalty or self.frequency_penalty:
            counts = np.bincount(np.array(output, int), minlength=len(values))
            values -= self.frequency_penalty * counts + self.presence_penalty * (counts > 0)
        return values

    def weights(self, ranked: np.ndarray) -> np.ndarray:
        """The relative chances of the tokens that may be chosen. `ranked` is `adjusted`, best first."""
        if not self.temperature:
            return np.ones(np.count_nonzero(ranked >= ranked[0] - TIE))
        if 0 < self.top_k < len(ranked):
            ranked = ranked[ranked >= ranked[self.top_k - 1]]
        weights = np.exp((ranked - ranked[0]) / self.temperature)
        weights = weights[weights >= self.min_p] if self.min_p else weights
        if self.top_p < 1:
            weights = weights[np.cumsum(weights) - weights < self.top_p * weights.sum()]
        return weights

    def chance(self, ranked: np.ndarray, value: float) -> float:
        """Of the token that has this value. Tokens that tie share their places."""
        weights = self.weights(ranked)
        first, count = int((ranked > value).sum()), max(1, int((ranked == value).sum()))
        return float(weights[first : first + count].sum() / count / weights.sum())

    def margin(self, ranked: np.ndarray, value: float) -> float:
        """The least that rounding must have moved logits, in nats, if this token could be chosen."""
        if not self.temperature or value == -np.inf:
            return float(ranked[0] - value)
        needs = [0.0, ranked[0] + self.temperature * math.log(self.min_p) - value if self.min_p else 0.0]
        if 0 < self.top_k < len(ranked):
            needs.append(ranked[self.top_k - 1] - value)
        if self.top_p < 1 and (above := np.count_nonzero(ranked > value)):
            # Near ties can widen the top k, which makes each token's share smaller.
            pool = ranked[: max(2 * self.top_k, above + 1)] if self.top_k > 0 else ranked
            scaled = (pool - pool[0]) / self.temperature
            before = np.logaddexp.accumulate(scaled[:above])
            after = np.logaddexp.accumulate(scaled[::-1])[::-1][1 : above + 1]
            # The token may pass some of those above it, and the rest may hold less than they seem to.
            shrink = self.temperature * (before - after - math.log(self.top_p / (1 - self.top_p)))
            needs.append(min(pool[0] - value, np.maximum(pool[1 : above + 1] - value, shrink).min()))
        return float(max(needs))

    def logprobs(
        self, values: np.ndarray, reported: Sequence[tuple[int, float]] = ()
    ) -> tuple[np.ndarray, float]:
        """The processed logprob of each token were it kept, and the least that a kept token has.

        Where a cut falls on a token's edge, it is taken as the one that fits what the other side `reported`.
        """
        scaled = (values - values.max()) / (self.temperature or 1)
        if not self.temperature or (self.top_p == 1 and not self.top_k and not self.min_p):
            return scaled - math.log(np.exp(scaled).sum()), -np.inf
        ranked = np.sort(values)[::-1]
        cuts = [rule.weights(ranked) for rule in (self.near() if reported else [self])]
        known = [scaled[token] - value for token, value in reported[:1]]
        kept = min(cuts, key=lambda cut: sum(abs(math.log(cut.sum()) - one) for one in known))
        total = math.log(kept.sum())
        return scaled - total, (ranked[len(kept) - 1] - ranked[0]) / self.temperature - total - 1e-9

    def near(self) -> list[Rule]:
        """Itself, and its cuts moved either way by what float32's rounding could do."""
        steps = (1 - EDGE, 1 + EDGE)
        near = [replace(self, top_p=self.top_p * step) for step in steps if self.top_p < 1]
        return [
            self,
            *near,
            *(replace(self, min_p=self.min_p * step**10) for step in steps if 0 < self.min_p < 0.99),
        ]

    def rivals(self) -> Iterator[tuple[str, Rule]]:
        """What a sampler may have done in its place. `report.wording` describes each by its name."""
        plain = Rule()
        for name in (*ADJUSTING, "top_p", "top_k", "min_p"):
            if getattr(self, name) != getattr(plain, name):
                yield name, replace(self, **{name: getattr(plain, name)})
        if not (heat := self.temperature):
            return
        heats = {
            "greedy": 0.0,
            "colder": 0.5 * heat,
            "cooler": 0.8 * heat,
            "warmer": 1.25 * heat,
            "hotter": 2 * heat,
        }
        if heat != 1:
            heats = {"temperature": 1.0, "twice": heat**2, **heats}
        yield from ((name, replace(self, temperature=other)) for name, other in heats.items())
        yield "narrower", replace(self, top_p=0.9 * self.top_p)
        if not 0 < self.top_k <= 20:
            yield "fewer", replace(self, top_k=20)


def log_ratio(rival: float, asked: float) -> float:
    """Of a token's chances under two rules. It is bounded, since rounding may bring a ruled-out token in."""
    return 0.0 if rival == asked else math.log((rival + 1e-3 * asked) / (asked + 1e-3 * rival))
