"""Tells whether files have changed, without reading them.

A stamp belongs to a path. One that ends with `/` stands for what can be imported from a folder, and one that
ends with `/*` for the names of a model's files in it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.checkpoints.model_files import loadable_files

IMPORTABLE = (".py", ".so", ".pth", ".dist-info", ".egg-info", ".egg-link", ".egg")
ABSENT = ""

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


def holds(path: str, known: str) -> bool:
    if path.endswith("/*"):
        return stamp(path) == known
    own, _, names = known.partition("/")
    if (now := _own_stamp(path)) == own:
        return True
    if path.endswith("/"):  # An editor's files come and go in a folder, so only its importable names count.
        return stamp(path).partition("/")[2] == names
    # An installer that shares files between environments adds a hard link, which moves the change time.
    before, after = own.split(), now.split()
    return before[:3] == after[:3] and before[3] != after[3]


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


def _is_importable(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith("."):
        return False
    return entry.name.endswith(IMPORTABLE) or (entry.is_dir() and os.path.exists(f"{entry.path}/__init__.py"))
