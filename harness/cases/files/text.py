"""From a file's bytes to its lines of text, one at a time."""

from __future__ import annotations

import io
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from charset_normalizer import from_bytes

from harness.core.errors import InputError
from harness.core.secrets import without_credentials

MAX_BYTES = 2**30
USE_A_FORMAT = "Save it as JSON Lines, JSON, CSV or plain text."

_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "mac_roman"]
_COMMONEST = b"charset=cp1252\n"
"""The library tries a declared encoding first, and keeps it where another fits no better."""
_SAMPLE_BYTES = 2**16


class BadLine(InputError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Record(NamedTuple):
    line: int
    data: Any
    """A `BadLine` for a row that cannot be read, if those after it can."""
    is_table: bool = False


def read_lines(
    path: Path, tell: Callable[[str], None], max_bytes: float = MAX_BYTES, keeps_damage: bool = False
) -> Iterator[str]:
    """Each ends in a line feed, however the file ends its lines.

    `keeps_damage` passes on NUL bytes, and as lone surrogates the bytes of a UTF-8 file that are not UTF-8.
    """
    with ExitStack() as stack:
        file = _open(path, max_bytes, stack)
        try:
            encoding = _encoding(file, path, tell)
        except BadLine:
            if not keeps_damage:
                raise
            encoding = "utf-8"
        file.seek(0)
        text = io.TextIOWrapper(file, encoding, "surrogateescape" if keeps_damage else "strict")
        try:
            for number, line in enumerate(stack.enter_context(text), 1):
                if "\0" in line and not keeps_damage:
                    raise BadLine(number, f"The file holds a NUL byte, so it is not text. {USE_A_FORMAT}")
                # Files that were joined together have a byte-order mark at the start of each part.
                yield line.lstrip("\ufeff")
        except UnicodeError:
            raise InputError(f"{path} is not text in {encoding} throughout. Save it as UTF-8.") from None


def _open(path: Path, max_bytes: float, stack: ExitStack) -> BinaryIO:
    """The file, or a copy of what a pipe holds, since it is read more than once."""
    try:
        file: BinaryIO = stack.enter_context(path.open("rb"))
        if not path.is_file():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            while file.tell() <= max_bytes and (piece := pipe.read(2**20)):
                file.write(piece)
    except OSError as error:
        shown = without_credentials(path)
        raise InputError(f"Case file {shown} cannot be read: {error.strerror}. Check its path.") from None
    if file.seek(0, io.SEEK_END) > max_bytes:
        raise InputError(
            f"{path} is over the limit of 1 GB. Split it, give its images as paths, or use --sample."
        )
    file.seek(0)
    return file


def _encoding(file: BinaryIO, path: Path, tell: Callable[[str], None]) -> str:
    """Unicode is known by its bytes. Only other text is guessed at, since prompts are odd on purpose."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    if encoding != "utf-8" or not (sample := _not_utf_8(file)):
        return encoding
    guess = from_bytes(_COMMONEST + sample, cp_isolation=_CODE_PAGES, threshold=math.inf).best()
    if guess is None or b"\0" in sample:
        raise InputError(f"{path} is not text in an encoding that can be read. {USE_A_FORMAT} Use UTF-8.")
    quoted = re.findall(r"[^\r\n]{0,30}[^\0-\x7f][^\r\n]{0,30}", str(guess))[0].strip()
    tell(
        f"{path} is not UTF-8, so its encoding was guessed: {guess.encoding}. If {quoted!r} is not what it "
        "says, save it as UTF-8."
    )
    return guess.encoding


def _not_utf_8(file: BinaryIO) -> bytes:
    """The first lines that are not UTF-8. No one encoding reads a file in which others are."""
    sample, valid, invalid = b"", 0, 0
    for number, line in enumerate(file, 1):
        try:
            valid = number if not line.decode().isascii() else valid
        except UnicodeDecodeError:
            invalid = invalid or number
            sample += line * (len(sample) < _SAMPLE_BYTES)
        if valid and invalid:
            raise BadLine(invalid, f"It is not UTF-8, and line {valid} is. Save the whole file as UTF-8.")
    return sample
