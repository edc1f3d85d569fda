"""Sends each token to the experts that vLLM chose, and tells how near a tie that choice was.

vLLM's kernels do not all show their routes. So where a token's output is far from vLLM's, the choices around
the router's cut are tried, and the one that fits is kept. A router's fault cannot hide that way: a choice
that was no near tie is reported, and so is an output that no choice fits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import combinations
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

WINDOW = 3
"""So many experts on each side of the cut may change places."""
WIDEST = 0.25
"""A gap of more than this share of the best score is not even tried."""
FITS = 0.7
TIE = 12
"""A gap is a near tie up to this many times the scores' own noise, and two steps of the dtype."""


@cache
def _patterns(chosen: int, total: int) -> Any:
    """Each way to choose, as ranks. The first is the router's own, and the likelier come next."""
    sure = max(0, chosen - WINDOW)
    ways = combinations(range(sure, min(total, chosen + WINDOW)), chosen - sure)
    return torch.tensor([[*range(sure), *way] for way in sorted(ways, key=sum)])


class Cut:
    """One `topk` of a router: of its experts, or of their groups."""

    def __init__(self, scores: Any, chosen: int) -> None:
        self.scores, self.chosen = scores.detach().float().clone(), chosen
        self.ranked, self.order = self.scores.sort(descending=True, stable=True)
        self.patterns = _patterns(chosen, scores.shape[1]).to(scores.device)

    def picks(self, ways: Any) -> Any:
        return self.order.gather(1, self.patterns[ways])

    def gaps(self, ways: Any) -> Any:
        """From the best score that each row's way leaves out, down to the worst that it takes."""
        ranks = self.patterns[ways]
        return (
            self.ranked.scatter(1, ranks, -torch.inf).amax(1) - self.ranked.gather(1, ranks).amin(1)
        ).relu()

    def may_take(self, way: int) -> Any:
        ways = self.order.new_full((len(self.order),), way)
        return self.gaps(ways) <= WIDEST * self.ranked[:, : self.chosen].abs().amax(1)

    def tie(self, rounded: Any, step: float) -> Any:
        """The widest gap that rounding explains in each row. `rounded` has the scores in 16 bits."""
        at = self.order[:, self.chosen - 1 : self.chosen + 1]
        noise = (rounded.to(self.scores) - self.scores).gather(1, at).abs().nan_to_num(0, 0).amax(1)
        return TIE * noise.median() + 2 * step * self.ranked[:, self.chosen - 1].abs()

    def crowding(self) -> Any:
        """The least gap that a choice from outside the window would have."""
        edges = [(self.chosen - 1, self.chosen + WINDOW), (self.chosen - 1 - WINDOW, self.chosen)]
        gaps = [
            self.ranked[:, a] - self.ranked[:, b] for a, b in edges if a >= 0 and b < self.ranked.shape[1]
        ]
        return torch.stack([torch.full_like(self.ranked[:, 0], torch.inf), *gaps]).amin(0)


class Routes(TorchFunctionMode):
    """While it is entered, each of a layer's cuts takes the way that `ways` has for each row."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self.cuts: list[Cut] = []
        self.ways: dict[int, Any] = {}

    def __enter__(self) -> Routes:
        self.cuts = []
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = func(*args, **kwargs or {})
        if func not in (torch.topk, torch.Tensor.topk) or not args:
            return found
        scores, shape = args[0], found.indices.shape
        is_by_token = scores.ndim > 1 and scores.shape[-2] == self._rows == scores[..., 0].numel()
        if not (is_by_token and shape[-1] < scores.shape[-1]):
            return found
        cut = Cut(scores.reshape(self._rows, -1), shape[-1])
        picks = cut.picks(self._ways_of(len(self.cuts), cut)).reshape(shape)
        self.cuts.append(cut)
        return torch.return_types.topk((scores.gather(-1, picks), picks))

    def search(self, errors: Any, run: Callable[[], Any], step: float) -> bool:
        """`errors` are those of the last run, and `run` gives them again. Says whether it was called."""
        usual, last, ran = list(self.cuts), len(self.cuts) - 1, False
        near = min(2 * float(errors.nan_to_num().quantile(0.25)), 2 * step)
        best = {number: self._ways_of(number, cut) for number, cut in enumerate(usual)}
        earlier = [
            (number, way) for number, cut in enumerate(usual[:-1]) for way in range(1, len(cut.patterns))
        ]
        for number, outer in [(last, 0), *earlier]:
            cut, open_ = usual[last], usual[number].may_take(outer)
            for way in range(not outer, len(cut.patterns)):
                if not (rows := open_ & (errors > near) & cut.may_take(way)).any():
                    continue
                self.ways, ran = {number: outer * rows.long(), last: way * rows.long()}, True
                fits = rows & ((tried := run()) < FITS * errors)
                cut = cut if way else self.cuts[last]  # Other groups bring other experts.
                errors = tried.where(fits, errors)
                best = {at: self._ways_of(at, usual[at]).where(fits, old) for at, old in best.items()}
        self.ways = best
        return ran

    def columns(self, rounded: list[Any], step: float) -> dict[str, Any]:
        """Each token's experts. `tie` and `crowding` are in widths of a near tie, and need `rounded`."""
        picks = self.cuts[-1].picks(self._ways_of(len(self.cuts) - 1, self.cuts[-1]))
        found = {f"expert {rank}": column for rank, column in enumerate(picks.T)}
        if all(scores is not None for scores in rounded):
            ties = [
                cut.tie(scores, step).clamp_min(1e-30) for cut, scores in zip(self.cuts, rounded, strict=True)
            ]
            gaps = [cut.gaps(self._ways_of(at, cut)) / ties[at] for at, cut in enumerate(self.cuts)]
            found["tie"] = torch.stack(gaps).amax(0)
            found["crowding"] = torch.stack([c.crowding() / ties[at] for at, c in enumerate(self.cuts)]).amin(
                0
            )
        return found

    def _ways_of(self, number: int, cut: Cut) -> Any:
        return self.ways.get(number, cut.order.new_zeros(self._rows))
