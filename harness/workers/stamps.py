"""Notes which files an import rested on, so that a later command can tell whether any has changed."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any
from unittest import mock

IMPORTABLE = (".py", ".so", ".pth", ".dist-info", ".egg-info", ".egg-link", ".egg")
OF_INSTALLATIONS = ("*.pth", "*-info/entry_points.txt", "*-info/METADATA", "*-info/PKG-INFO")
CLOCK_STEP = 10**8
"""In nanoseconds. A file's times come from a coarser clock than ours."""
UNSETTLED = "changed during the import"


def stamp(path: str) -> str:
    """This changes with any write to a file, even one that puts its size and its date back.

    A path that ends with a slash is a folder. Its stamp goes on with the names that can be imported from it.
    """
    own = _own_stamp(path)
    with suppress(OSError):
        if path.endswith("/"):
            return "/".join([own, *sorted(entry.name for entry in os.scandir(path) if _is_importable(entry))])
    return own


def first_change(stamps: Mapping[str, str]) -> str | None:
    """An editor's files come and go in a folder, so only its importable names count."""
    for path, known in stamps.items():
        own, _, names = known.partition("/")
        if _own_stamp(path) != own and not (path.endswith("/") and stamp(path).partition("/")[2] == names):
            return path
    return None


def _own_stamp(path: str) -> str:
    try:
        found = os.stat(path)
    except OSError:
        return ""
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


@contextmanager
def stamping(began: int) -> Iterator[dict[str, str]]:
    """Gives the stamps, once the block ends, of all that this process has read since it `began`."""
    stamps = {f"{folder}/": stamp(f"{folder}/") for folder in sys.path}
    tried: set[str] = set()
    get_code = SourceFileLoader.get_code

    def noting(loader: SourceFileLoader, name: str) -> Any:
        tried.add(loader.path)  # One that fails leaves no module, and an engine may go on without it.
        return get_code(loader, name)

    # An audit hook would see more, but it cannot be removed, and would slow every engine.
    with mock.patch.object(SourceFileLoader, "get_code", noting):
        yield stamps
    for path in {*tried, *_loaded(), *_scanned()} - {*stamps, sys.argv[0]}:
        stamps[path] = found = stamp(path)
        written = int(found.split()[-1]) if found and not path.endswith("/") else 0
        if began - CLOCK_STEP <= written <= time.time_ns() + 60 * 10**9:
            stamps[path] = UNSETTLED


def _is_importable(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith("."):
        return False
    return entry.name.endswith(IMPORTABLE) or (entry.is_dir() and os.path.exists(f"{entry.path}/__init__.py"))


def _scanned() -> Iterator[str]:
    """Transformers reads all of its models' files as it is imported, to learn which classes there are."""
    for root in getattr(sys.modules.get("transformers"), "__path__", ()):
        for folder, inner, names in os.walk(root):
            inner[:] = set(inner) - {"__pycache__"}
            yield from (f"{folder}/", *(f"{folder}/{name}" for name in names if name.endswith(".py")))


def _loaded() -> Iterator[str]:
    """The modules and their folders, the libraries that the system loaded, and the installed packages."""
    yield from (f"{folder}/" for folder in list(sys.path_importer_cache) if os.path.isdir(folder))
    for module in list(sys.modules.values()):
        with suppress(AttributeError):  # Asked in the usual way, a lazy module would import itself.
            if isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str):
                yield from [file] * os.path.isabs(file)
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        _, permissions, *_, path = line.split(maxsplit=5)
        if "x" in permissions and path.startswith("/") and not path.startswith(("/memfd:", "/dev/")):
            yield path.removesuffix(" (deleted)")
    for folder in sys.path:
        yield from (str(path) for pattern in OF_INSTALLATIONS for path in Path(folder).glob(pattern))
