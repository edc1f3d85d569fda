"""A place for environments that are wanted only for a while, and for uv's downloads, which go with them."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from harness.core.errors import EngineError
from harness.core.system.signals import undisturbed
from harness.runtime.environments.store import folder_size, unfinished_folder


@dataclass(frozen=True)
class TemporaryStore:
    folder: Path
    current: ClassVar[TemporaryStore | None] = None
    """While there is one, whatever the user does not have yet is built in it."""

    @property
    def downloads(self) -> Path:
        return self.folder / "uv"

    def provided(self, name: str) -> Path | None:
        return self.folder / name if (self.folder / name).exists() else None

    def provide(self, name: str, build: Callable[[Path], None]) -> Path:
        try:
            if not self.provided(name):
                build(self.folder / name)
        except BaseException:
            self.remove(name)
            raise
        return self.folder / name

    def remove(self, name: str) -> None:
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def limit_downloads(self, size: float) -> None:
        """They are worth keeping up to `size` bytes, since neighbouring releases share their torch."""
        if folder_size(self.downloads) > size:
            self.remove(self.downloads.name)


@contextmanager
def temporary_store(purpose: str) -> Iterator[TemporaryStore]:
    """`envs list` shows it under `purpose`. What a killed run left there is removed by the next."""
    try:
        folder, lock = unfinished_folder(purpose)
    except OSError as error:
        raise EngineError(
            f"No environment can be built: {error}. Set VLLM_PARITY_CACHE to a folder that is writable."
        ) from error
    try:
        TemporaryStore.current = store = TemporaryStore(folder)
        yield store
    finally:
        with undisturbed():
            TemporaryStore.current = None
            shutil.rmtree(folder, ignore_errors=True)
            Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()
