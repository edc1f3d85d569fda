"""A file may hold millions of tokens, so its evidence is running figures, with a few rollouts kept whole."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.compare.noise import CASE_POSITIONS
from harness.core.evidence import Evidence, Observation, Pair
from harness.core.trace import Logprobs, Trace
from harness.kinds.rollouts.compare import Scored
from harness.kinds.rollouts.tally import Tally

VIEWS = ("tempered", "processed")
"""Where the user does not say, the stored logprobs may be of either form."""
WORST = 6


@dataclass(frozen=True)
class SeenRollout(Observation):
    positions: Sequence[int] = ()
    """Of the tokens that the model wrote, which are the only ones compared."""


@dataclass
class RolloutEvidence(Evidence):
    count: int = 0
    scored: int = 0
    tallies: dict[str, Tally] = field(default_factory=lambda: {view: Tally() for view in VIEWS})
    sample: list[Scored] = field(default_factory=list)
    """Chosen with no regard to their errors."""
    worst: dict[str, list[Scored]] = field(default_factory=lambda: {view: [] for view in VIEWS})

    @property
    def view(self) -> str:
        return min(VIEWS, key=lambda view: self.tallies[view].mean)

    @property
    def tally(self) -> Tally:
        return self.tallies[self.view]

    @property
    def kept(self) -> list[Scored]:
        by_index = {one.job.index: one for one in (*self.worst[self.view], *self.sample)}
        return [by_index[index] for index in sorted(by_index)]

    def add(self, fresh: Sequence[Scored], sampled: Collection[int]) -> None:
        for view, tally in self.tallies.items():
            for one in fresh:
                tally.add(one.log_ratios(view), one.positions)
            self.worst[view] = _worst([*self.worst[view], *fresh], view)
        self.scored += len(fresh)
        self.sample += [one for one in fresh if one.job.index in sampled]

    def close(self) -> None:
        """The rollouts that were kept become the cases."""
        self.observations = [_observed(one, self.view) for one in self.kept]
        self.jobs = [seen.job for seen in self.observations]


def _worst(rollouts: list[Scored], view: str) -> list[Scored]:
    """By one token, and by the mean, which says less of a short rollout."""

    def weighted(one: Scored) -> float:
        return one.errors(view).mean() * min(CASE_POSITIONS, len(one.stored)) ** 0.5

    by_token = heapq.nlargest(WORST, rollouts, key=lambda one: one.errors(view).max())
    return list(dict.fromkeys([*by_token, *heapq.nlargest(WORST, rollouts, key=weighted)]))


def _observed(one: Scored, view: str) -> SeenRollout:
    tokens = np.array(one.exact.output_ids)[one.positions]
    rows = (Logprobs(tokens[:, None], values[:, None]) for values in (one.values(one.view(view)), one.stored))
    pair = Pair(one.exact, Trace(one.exact.prompt_ids), tokens.tolist(), next(rows), next(rows))
    return SeenRollout(one.job, pair, positions=one.positions.tolist())
