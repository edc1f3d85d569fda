"""From JSON text to its rows: a list of them, or a series of values such as JSON Lines."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from harness.cases.files.text import BadLine, Record
from harness.cases.files.values import is_conversation

MAX_DEPTH = 64

_TOO_DEEP = f"The JSON is nested over {MAX_DEPTH} deep. Remove the deeply nested field."
_WRAPPERS = {"cases", "data", "rows", "prompts", "examples"}
_NOT_SPACE = re.compile(r"\S")
_LINE_END = re.compile(r"[^\S\n]*(\n|\Z)")
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")
_LIKE_A_ROW = re.compile(r'\[\s*([^\s{\[]|\{\s*"(role|from|content|value)"\s*:)')
_LOOK_AHEAD = 2**16


def json_records(lines: Iterator[str], by_line: bool, has_pairs: bool) -> Iterator[Record]:
    """`by_line` says that the file is named as JSON Lines. Broken JSON in a list of rows ends the file."""
    reader = _JsonReader(lines)
    if reader.peek() == "[" and not _starts_with_a_row(reader, by_line, has_pairs):
        reader.take("[")
        while not reader.take("]"):
            yield reader.value(depth=1)
            if not reader.take(",") and reader.peek() != "]":
                raise BadLine(reader.line, "Invalid JSON: add the ',' or ']' that must follow a row.")
    while reader.peek():
        try:
            values = reader.values_of_line()
        except BadLine as error:
            yield Record(error.line, error)
            reader.skip_row()
        else:
            for line, value, _ in values:
                yield from (Record(line, row) for row in _rows_in(value, has_pairs))


def _starts_with_a_row(reader: _JsonReader, by_line: bool, has_pairs: bool) -> bool:
    """Whether the list that opens the file is one row, such as a pair or a conversation."""
    text = reader.ahead()
    if not _LIKE_A_ROW.match(text):
        return False
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return by_line and not _LINE_END.match(text, 1)
    is_one_of_many = (by_line and len(value) == 2) or bool(_NOT_SPACE.search(text, end))
    return is_conversation(value) or (has_pairs and is_one_of_many)


def _rows_in(value: Any, has_pairs: bool) -> list[Any]:
    if isinstance(value, dict) and len(value) == 1:
        [(key, rows)] = value.items()
        if key.lower() in _WRAPPERS and isinstance(rows, list):
            return rows
    kinds = (dict, list) if has_pairs else (dict, list, str)
    is_batch = isinstance(value, list) and all(isinstance(row, kinds) for row in value)
    return value if is_batch and not is_conversation(value) else [value]


class _JsonReader:
    """Steps through JSON text a value at a time, since json.loads does not tell where each began."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.lines = lines
        self.text = ""
        """Whole lines, from the one that is being read."""
        self.position = 0
        self.line = 1
        self.repeated: list[str] = []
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

    def ahead(self) -> str:
        """Whole lines from here, and at least one beyond this."""
        self._read_on()
        while len(self.text) - self.position < _LOOK_AHEAD and self._read_on():
            pass
        return self.text[self.position :]

    def values_of_line(self) -> list[Record]:
        """All or none, since a line of other text may begin with a number or a quotation."""
        values: list[Record] = []
        while not (values and _LINE_END.match(self.text, self.position)):
            values.append(self.value(depth=0))
            self.position += self.text.startswith(",", self.position)
        self.take(",")
        return values

    def skip_row(self) -> None:
        """Past a value that cannot be read: its line, and those that are indented under it or close it."""
        indent = self._indent()
        while True:
            self._move(self.text.find("\n", self.position) + 1 or len(self.text))
            if not (first := self.peek()) or (self._indent() <= indent and first not in "]}"):
                return

    def _indent(self) -> int:
        start = self.text.rfind("\n", 0, self.position) + 1
        found = _NOT_SPACE.search(self.text, start)
        return found.start() - start if found else 0

    def value(self, depth: int) -> Record:
        """Raises BadLine if it has no clear end."""
        self.peek()
        self.repeated.clear()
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
        except ValueError:
            raise BadLine(line, "A number has too many digits. Put it in quotes.") from None
        # Counting brackets spares most rows a walk through all of their tokens.
        brackets = sum(self.text.count(bracket, self.position, end) for bracket in "[{")
        if depth + brackets > MAX_DEPTH and depth + _depth(value) > MAX_DEPTH:
            value = BadLine(line, _TOO_DEEP)
        elif self.repeated:
            value = BadLine(line, f"The field {self.repeated[0]!r} is given twice. Keep one.")
        elif not self.text.isascii() and _NOT_UTF_8.search(self.text, self.position, end):
            value = BadLine(line, "It is not UTF-8. Save the whole file as UTF-8.")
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
        if len(result := dict(pairs)) < len(pairs):
            self.repeated += [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
        return result


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
