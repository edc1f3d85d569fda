"""Where files are kept, and how they are written so that none is ever seen half done."""

from __future__ import annotations

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO


def cache_folder() -> Path:
    """The root of all that is kept between runs. It may not exist yet."""
    if chosen := os.environ.get("VLLM_PARITY_CACHE"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("vllm-parity")


def private_folder(folder: Path) -> bool:
    """Make a folder that only its owner can open, for what holds users' prompts. False if that fails."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    except OSError:
        return False
    return os.access(folder, os.W_OK) and not folder.stat().st_mode & 0o077


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error."""
    path = Path(os.path.realpath(path))  # A link is written through, not replaced.
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes) -> None:
    with atomic_file(path) as file:
        file.write(data)


def write_json(path: Path, data: Mapping[str, Any] | list[Any]) -> None:
    write_atomic(path, (json.dumps(data, indent=2, sort_keys=True) + "\n").encode())


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def remembered_digest(paths: Sequence[str]) -> str:
    """Of the files' contents. They are read once: it is kept for as long as the system sees no write."""
    stats = ((path, os.stat(path)) for path in paths)
    stamps = [(path, s.st_size, s.st_dev, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]
    memo = cache_folder() / "digests" / digest(repr(stamps).encode())
    with suppress(OSError, ValueError):
        if len(known := bytes.fromhex(memo.read_text())) == 16:
            return known.hex()
    contents = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):  # A worker's Python may be too old for `file_digest`.
                contents.update(chunk)
    with suppress(OSError):
        write_atomic(memo, contents.hexdigest()[:32].encode())
    return contents.hexdigest()[:32]


def store(folder: Path, data: bytes, suffix: str) -> Path:
    """Keep `data` in `folder` under a name made from its content, so that equal names mean equal bytes."""
    path = folder / f"{digest(data)}{suffix}"
    if not path.exists():
        write_atomic(path, data)
    return path
