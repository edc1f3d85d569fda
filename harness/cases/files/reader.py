"""The reader of every file of rows. A kind of check gives it a `Form`, and builds its cases from each row."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from harness.cases.files.form import Form
from harness.cases.files.records import Record, read_records
from harness.cases.files.text import BadLine
from harness.core.errors import InputError

Built = TypeVar("Built")


class Entry(NamedTuple):
    """A row as its file has it."""

    data: Any
    is_table: bool
    name: str
    """For a row that gives itself none."""
    place: str
    """As an error names it."""
    folder: Path
    """Where its paths start."""
    set_aside: list[str]
    """Whoever builds from the row adds the keys that went unused."""


def read_rows(
    path: str | Path, form: Form, build: Callable[[Entry], Iterable[Built]], tell: Callable[[str], None]
) -> Iterator[Built]:
    """Holds one row at a time. `tell` is given what the user should know about how the file was read."""
    path = Path(path).expanduser()
    folder, previous = path.absolute().parent, 0
    unused: dict[str, None] = {}
    try:
        pairs = itertools.pairwise(itertools.chain(read_records(path, form, tell), [Record(0, None)]))
        for number, ((line, data, is_table), following) in enumerate(pairs, 1):
            place = f"{path}, line {line}" + f", row {number}" * (line in (previous, following.line))
            entry = Entry(data, is_table, f"{path.name}:{line}", place, folder, [])
            with at(place):
                yield from build(entry)
            unused |= dict.fromkeys(entry.set_aside)
            previous = line
    except BadLine as error:
        raise InputError(f"{path}, line {error.line}: {error}") from None
    if not previous:
        raise InputError(f"{path} holds no {form.holds}. Add a row.")
    if unused:
        tell(f"These fields of {path.name} were set aside, and reached neither side: {', '.join(unused)}.")


@contextmanager
def at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
