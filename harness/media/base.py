"""What the rest of the code needs to know about one kind of media."""

from __future__ import annotations

import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.secrets import without_credentials


@dataclass(frozen=True)
class Medium:
    """An item is stored once, as a file named after its content, and both engines load that file."""

    name: str
    """As vLLM's `multi_modal_data` calls it."""
    field: str
    """The field of a `Request` that lists its files."""
    store: Callable[[Any, Path, bool], Path]
    """Write a test's own object into a folder. The last argument asks to leave it raw."""
    load: Callable[[str], Any]
    """A stored file as vLLM takes it. This runs in workers, which may have only NumPy and Pillow."""
    processor_inputs: Callable[[list[Any]], dict[str, Any]]
    """Loaded items as the keyword arguments of a Transformers processor."""
    altered: Callable[[str, Path], Path]
    """Store a very different item of the same size, which leaves the prompt's tokens as they are."""
    thumbnail: Callable[[str], str] | None = None
    """A small picture of a stored file, as a data URL."""
    alike: Callable[[str, str], bool] = lambda _one, _other: False
    """Whether two files with different bytes were made from one source, by different libraries."""


def find_file(path: str | Path, kind: str) -> tuple[Path, tuple[int, ...]]:
    """Its absolute path, and a key for a cache that changes with the file. `kind` is as a message says it."""
    try:
        file = Path(path).expanduser().absolute()
        status = file.stat()
    except (OSError, ValueError, RuntimeError) as error:
        raise unreadable(kind, path, error) from None
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{kind} {path} is not a file. Name each {kind.lower()} file by itself.")
    return file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def unreadable(kind: str, path: str | Path, error: Exception) -> InputError:
    shown, reason = without_credentials(path), getattr(error, "strerror", None) or error
    if isinstance(error, FileNotFoundError):
        return InputError(f"{kind} {shown} does not exist. Check its path.")
    return InputError(f"{kind} {shown[:300]} cannot be read: {reason}. Check its path and permissions.")
