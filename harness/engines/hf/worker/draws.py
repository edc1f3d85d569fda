"""Scores an output that was sampled: its logprobs in each form, and how well each token fits the rule."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.core.request import Request
from harness.core.trace import Logprobs, Target
from harness.engines.hf.worker.sampler import ADJUSTING, Rule, log_ratio


class DrawScorer:
    def __init__(self, request: Request, prompt: Sequence[int], ends: Iterable[int]) -> None:
        self._request, self._prompt = request, prompt
        self._ends = [*ends, *request.generation.stop_token_ids]
        self._rule = Rule.of(request.sampling)
        self._random = np.random.default_rng(abs(request.sampling.get("seed", request.generation.draw)))

    def choose(self, logits: np.ndarray, output: Sequence[int]) -> int:
        """For when Transformers is the side that generates."""
        values = self._adjusted(self._rule, logits, output)
        order = np.argsort(-values, kind="stable")
        weights = self._rule.weights(values[order])[: None if self._rule.temperature else 1]
        return int(order[self._random.choice(len(weights), p=weights / weights.sum())]) if len(weights) else 0

    def processed_row(
        self, logits: np.ndarray, output: Sequence[int], wanted: Sequence[int], reported: Sequence[Any] = ()
    ) -> dict[int, float]:
        logprobs, least = self._rule.logprobs(self._adjusted(self._rule, logits, output), reported)
        best = np.argsort(-logprobs)[: self._request.num_logprobs].tolist()
        kept = [token for token in best if not logprobs[token] < least and logprobs[token] != -np.inf]
        return {token: float(logprobs[token]) for token in [*kept, *wanted] if token < len(logprobs)}

    def score(self, rows: Sequence[np.ndarray], target: Target) -> dict[str, Any]:
        """The fields that a trace gains. `rows` has the logits for each of the target's tokens."""
        found: dict[str, Any] = {"views": self.views(rows, target)}
        if self._request.reports_processed:
            tokens = target.output_ids
            found["processed_logprobs"] = Logprobs.from_rows(
                [
                    self.processed_row(rows[at], tokens[:at], target.wanted[at], target.reported[at])
                    for at in range(len(tokens))
                ]
            )
        return found if self._request.constraints else found | self.fit(rows, target)

    def views(self, rows: Sequence[np.ndarray], target: Target) -> dict[str, list[float]]:
        """Each token's logprob in the forms that the other side may have reported."""
        rule, tokens = self._rule, target.output_ids
        forms = {"raw": Rule(), "processed": rule}
        views: dict[str, list[float]] = {name: [] for name in forms}
        for at, (logits, token) in enumerate(zip(rows, tokens, strict=True)):
            for name, form in forms.items():
                values = self._adjusted(form, logits, tokens[:at] if form is rule else ())
                views[name].append(float(form.logprobs(values, target.reported[at])[0][token]))
        return views

    def fit(self, rows: Sequence[np.ndarray], target: Target) -> dict[str, Any]:
        """The fields of a trace that tell whether the tokens were chosen by the request's rule."""
        rule, tokens, rivals = self._rule, target.output_ids, dict(self._rule.rivals())
        margins: list[float] = []
        ratios: dict[str, list[float]] = {name: [] for name in rivals}
        for at, (logits, token) in enumerate(zip(rows, tokens, strict=True)):
            if not np.isfinite(logits.max()):
                return {}
            logits = self._as_candidate_had(logits, tokens[:at], target.reported[at])
            values = self._adjusted(rule, logits, tokens[:at])
            ranked = np.sort(values)[::-1]
            margins.append(rule.margin(ranked, values[token]))
            asked = rule.chance(ranked, values[token])
            for name, rival in rivals.items():
                other = self._adjusted(rival, logits, tokens[:at]) if name in ADJUSTING else values
                chance = rival.chance(ranked if other is values else np.sort(other)[::-1], other[token])
                ratios[name].append(log_ratio(chance, asked))
        return {"margins": margins, "ratios": ratios}

    def _as_candidate_had(
        self, logits: np.ndarray, output: Sequence[int], reported: Sequence[Any]
    ) -> np.ndarray:
        """With the candidate's own values for its best tokens, lest rounding be taken for bad draws."""
        known = [(token, value) for token, value in reported if token < len(logits) and math.isfinite(value)]
        tokens, candidate = [token for token, _ in known], np.array([value for _, value in known])
        rule = self._rule if self._request.reports_processed else Rule()
        reference = rule.logprobs(self._adjusted(rule, logits, output))[0][tokens]
        gaps = np.nan_to_num(candidate - reference, posinf=0) * (rule.temperature or 1)
        if self._request.reports_processed and known:
            gaps -= gaps[0]  # Another cut moves every processed logprob, and no logit.
        logits = logits.astype(np.float64)
        logits[tokens] += gaps
        return logits

    def _adjusted(self, rule: Rule, logits: np.ndarray, output: Sequence[int]) -> np.ndarray:
        allowed = self._request.generation.allowed_ids
        rule = replace(rule, allowed_token_ids=allowed) if allowed else rule
        return rule.adjusted(logits, self._prompt, output, self._ends)
