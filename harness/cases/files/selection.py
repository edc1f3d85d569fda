"""Which of a file's rows are run, under `--sample` and `--skip-bad-rows`, and the count of the others."""

from __future__ import annotations

import heapq
import random
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from harness.core.errors import InputError
from harness.core.options import Options

Item = TypeVar("Item")

CAUSES_SHOWN, ROWS_SHOWN = 5, 3


@dataclass
class _Cause:
    words: str
    count: int = 0
    places: list[str] = field(default_factory=list)


@dataclass
class Selection:
    """Of one reading of one file."""

    skips: bool = False
    sample: int | None = None
    seed: int = 0
    file: str = field(default="", init=False)
    total: int = field(default=0, init=False)
    left_out: int = field(default=0, init=False)
    _causes: dict[str, _Cause] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, options: Options) -> Selection:
        if (options.skip_bad_rows or options.sample) and not (options.cases or options.rollouts):
            flag = "--sample" if options.sample else "--skip-bad-rows"
            raise InputError(
                f"{flag} chooses among a file's rows, and no file was given. Give --cases or --rollouts, or "
                "leave it out."
            )
        return cls(options.skip_bad_rows, options.sample, options.seed or 0)

    @property
    def taken(self) -> int:
        return min(self.total, self.sample or self.total)

    def drawn(self, rows: Iterable[Item]) -> Iterator[Item]:
        """In the file's order, with no more than the sample in memory."""

        def counted() -> Iterator[tuple[int, Item]]:
            for row in rows:
                self.total += 1
                yield self.total, row

        chosen: Iterable[tuple[int, Item]] = counted()
        if self.sample:
            lots = random.Random(self.seed)
            chosen = sorted(heapq.nsmallest(self.sample, chosen, key=lambda _: lots.random()))
        return (row for _, row in chosen)

    @contextmanager
    def row(self, place: str, name: str = "") -> Iterator[None]:
        """An InputError in the block is this row's fault. `name` is what its message may call the row."""
        try:
            yield
        except InputError as error:
            if not self.skips:
                raise InputError(
                    f"{self.file}, {place}: {error} To leave out such rows, give --skip-bad-rows."
                ) from None
            self.left_out += 1
            # Rows fail alike if their messages differ only in names, quoted values and numbers.
            kind = re.sub(r"'[^']*'|\d+", "", str(error).removeprefix(name))
            if kind in self._causes or len(self._causes) < CAUSES_SHOWN:
                cause = self._causes.setdefault(kind, _Cause(str(error)))
                cause.count += 1
                cause.places += [place] * (cause.count <= ROWS_SHOWN)

    def require_a_row(self) -> None:
        if self.left_out and self.left_out >= self.taken:
            drawn = " that was drawn" * (self.taken < self.total)
            raise InputError(
                f"Every row of {self.file}{drawn} was left out, so there is nothing to check. {self._why()}"
            )

    def notes(self) -> list[str]:
        """For when no more rows will be left out. Raises InputError if none remains."""
        self.require_a_row()
        notes = []
        if self.sample:
            notes.append(
                f"--sample took {self.taken:,} of {self.total:,} rows of {self.file}, with seed {self.seed}."
            )
        if self.left_out:
            notes.append(
                f"--skip-bad-rows left out {self.left_out:,} of {self.taken:,} rows of {self.file}, which "
                f"were not checked. {self._why()}"
            )
        return notes

    def _why(self) -> str:
        parts = []
        for cause in self._causes.values():
            places = "; ".join(cause.places) + "; ..." * (cause.count > ROWS_SHOWN)
            how = "row" if cause.count == 1 else "rows"
            parts.append(f"{cause.count:,} {how} ({places}): {cause.words}")
        others = self.left_out - sum(cause.count for cause in self._causes.values())
        return " ".join(parts + [f"{others:,} more had other causes."] * bool(others))
