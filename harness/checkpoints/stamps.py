"""Tells whether files have changed, as a rule without reading them.

A stamp belongs to a path. One that ends with `/` stands for what can be imported from a folder, and one that
ends with `/*` for the names of a model's files in it.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.checkpoints.model_files import loadable_files

IMPORTABLE = (".py", ".so", ".pth", ".dist-info", ".egg-info", ".egg-link", ".egg")
ABSENT = ""
LARGE = 1 << 24
"""So large a file is sealed only if it is a library, whose start has the linker's digest of the whole."""

Stamps = dict[str, str]


def stamp(path: str) -> str:
    """This changes with any write to a file, even one that puts its size and its date back."""
    if path.endswith("/*"):
        return "\n".join(map(str, loadable_files(Path(path).parent)))
    own = _own_stamp(path)
    with suppress(OSError):
        if path.endswith("/"):
            return "/".join([own, *sorted(entry.name for entry in os.scandir(path) if _is_importable(entry))])
    return own


def sealed(path: str, known: str) -> str:
    """A stamp with its file's checksum, by which it outlasts any coming and going of hard links."""
    is_plain = known.count(" ") == 4 and known == _own_stamp(path) and os.path.isfile(path)  # Not sealed yet.
    checksum = _checksum(path, known) if is_plain else None
    return f"{known} {checksum}" if checksum else known


def holds(path: str, known: str) -> bool:
    if path.endswith("/*"):
        return stamp(path) == known
    own, _, names = known.partition("/")
    if (now := _own_stamp(path)) == own or own.startswith(f"{now} "):
        return True
    if path.endswith("/"):  # An editor's files come and go in a folder, so only its importable names count.
        return stamp(path).partition("/")[2] == names
    # An installer that shares files between environments adds a hard link, which moves the change time.
    before, after = own.split(), now.split()
    if before[:3] != after[:3]:
        return False
    if len(before) == len(after):  # It has no seal.
        return before[3] != after[3]
    return before[5] == _checksum(path, now)


def first_change(stamps: Mapping[str, str]) -> str | None:
    changed = [path for path, known in stamps.items() if not holds(path, known)]
    return next((path.removesuffix("/*") for path in changed), None)


def model_stamps(folder: Path) -> Stamps:
    listing = stamp(f"{folder}/*")
    return {**{file: stamp(file) for file in listing.splitlines()}, f"{folder}/*": listing}


def named_paths(arguments: Any) -> Iterator[Path]:
    """The files and folders that arguments name at any depth, such as a tokenizer or a draft model."""
    if isinstance(arguments, (Mapping, list, tuple)):
        for item in arguments.values() if isinstance(arguments, Mapping) else arguments:
            yield from named_paths(item)
    elif isinstance(arguments, str) and os.path.exists(arguments):
        yield Path(arguments).absolute()


def argument_stamps(arguments: Any) -> Stamps:
    found: Stamps = {}
    for path in named_paths(arguments):
        found |= model_stamps(path) if path.is_dir() else {str(path): stamp(str(path))}
    return found


def _own_stamp(path: str) -> str:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return ABSENT
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_nlink} {found.st_ctime_ns}"


@lru_cache(maxsize=1 << 15)
def _checksum(path: str, known: str) -> str | None:
    """Of the file that has this stamp. None if it has another by now, or is too large."""
    with suppress(OSError), open(path, "rb") as file:
        is_large = int(known.split()[1]) >= LARGE
        data = file.read(1 << 20 if is_large else -1)
        if (not is_large or data.startswith(b"\x7fELF")) and _own_stamp(path) == known:
            return f"{zlib.crc32(data):08x}"
    return None


def _is_importable(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith("."):
        return False
    return entry.name.endswith(IMPORTABLE) or (entry.is_dir() and os.path.exists(f"{entry.path}/__init__.py"))
