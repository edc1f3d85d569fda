"""What the other engine computed in a layer, and where in it a tensor of ours is found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from harness.engines.worker.rows import relative_error

SKETCH_ROWS = 24
MOST_ROWS = 256
PIECED = 3
"""So many matches may be pieced together from single columns. Most such are near by chance."""
RELATED = 0.7
"""Two tensors that are further apart than this have nothing to do with each other."""
CHUNK = 1024


@dataclass(frozen=True)
class Match:
    """Some columns of one of its tensors. A fused module's output holds several of ours."""

    key: str
    columns: Any
    whole: Any
    error: float

    @property
    def values(self) -> Any:
        return self.whole[:, self.columns]

    @property
    def is_likely(self) -> bool:
        """Whether it may well be the counterpart of a module's output, even if that is not yet confirmed."""
        return isinstance(self.columns, slice) and " out " in self.key and self.error < RELATED

    @property
    def module(self) -> str:
        return self.key.split()[0]


class OtherSide:
    def __init__(self, path: str) -> None:
        with np.load(path, allow_pickle=False) as file:
            self.arrays = {key: torch.from_numpy(file[key]) for key in file.files}
        self._rows: Any = slice(None)

    def look_at_worst(self, ours: Any, theirs: Any) -> None:
        """From now on, tensors are held against each other only on the rows where these two differ most."""
        if len(ours) > MOST_ROWS:
            self._rows = (
                ((ours - theirs).norm(dim=1) / ours.norm(dim=1)).nan_to_num(1e9).topk(MOST_ROWS).indices
            )

    def forms(self, keys: Sequence[str], ours: Any) -> list[Any]:
        """Those of these tensors that have our shape. It may have run on past our last row."""
        found = (self.arrays[key][: len(ours)] for key in keys if key in self.arrays)
        return [tensor for tensor in found if tensor.shape == ours.shape]

    def calls(self, ours: Sequence[Any]) -> list[list[Any]]:
        """The first arguments of each module that takes three, as an attention does, in these shapes."""
        modules = {key.split()[0] for key in self.arrays if key.endswith(" in 2")}
        found = ([self.forms([f"{m} in {n}"], one) for n, one in enumerate(ours)] for m in sorted(modules))
        return [[forms[0] for forms in call] for call in found if all(call)]

    def matches(self, ours: Any, enough: float) -> list[Match]:
        """The nearest first. Columns are looked for one by one only if no run of them is within `enough`."""
        width, sample, found = ours.shape[1], ours[self._rows], []
        offered = [(key, whole, whole[self._rows]) for key, whole in self._activations(ours)]
        for key, whole, theirs in offered:
            last = whole.shape[1] - width
            for start in sorted({*range(0, last + 1, width), *range(last, -1, -width)}):
                run = slice(start, start + width)
                found.append(Match(key, run, whole, relative_error(sample, theirs[:, run])))
        pieced = []
        for key, whole, theirs in offered if min((m.error for m in found), default=0) > enough else ():
            columns = _nearest_columns(sample, theirs)
            pieced.append(Match(key, columns, whole, relative_error(sample, theirs[:, columns])))
        found += sorted(pieced, key=lambda match: match.error)[:PIECED]
        return sorted(found, key=lambda match: (match.error, " out " not in match.key))

    def distance(self, ours: Any, enough: float) -> float:
        return next((match.error for match in self.matches(ours, enough)), float("inf"))

    def _activations(self, ours: Any) -> Iterator[tuple[str, Any]]:
        """An inner module's output comes before the same values as its parent's."""
        for key, tensor in self.arrays.items():
            is_activation = key.rpartition(" ")[0].endswith((" in", " out"))
            if is_activation and len(tensor) >= len(ours) and tensor.shape[1] >= ours.shape[1]:
                yield key, tensor[: len(ours)]


def _nearest_columns(ours: Any, theirs: Any) -> Any:
    """Engines interleave heads and rope pairs in different ways."""
    mix = torch.randn(SKETCH_ROWS, len(ours), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    wanted, offered = ((mix @ tensor.double().nan_to_num()).T for tensor in (ours, theirs))
    return torch.cat([torch.cdist(part, offered).argmin(dim=1) for part in wanted.split(CHUNK)])
