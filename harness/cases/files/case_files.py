"""Users' case files, read and checked in full before any model loads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.cases.files.fields import FORM, parse_rows
from harness.cases.files.reader import Entry, read_rows
from harness.cases.files.rows import cases_from_row, set_aside
from harness.cases.files.selection import Selection
from harness.core.case import Case
from harness.core.system.progress import say
from harness.media.audio import load_audio
from harness.media.decoding import inspect_video
from harness.media.image import open_picture, picture_from_file


def read_cases(path: str | Path, tell: Callable[[str], None] = say, raw_prompts: bool = False) -> list[Case]:
    """The cases of a JSON Lines, JSON, CSV, TSV or plain text file, each with a name of its own.

    `tell` is given what the user should know about how the file was read.
    """
    return [case for cases in cases_by_row(path, tell, raw_prompts, Selection()).values() for case in cases]


def cases_by_row(
    path: str | Path, tell: Callable[[str], None], raw_prompts: bool, selection: Selection
) -> dict[str, list[Case]]:
    """The same, under the place of each row that is taken."""
    names: Counter[str] = Counter()
    rows: dict[str, list[Case]] = {}
    for place, case in read_rows(path, FORM, partial(_cases, raw_prompts=raw_prompts), tell, selection):
        name = case.name
        while names[name]:
            names[case.name] += 1
            name = f"{case.name} #{names[case.name]}"
        names[name] = 1
        rows.setdefault(place, []).append(replace(case, name=name))
    # Decoding is the slow part, so it waits until every row is known to be sound.
    decoded: dict[str, list[Case]] = {}
    seen: set[object] = set()
    for place, cases in rows.items():
        with selection.row(place):
            _decode_media(cases, seen)
            decoded[place] = cases
    selection.require_a_row()
    return decoded


def media_files(path: str | Path) -> list[Path]:
    """The files that its cases name, with none of them opened."""
    found: list[Any] = []
    for _, case in read_rows(path, FORM, _cases, lambda _: None, Selection(skips=True)):
        found += [case.audio, *(i.source for i in case.images), *(v.source for v in case.videos)]
    return [file for file in found if isinstance(file, Path)]


def _cases(entry: Entry, raw_prompts: bool = False) -> Iterator[tuple[str, Case]]:
    for row in parse_rows(entry.data, raw_prompts):
        entry.set_aside.extend(set_aside(row))
        entry.notes.extend(row.notes)
        yield from ((entry.place, case) for case in cases_from_row(row, entry.folder, entry.name))


def _decode_media(cases: list[Case], seen: set[object]) -> None:
    for case in cases:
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
