"""The reader of every file of rows. A kind of check gives it a `Form`, and builds its cases from each row."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from harness.cases.files.form import Form
from harness.cases.files.records import read_records
from harness.cases.files.selection import Selection
from harness.cases.files.text import BadLine, Record
from harness.core.errors import InputError

Built = TypeVar("Built")


class Entry(NamedTuple):
    """A row as its file has it."""

    data: Any
    is_table: bool
    name: str
    """For a row that gives itself none."""
    place: str
    """Within the file, as an error names it. No two rows have the same."""
    folder: Path
    """Where its paths start."""
    set_aside: list[str]
    """Whoever builds from the row adds the keys that went unused."""
    notes: list[str]
    """And what it changed in the row, as words that follow "In FILE,"."""


def read_rows(
    path: str | Path,
    form: Form,
    build: Callable[[Entry], Iterable[Built]],
    tell: Callable[[str], None],
    selection: Selection | None = None,
) -> Iterator[Built]:
    """Holds one row at a time, or a sample. `tell` is given what the user should know about the reading.

    A row gives all that is built from it, or nothing. The caller tells the notes of its own `selection`.
    """
    path, selection = Path(path).expanduser(), selection or Selection()
    selection.file = str(path)
    form = replace(form, max_bytes=math.inf) if selection.sample else form
    unused: dict[str, None] = {}
    notes: dict[str, None] = {}
    for entry in selection.drawn(_entries(path, form, tell, selection)):
        built: list[Built] = []
        with selection.row(entry.place):
            if isinstance(entry.data, BadLine):
                raise entry.data
            built = list(build(entry))
            unused |= dict.fromkeys(entry.set_aside)
            notes |= dict.fromkeys(entry.notes)
        yield from built
    if not selection.total:
        raise InputError(f"{path} holds no {form.holds}. Add a row.")
    selection.require_a_row()
    if unused:
        tell(f"These fields of {path.name} were set aside, and reached neither side: {', '.join(unused)}.")
    for note in notes:
        tell(f"In {path.name}, {note}")


def _entries(path: Path, form: Form, tell: Callable[[str], None], selection: Selection) -> Iterator[Entry]:
    folder, previous = path.absolute().parent, 0
    try:
        records = itertools.chain(read_records(path, form, tell, selection.skips), [Record(0, None)])
        for number, ((line, data, is_table), following) in enumerate(itertools.pairwise(records), 1):
            place = f"line {line}" + f", row {number}" * (line in (previous, following.line))
            if isinstance(data, BadLine) and not selection.skips:
                with selection.row(place):  # Drawn or not, since it may hide other rows.
                    raise data
            yield Entry(data, is_table, f"{path.name}:{line}", place, folder, [], [])
            previous = line
    except BadLine as error:
        raise InputError(f"{path}, line {error.line}: {error}") from None
