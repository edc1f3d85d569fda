"""Users' case files, read and checked in full before any model loads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.cases.files.fields import field_of, parse_rows
from harness.cases.files.records import BadLine, Columns, read_records
from harness.cases.files.rows import cases_from_row, set_aside
from harness.core.case import Case
from harness.core.errors import InputError
from harness.core.progress import say
from harness.media.audio import load_audio
from harness.media.decoding import inspect_video
from harness.media.image import open_picture, picture_from_file


def read_cases(path: str | Path, tell: Callable[[str], None] = say, raw_prompts: bool = False) -> list[Case]:
    """The cases of a JSON Lines, JSON, CSV, TSV or plain text file, each with a name of its own.

    `tell` is given what the user should know about how the file was read.
    """
    path = Path(path).expanduser()
    names: Counter[str] = Counter()
    placed, unused = [], []
    for place, line, data in read_rows(path, tell):
        with _at(place):
            rows = parse_rows(data, raw_prompts)
            cases = [
                c for row in rows for c in cases_from_row(row, path.absolute().parent, f"{path.name}:{line}")
            ]
        unused += [name for name in set_aside(rows[0]) if name not in unused]
        for case in cases:
            name = case.name
            while names[name]:
                names[case.name] += 1
                name = f"{case.name} #{names[case.name]}"
            names[name] = 1
            placed.append((place, replace(case, name=name)))
    if unused:
        tell(f"These fields of {path.name} were set aside, and reached neither side: {', '.join(unused)}.")

    # Decoding is the slow part, so it waits until every row is known to be sound.
    _decode_media(placed)
    return [case for _, case in placed]


def media_files(path: str | Path) -> list[Path]:
    """The files that its cases name, with none of them opened."""
    path = Path(path).expanduser().absolute()
    found: list[Any] = []
    for place, _, data in read_rows(path, lambda _: None):
        with _at(place):
            for case in (c for row in parse_rows(data, False) for c in cases_from_row(row, path.parent, "")):
                found += [case.audio, *(i.source for i in case.images), *(v.source for v in case.videos)]
    return [file for file in found if isinstance(file, Path)]


def read_rows(
    path: Path, tell: Callable[[str], None], columns: Columns = field_of
) -> Iterator[tuple[str, int, Any]]:
    """Each row with its place, as an error names it, and its line."""
    try:
        records = read_records(path, tell, columns)
    except BadLine as error:
        raise InputError(f"{path}, line {error.line}: {error}") from None
    if not records:
        raise InputError(f"{path} holds no cases. Add a row with a prompt or an image.")
    rows_on_line = Counter(line for line, _ in records)
    for number, (line, data) in enumerate(records, 1):
        yield f"{path}, line {line}" + (f", row {number}" if rows_on_line[line] > 1 else ""), line, data


def _decode_media(placed: list[tuple[str, Case]]) -> None:
    seen: set[object] = set()
    for place, case in placed:
        with _at(place):
            for picture in case.images:
                if isinstance(picture.source, Path):
                    picture_from_file(picture.source)
                elif picture.source not in seen:
                    open_picture(picture)
                    seen.add(picture.source)
            for clip in case.videos:
                if isinstance(clip.source, Path):
                    inspect_video(clip.source)
            if case.audio and case.audio not in seen:
                load_audio(case.audio)
                seen.add(case.audio)


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
