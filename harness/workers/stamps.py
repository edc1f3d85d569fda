"""Notes which files an import rested on, so that a later command can tell whether any has changed."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

NOT_FILES = ("/proc/", "/sys/", "/dev/")
IMPORTABLE = (".py", ".so", ".pth", ".dist-info", ".egg-info", ".egg-link", ".egg")
OF_INSTALLATIONS = ("*.pth", "*-info/entry_points.txt", "*-info/METADATA", "*-info/PKG-INFO")
CLOCK_STEP = 10**8
"""In nanoseconds. A file's times come from a coarser clock than ours."""
UNSETTLED = "changed during the import"


def stamp(path: str) -> str:
    """For a file, this changes with any write, even one that puts its size and its date back.

    A path that ends with a slash stands for the names that can be imported from that folder.
    """
    try:
        if path.endswith("/"):
            return "/".join(sorted(entry.name for entry in os.scandir(path) if _is_importable(entry)))
        found = os.stat(path)
    except OSError:
        return ""
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def first_change(stamps: Mapping[str, str]) -> str | None:
    return next((path for path, known in stamps.items() if stamp(path) != known), None)


@contextmanager
def stamping(began: int) -> Iterator[dict[str, str]]:
    """Gives the stamps, once the block ends, of all that this process has read since it `began`."""
    stamps: dict[str, str] = {}
    files: set[str] = set()
    listening = True

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal listening
        if not listening or event not in ("open", "os.listdir", "os.scandir"):
            return
        if not isinstance(arguments[0], str | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            files.add(path)
        elif event != "open" and f"{path}/" not in stamps:
            listening = False
            stamps[f"{path}/"] = stamp(f"{path}/")
            listening = True

    stamps |= {f"{folder}/": stamp(f"{folder}/") for folder in sys.path}
    sys.addaudithook(hear)
    try:
        yield stamps
    finally:
        listening = False
    for path in map(_source, {*files, *_unheard_files()} - {sys.argv[0]}):
        if not os.path.isdir(path):
            stamps[path] = found = stamp(path)
            if found and began - CLOCK_STEP <= int(found.split()[-1]) <= time.time_ns() + 60 * 10**9:
                stamps[path] = UNSETTLED
    for path in [path for path in stamps if path.startswith(NOT_FILES)]:
        del stamps[path]


def _is_importable(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith("."):
        return False
    return entry.name.endswith(IMPORTABLE) or (entry.is_dir() and os.path.exists(f"{entry.path}/__init__.py"))


def _source(path: str) -> str:
    if path.endswith(".pyc"):
        with suppress(ValueError):
            return source_from_cache(path)
    return path


def _unheard_files() -> Iterator[str]:
    """What Python read as it started, the libraries that the system loaded, and the installed packages."""
    for module in list(sys.modules.values()):
        with suppress(AttributeError):  # Asked in the usual way, a lazy module would import itself.
            if isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str):
                yield from [file] * os.path.isabs(file)
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        _, permissions, *_, path = line.split(maxsplit=5)
        if "x" in permissions and path.startswith("/") and not path.startswith("/memfd:"):
            yield path.removesuffix(" (deleted)")
    for folder in sys.path:
        yield from (str(path) for pattern in OF_INSTALLATIONS for path in Path(folder).glob(pattern))
