"""From a file's lines to its rows, one at a time, each with the line on which it starts."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness.cases.files.form import Form
from harness.cases.files.json_records import json_records
from harness.cases.files.text import MAX_BYTES, USE_A_FORMAT, BadLine, Record, read_lines
from harness.core.errors import InputError
from harness.core.secrets import without_credentials

_OTHER_FORMATS = {".xlsx", ".xls", ".ods", ".parquet", ".yaml", ".yml", ".toml", ".xml", ".rtf", ".gz"}
_JSON_LINES = (".jsonl", ".ndjson")
_LOGGED = re.compile(r"""\s*(\[?(\d{4}-\d\d-\d\d|INFO|DEBUG).*)?\{\s*["'].*\}\s*""")
_HEADING = re.compile(r"\s*([\w.#()/-]+( [\w.#()/-]+){0,2}|Unnamed: \d+)?\s*")
_HEADER_WITHIN = 20
_ONE_COLUMN = "\x1f"  # A separator that text does not hold.


def read_records(
    path: Path, form: Form, tell: Callable[[str], None], skips: bool = False
) -> Iterator[Record]:
    """With `skips`, bytes that are not text spoil only their own row of a JSON file."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{path} is in a format that cannot be read. {USE_A_FORMAT}")
    is_json = suffix in (".json", *_JSON_LINES)
    lines = _without_fence(read_lines(path, tell, form.max_bytes, keeps_damage=skips and is_json))
    if is_json:
        return json_records(lines, suffix in _JSON_LINES, form.has_pairs)
    top: list[str] = []
    filled: list[str] = []
    while len(filled) < _HEADER_WITHIN and (line := next(lines, None)) is not None:
        top.append(line)
        filled += [line[:10_000]] * bool(line.strip())
    if not filled:
        return iter(())
    lines, is_table = itertools.chain(top, lines), suffix in (".csv", ".tsv")
    if not is_table and re.match(r'\s*(\{\s*"|\[\s*\[?\s*[{"])', "".join(top)):
        return json_records(lines, False, form.has_pairs)
    header = _find_header([line[:10_000] for line in top[:_HEADER_WITHIN]], form)
    if header and (is_table or _is_no_prompt(header, top)):
        return _table_records(lines, header, lambda words: tell(f"In {path.name}, {words}"))
    if is_table:
        raise BadLine(1, f"No header row names the columns. Add one, such as: {form.header}")
    if 2 * sum(bool(_LOGGED.fullmatch(line)) for line in filled) > len(filled):
        return json_records(lines, True, form.has_pairs)
    if _has_columns(filled) or (
        header and _widths(header, top).count(len(header.cells)) > 0 and _heads(header)
    ):
        raise BadLine(
            top.index(next(line for line in top if line.strip())) + 1,
            f"The file looks like a table. Save it as .csv or .tsv with a header such as: {form.header}. If "
            "each line is one text, give them as a JSON list.",
        )
    records = (Record(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    if len(filled) > 1 and filled[0].strip().isidentifier() and form.field_of(filled[0]) in form.content:
        tell(f"In {path.name}, the first line, {next(records).data!r}, was taken for a heading.")
    return records


def _is_no_prompt(header: _Header, top: list[str]) -> bool:
    """Spreadsheets save tables as .txt too, but there a header must not be mistakable for a prompt."""
    if header.separator == "\t" or header.known == len(header.cells) > 1:
        return True
    if not (widths := _widths(header, top)):
        return _heads(header) and f"{header.separator} " not in top[header.skipped]
    return _heads(header) and 2 * widths.count(len(header.cells)) > len(widths)


def _heads(header: _Header) -> bool:
    return len(header.cells) > 1 and all(map(_HEADING.fullmatch, header.cells))


def _widths(header: _Header, top: list[str]) -> list[int]:
    """Of the rows below it."""
    below = (line[:1000] for line in top[header.skipped + 1 :])
    return [len(row) for row in csv.reader(below, delimiter=header.separator, skipinitialspace=True) if row]


def _has_columns(lines: list[str]) -> bool:
    """Whether all are cut alike: by tabs, or by a mark that the first line does not use as prose would."""
    for separator in "\t,;|":
        first, *others = (next(csv.reader([line.strip()], delimiter=separator)) for line in lines)
        if len(first) > 1 and others and all(len(row) == len(first) for row in others):
            is_numbered = all(row[0].isdigit() for row in others)
            if separator in "\t|" or is_numbered or all(cell.isidentifier() for cell in first):
                return True
    return False


def _without_fence(lines: Iterator[str]) -> Iterator[str]:
    """Drop the Markdown fence around pasted text, keeping the numbers of its lines."""
    first = next(lines, "")
    if not first.startswith("```"):
        return itertools.chain([first], lines)
    text = first + "".join(lines)
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return io.StringIO(fenced[1] if fenced else text)


class _Header(NamedTuple):
    known: int
    """How many of its cells name a field."""
    cells: list[str]
    skipped: int
    separator: str


def _find_header(lines: list[str], form: Form) -> _Header | None:
    """The first of the lines near the top that name the most fields, and have only titles above them."""
    stated = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)
    found: list[_Header] = []
    for index, line in enumerate(lines):
        for separator in stated[1] if stated else ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            known = [field for cell in cells if (field := form.field_of(cell))]
            if form.content.intersection(known) and _are_titles(lines[:index], separator, cells, found, form):
                # With one column, a spreadsheet quotes only its own separator, and nothing says which it is.
                found.append(_Header(len(known), cells, index, separator if len(cells) > 1 else _ONE_COLUMN))
    return max(found, key=lambda header: (header.known, -header.skipped, len(header.cells)), default=None)


def _are_titles(
    above: list[str], separator: str, cells: list[str], earlier: list[_Header], form: Form
) -> bool:
    """A row of data may hold a word such as `text`. It has a header above it, or rows of its own shape."""
    named = [cell for cell in cells if cell.strip()]
    rows = [
        next(csv.reader([line], delimiter=separator), []) for line in above if not line.startswith("sep=")
    ]
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if any(header.skipped < len(above) and len(header.cells) >= len(named) for header in earlier):
        return False
    if len(named) == 1:
        return len(widths) <= 1 or not widths[-1] or widths == [1, 1]
    return all(map(form.field_of, named)) or max(widths, default=0) < len(named)


def _table_records(lines: Iterator[str], found: _Header, tell: Callable[[str], None]) -> Iterator[Record]:
    separator = found.separator
    above = [line.strip(f'{separator}" \n') for line in itertools.islice(lines, found.skipped)]
    rows = _table_rows(lines, found.skipped, separator)
    header_line, header = next(rows)
    if isinstance(header, BadLine):
        raise header
    if titles := [line for line in above if line and not line.lower().startswith("sep=")]:
        tell(f"the header is on line {header_line}. What is above was set aside, from {titles[0][:60]!r} on.")
    names = [name for name in header if name]
    if twice := [name for name in names if names.count(name) > 1]:
        raise BadLine(header_line, f"The column {twice[0]!r} is given twice. Rename or remove one.")
    repeats = []
    for line, cells in rows:
        if isinstance(cells, BadLine):
            yield Record(line, cells)
        elif cells == header:
            repeats.append(line)
        elif not (separator == "|" and re.fullmatch(r"(:?-{2,}:?)+", "".join(cells))):  # Markdown's rule.
            yield Record(line, _by_heading(line, header, cells, separator), is_table=True)
    if repeats:
        tell(f"lines that repeat the header were set aside: {len(repeats)}, from line {repeats[0]} on.")


def _by_heading(line: int, header: list[str], cells: list[str], separator: str) -> dict[str, str] | BadLine:
    row = {}
    for column, (name, cell) in enumerate(itertools.zip_longest(header, cells, fillvalue="")):
        if name:
            row[name] = cell
        elif cell and not (column == 0 and cell.isdigit()):  # pandas gives its index no name.
            return BadLine(
                line,
                f"Column {column + 1} ({without_credentials(cell)[:40]!r}) has no name in the header. "
                f"Name it, or put quotes around text that holds {separator!r}.",
            )
    return row


def _table_rows(
    lines: Iterator[str], skipped: int, separator: str
) -> Iterator[tuple[int, list[str] | BadLine]]:
    quotes: list[int] = []  # In each line of the row that is being read.

    def counted() -> Iterator[str]:
        for text in lines:
            quotes.append(text.count('"'))
            yield text

    reader = csv.reader(counted(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = skipped + reader.line_num + 1
        quotes.clear()
        cells: list[str] | BadLine
        # A data URL is longer than the default limit, which is a global of the user's process.
        limit = csv.field_size_limit(MAX_BYTES)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            cells = BadLine(
                line,
                'A quote is not closed at its cell\'s end. Quote the whole cell, and write " in it as "".',
            )
            if len(quotes) > 1 or sum(quotes) % 2:  # Nothing says where the next row starts.
                raise cells from None
        finally:
            csv.field_size_limit(limit)
        if isinstance(cells, BadLine) or any(cells):
            yield line, cells
