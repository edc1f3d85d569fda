"""Running figures of rollouts' errors. They take one number for each rollout, and none for each token."""

from __future__ import annotations

import math

import numpy as np

from harness.core.result import RolloutFigures

CLIP_RANGE = (0.8, 1.2)
QUANTILES = {"p1": 0.01, "p5": 0.05, "p50": 0.5, "p95": 0.95, "p99": 0.99}
SPANS = 64
_SIZES = np.geomspace(1e-9, 1e3, 5541)
"""A token's log ratio is counted under the nearest of these, which lie 0.5% apart."""
_LEVELS = np.concatenate([-_SIZES[::-1], [0], _SIZES])
_EDGES = (_LEVELS[1:] + _LEVELS[:-1]) / 2


class Tally:
    def __init__(self) -> None:
        self.tokens = 0
        self.worst = 0.0
        self._counts = np.zeros(len(_LEVELS), np.int64)
        self._sums = np.zeros(4)
        self._range = (math.inf, -math.inf)
        self._sequences: list[float] = []
        self._by_position = np.zeros((2, 0))

    def add(self, log_ratios: np.ndarray, positions: np.ndarray) -> None:
        """One rollout. What is not finite counts in `worst` alone."""
        is_finite = np.isfinite(log_ratios)
        self.worst = max(self.worst, float(np.where(is_finite, np.abs(log_ratios), np.inf).max(initial=0)))
        values, positions = log_ratios[is_finite], positions[is_finite]
        if not len(values):
            return
        self.tokens += len(values)
        np.add.at(self._counts, np.searchsorted(_EDGES, values), 1)
        with np.errstate(over="ignore"):
            terms = abs(values), np.expm1(values) - values, np.exp(abs(values)), _is_clipped(values)
            self._sums += [np.sum(each) for each in terms]
        self._range = (min(self._range[0], values.min()), max(self._range[1], values.max()))
        self._sequences.append(float(values.sum()))
        missing = max(0, positions[-1] + 1 - self._by_position.shape[1])
        self._by_position = np.pad(self._by_position, ((0, 0), (0, missing)))
        self._by_position[:, positions] += [np.abs(values), np.ones(len(values))]

    @property
    def mean(self) -> float:
        return float(self._sums[0] / self.tokens) if self.tokens else math.inf

    def error_quantile(self, share: float) -> float:
        order = np.argsort(np.abs(_LEVELS))
        return min(self.worst, abs(self._quantile(_LEVELS[order], self._counts[order], share)))

    def over(self, allowed: float) -> int:
        return int(self._counts[np.abs(_LEVELS) > allowed].sum())

    def figures(self, count: int, compared_as: str) -> RolloutFigures:
        if not self.tokens:
            return RolloutFigures(count, 0, compared_as)
        sequences, (_, k3, multiplied, clipped) = np.array(self._sequences), self._sums / self.tokens
        shares = list(QUANTILES.values())
        of_tokens = np.clip([self._quantile(_LEVELS, self._counts, share) for share in shares], *self._range)
        step = math.ceil(self._by_position.shape[1] / SPANS)
        sums, counts = np.add.reduceat(self._by_position, range(0, self._by_position.shape[1], step), axis=1)
        return RolloutFigures(
            count,
            self.tokens,
            compared_as,
            _ratios([self._range[0], *of_tokens, self._range[1]]),
            _ratios(list(np.quantile(sequences, [0, *shares, 1]))),
            list(CLIP_RANGE),
            float(clipped),
            float(_is_clipped(sequences).mean()),
            float(k3),
            float(multiplied),
            step,
            (sums / np.maximum(counts, 1)).tolist(),
        )

    def _quantile(self, levels: np.ndarray, counts: np.ndarray, share: float) -> float:
        return float(levels[np.searchsorted(counts.cumsum(), share * self.tokens)])


def _is_clipped(log_ratios: np.ndarray) -> np.ndarray:
    return (log_ratios < math.log(CLIP_RANGE[0])) | (log_ratios > math.log(CLIP_RANGE[1]))


def _ratios(logs: list[float]) -> dict[str, float]:
    with np.errstate(over="ignore"):
        return dict(zip(("min", *QUANTILES, "max"), np.exp(logs).tolist(), strict=True))
