"""A binary search in which some answers are missing."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class Search:
    """Over places in a row. `good` and `bad` are the nearest two that are known, in either order."""

    good: int
    bad: int
    undecided: set[int] = field(default_factory=set)

    @property
    def between(self) -> range:
        return range(min(self.good, self.bad) + 1, max(self.good, self.bad))

    def next(self) -> int | None:
        """The middle of the longest run that is untried, since releases that fail tend to be neighbours."""
        tried = sorted({self.good, self.bad, *self.undecided.intersection(self.between)})
        low, high = max(pairwise(tried), key=lambda run: run[1] - run[0])
        return (low + high) // 2 if high - low > 1 else None

    def learn(self, place: int, is_bad: bool | None) -> None:
        if is_bad is None:
            self.undecided.add(place)
        elif is_bad:
            self.bad = place
        else:
            self.good = place
