"""From a case file's bytes to its rows, each with the line on which it starts."""

from __future__ import annotations

import csv
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from harness.cases.files.fields import CONTENT_FIELDS, field_of
from harness.core.errors import InputError
from harness.core.secrets import without_credentials

MAX_BYTES = 2**30
MAX_DEPTH = 64

Record = tuple[int, Any]
Columns = Callable[[str], str | None]
"""Gives the field that a heading stands for."""

_ENCODINGS = [
    "utf_8",
    "utf_16",
    "utf_16_le",
    "utf_16_be",
    "utf_32",
    "cp1252",
    "cp1250",
    "cp1251",
    "mac_roman",
]
_OTHER_FORMATS = {".xlsx", ".xls", ".ods", ".parquet", ".yaml", ".yml", ".toml", ".xml", ".rtf", ".gz"}
_USE_A_FORMAT = "Save it as JSON Lines, JSON, CSV or plain text."
_TOO_DEEP = f"The JSON is nested over {MAX_DEPTH} deep. Remove the deeply nested field."
_WRAPPERS = {"cases", "data", "rows", "prompts", "examples"}
_SPACE = re.compile(r"\s*")
_HEADER_WITHIN = 20
_ONE_COLUMN = "\x1f"  # A separator that text does not hold.


class BadLine(InputError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def read_records(path: Path, tell: Callable[[str], None], field_of: Columns = field_of) -> list[Record]:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{path} is in a format that cannot be read. {_USE_A_FORMAT}")
    text = _without_fence(_read_text(path, tell))
    if not text.strip():
        return []
    is_table = suffix in (".csv", ".tsv")
    if suffix in (".json", ".jsonl", ".ndjson") or (
        not is_table and re.match(r'\s*(\{\s*"|\[\s*[{"])', text)
    ):
        return list(_json_records(text))
    header = _find_header(text, field_of)
    # Spreadsheets save tables as .txt too, but there a header must not be mistakable for a prompt.
    if header and (is_table or header.separator == "\t" or header.known == len(header.cells) > 1):
        return _table_records(text, header, lambda words: tell(f"In {path.name}, {words}"))
    if is_table:
        raise BadLine(1, "No header row names a prompt or image column. Add one, such as: prompt,image")
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _read_text(path: Path, tell: Callable[[str], None]) -> str:
    try:
        too_large = path.stat().st_size > MAX_BYTES
        with path.open("rb") as file:
            data = bytearray()
            # In pieces, because a pipe states no size.
            while not too_large and (piece := file.read(2**20)):
                data += piece
                too_large = len(data) > MAX_BYTES
    except OSError as error:
        shown = without_credentials(path)
        raise InputError(f"Case file {shown} cannot be read: {error.strerror}. Check its path.") from None
    if too_large:
        raise InputError(f"{path} is over the limit of 1 GB. Split it, or give its images as paths.")
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    # The library ranks by how much a reading looks like prose, but prompts hold odd characters on purpose,
    # so valid UTF-8 stands. Of readings that it ranks the same, Windows-1252 is the commonest.
    ranked = sorted(sorted(readings, key=lambda one: "cp1252" not in one.could_be_from_charset))
    reading = min(ranked, key=lambda one: one.encoding != "utf_8" or "\0" in str(one), default=None)
    if reading is None:
        raise InputError(f"{path} is not text in an encoding that can be read. {_USE_A_FORMAT} Use UTF-8.")
    text = str(reading)
    is_guess = reading.encoding != "utf_8" and not reading.bom
    if is_guess and (sample := re.search(r".{0,30}[^\0-\x7f].{0,30}", text)):
        tell(
            f"{path} is not UTF-8, so its encoding was guessed: {reading.encoding}. If {sample[0].strip()!r} "
            "is not what it says, save it as UTF-8."
        )
    # Files that were joined together have a byte-order mark at the start of each part.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadLine(line, f"The file holds a NUL byte, so it is not text. {_USE_A_FORMAT}")
    return text


def _without_fence(text: str) -> str:
    """Drop the Markdown fence around pasted text, keeping the numbers of its lines."""
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text


def _json_records(text: str) -> Iterator[Record]:
    """Rows from a series of JSON values, of which each is a row or a list of rows."""
    reader = _JsonReader(text)
    while reader.peek():
        if reader.take("["):
            while not reader.take("]"):
                yield reader.value(depth=1)
                if not reader.take(",") and reader.peek() != "]":
                    raise BadLine(reader.line, "Invalid JSON: add the ',' or ']' that must follow a row.")
            continue
        line, value = reader.value(depth=0)
        if isinstance(value, dict) and len(value) == 1:
            [(key, rows)] = value.items()
            if key.lower() in _WRAPPERS and isinstance(rows, list):
                yield from ((line, row) for row in rows)
                continue
        yield line, value
        reader.take(",")


class _JsonReader:
    """Steps through JSON text a value at a time, since json.loads does not tell where each began."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.line = 1
        self.decoder = json.JSONDecoder(object_pairs_hook=self._object)

    def peek(self) -> str:
        if space := _SPACE.match(self.text, self.position):
            self._move(space.end())
        return self.text[self.position : self.position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def value(self, depth: int) -> Record:
        self.peek()
        line = self.line
        try:
            value, end = self.decoder.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            remedy = "Check the row's quotes, commas and brackets, and write a backslash as \\\\."
            raise BadLine(line, f"Invalid JSON ({cause}). {remedy}") from None
        except RecursionError:
            raise BadLine(line, _TOO_DEEP) from None
        except BadLine:
            raise
        except ValueError:
            raise BadLine(line, "A number has too many digits. Put it in quotes.") from None
        if depth + _depth(value) > MAX_DEPTH:
            raise BadLine(line, _TOO_DEEP)
        self._move(end)
        return line, value

    def _move(self, end: int) -> None:
        self.line += self.text.count("\n", self.position, end)
        self.position = end

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise BadLine(self.line, f"The field {key!r} is given twice. Keep one.")
            result[key] = value
        return result


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


class _Header(NamedTuple):
    known: int
    """How many of its cells name a field."""
    cells: list[str]
    skipped: int
    separator: str


def _find_header(text: str, field_of: Columns) -> _Header | None:
    """The first of the lines near the top that name the most fields, and have only titles above them."""
    lines = [line[:10_000] for line in itertools.islice(io.StringIO(text[:1_000_000]), _HEADER_WITHIN)]
    stated = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)
    found: list[_Header] = []
    for index, line in enumerate(lines):
        for separator in stated[1] if stated else ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            known = [field for cell in cells if (field := field_of(cell))]
            if CONTENT_FIELDS.intersection(known) and _are_titles(
                lines[:index], separator, cells, found, field_of
            ):
                # With one column, a spreadsheet quotes only its own separator, and nothing says which it is.
                found.append(_Header(len(known), cells, index, separator if len(cells) > 1 else _ONE_COLUMN))
    return max(found, key=lambda header: (header.known, -header.skipped, len(header.cells)), default=None)


def _are_titles(
    above: list[str], separator: str, cells: list[str], earlier: list[_Header], field_of: Columns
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
    return all(map(field_of, named)) or max(widths, default=0) < len(named)


def _table_records(text: str, found: _Header, tell: Callable[[str], None]) -> list[Record]:
    separator = found.separator
    (header_line, header), *rows = _table_rows(text, found.skipped, separator)
    above = (line.strip(f'{separator}" \n') for line in itertools.islice(io.StringIO(text), found.skipped))
    if titles := [line for line in above if line and not line.lower().startswith("sep=")]:
        tell(f"the header is on line {header_line}. What is above was set aside, from {titles[0][:60]!r} on.")
    if repeats := [line for line, cells in rows if cells == header]:
        tell(f"lines that repeat the header were set aside: {len(repeats)}, from line {repeats[0]} on.")
    names = [name for name in header if name]
    if twice := [name for name in names if names.count(name) > 1]:
        raise BadLine(header_line, f"The column {twice[0]!r} is given twice. Rename or remove one.")
    records: list[Record] = []
    for line, cells in rows:
        if cells == header:
            continue
        row = {}
        for column, (name, cell) in enumerate(itertools.zip_longest(header, cells, fillvalue="")):
            if name:
                row[name] = cell
            elif cell and not (column == 0 and cell.isdigit()):  # pandas gives its index no name.
                raise BadLine(
                    line,
                    f"Column {column + 1} ({without_credentials(cell)[:40]!r}) has no name in the header. "
                    f"Name it, or put quotes around text that holds {separator!r}.",
                )
        records.append((line, row))
    return records


def _table_rows(text: str, skipped: int, separator: str) -> list[tuple[int, list[str]]]:
    lines = itertools.islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = [], skipped + 1
    # A data URL is longer than the default limit, which is a global of the user's process.
    limit = csv.field_size_limit(MAX_BYTES)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                rows.append((line, cells))
            line = skipped + reader.line_num + 1
    except csv.Error:
        raise BadLine(
            line,
            'A quote is not closed at the end of its cell. Quote the whole cell, and write " in it as "".',
        ) from None
    finally:
        csv.field_size_limit(limit)
    return rows
