"""This process's temporary folder. One that a killed process left is removed by the next to start."""

from __future__ import annotations

import atexit
import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

PREFIX = "vllm-parity-scratch-"


@cache
def scratch_folder() -> Path:
    for lock in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/lock"):
        with suppress(OSError), lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX))
    held = (folder / "new").open("w")
    fcntl.flock(held, fcntl.LOCK_EX)
    (folder / "new").rename(folder / "lock")  # Only once it is held may others find it.
    atexit.register(held.close)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@contextmanager
def spool() -> Iterator[Path]:
    """A folder for one run's images and tensors, which therefore take no memory while they wait."""
    with tempfile.TemporaryDirectory(dir=scratch_folder(), ignore_cleanup_errors=True) as folder:
        yield Path(folder)
