"""From a file's lines to its rows, one at a time, each with the line on which it starts."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from harness.cases.files.form import Form
from harness.cases.files.text import MAX_BYTES, USE_A_FORMAT, BadLine, read_lines
from harness.core.errors import InputError
from harness.core.secrets import without_credentials

MAX_DEPTH = 64

_OTHER_FORMATS = {".xlsx", ".xls", ".ods", ".parquet", ".yaml", ".yml", ".toml", ".xml", ".rtf", ".gz"}
_TOO_DEEP = f"The JSON is nested over {MAX_DEPTH} deep. Remove the deeply nested field."
_WRAPPERS = {"cases", "data", "rows", "prompts", "examples"}
_NOT_SPACE = re.compile(r"\S")
_HEADER_WITHIN = 20
_ONE_COLUMN = "\x1f"  # A separator that text does not hold.


class Record(NamedTuple):
    line: int
    data: Any
    is_table: bool = False


def read_records(path: Path, form: Form, tell: Callable[[str], None]) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{path} is in a format that cannot be read. {USE_A_FORMAT}")
    lines = _without_fence(read_lines(path, tell, form.max_bytes))
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_records(lines)
    top, filled = [], 0
    while filled < _HEADER_WITHIN and (line := next(lines, None)) is not None:
        top.append(line)
        filled += bool(line.strip())
    if not filled:
        return iter(())
    lines, is_table = itertools.chain(top, lines), suffix in (".csv", ".tsv")
    if not is_table and re.match(r'\s*(\{\s*"|\[\s*[{"])', "".join(top)):
        return _json_records(lines)
    header = _find_header([line[:10_000] for line in top[:_HEADER_WITHIN]], form)
    # Spreadsheets save tables as .txt too, but there a header must not be mistakable for a prompt.
    if header and (is_table or header.separator == "\t" or header.known == len(header.cells) > 1):
        return _table_records(lines, header, lambda words: tell(f"In {path.name}, {words}"))
    if is_table:
        raise BadLine(1, f"No header row names the columns. Add one, such as: {form.header}")
    return (Record(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _without_fence(lines: Iterator[str]) -> Iterator[str]:
    """Drop the Markdown fence around pasted text, keeping the numbers of its lines."""
    first = next(lines, "")
    if not first.startswith("```"):
        return itertools.chain([first], lines)
    text = first + "".join(lines)
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return io.StringIO(fenced[1] if fenced else text)


def _json_records(lines: Iterator[str]) -> Iterator[Record]:
    """Rows from a series of JSON values, of which each is a row or a list of rows."""
    reader = _JsonReader(lines)
    while reader.peek():
        if reader.take("["):
            while not reader.take("]"):
                yield reader.value(depth=1)
                if not reader.take(",") and reader.peek() != "]":
                    raise BadLine(reader.line, "Invalid JSON: add the ',' or ']' that must follow a row.")
            continue
        line, value, _ = reader.value(depth=0)
        if isinstance(value, dict) and len(value) == 1:
            [(key, rows)] = value.items()
            if key.lower() in _WRAPPERS and isinstance(rows, list):
                yield from (Record(line, row) for row in rows)
                continue
        yield Record(line, value)
        reader.take(",")


class _JsonReader:
    """Steps through JSON text a value at a time, since json.loads does not tell where each began."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.lines = lines
        self.text = ""
        """Whole lines, from the one that is being read."""
        self.position = 0
        self.line = 1
        self.decoder = json.JSONDecoder(object_pairs_hook=self._object)

    def peek(self) -> str:
        while not (found := _NOT_SPACE.search(self.text, self.position)):
            self._move(len(self.text))
            if not self._read_on():
                return ""
        self._move(found.start())
        return found[0]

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
            if error.pos == len(self.text) and self._read_on():
                return self.value(depth)
            at = line + self.text.count("\n", self.position, error.pos)
            cause = f"{error.msg.removesuffix(' at')} at line {at}, column {error.colno}"
            remedy = "Check the row's quotes, commas and brackets, and write a backslash as \\\\."
            raise BadLine(line, f"Invalid JSON ({cause}). {remedy}") from None
        except RecursionError:
            raise BadLine(line, _TOO_DEEP) from None
        except BadLine:
            raise
        except ValueError:
            raise BadLine(line, "A number has too many digits. Put it in quotes.") from None
        # Counting brackets spares most rows a walk through all of their tokens.
        brackets = sum(self.text.count(bracket, self.position, end) for bracket in "[{")
        if depth + brackets > MAX_DEPTH and depth + _depth(value) > MAX_DEPTH:
            raise BadLine(line, _TOO_DEEP)
        self._move(end)
        return Record(line, value)

    def _read_on(self) -> bool:
        """Doubles the text of an unfinished value, so that a long one is parsed only a few times."""
        start = self.text.rfind("\n", 0, self.position) + 1
        pieces, wanted = [self.text[start:]], len(self.text) - self.position
        for line in self.lines:
            pieces.append(line)
            if (wanted := wanted - len(line)) < 0:
                break
        self.text, self.position = "".join(pieces), self.position - start
        return len(pieces) > 1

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
    if titles := [line for line in above if line and not line.lower().startswith("sep=")]:
        tell(f"the header is on line {header_line}. What is above was set aside, from {titles[0][:60]!r} on.")
    names = [name for name in header if name]
    if twice := [name for name in names if names.count(name) > 1]:
        raise BadLine(header_line, f"The column {twice[0]!r} is given twice. Rename or remove one.")
    repeats = []
    for line, cells in rows:
        if cells == header:
            repeats.append(line)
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
        yield Record(line, row, is_table=True)
    if repeats:
        tell(f"lines that repeat the header were set aside: {len(repeats)}, from line {repeats[0]} on.")


def _table_rows(lines: Iterator[str], skipped: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = skipped + reader.line_num + 1
        # A data URL is longer than the default limit, which is a global of the user's process.
        limit = csv.field_size_limit(MAX_BYTES)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            raise BadLine(
                line,
                'A quote is not closed at its cell\'s end. Quote the whole cell, and write " in it as "".',
            ) from None
        finally:
            csv.field_size_limit(limit)
        if any(cells):
            yield line, cells
