"""The folder of built environments.

Each is built under a hidden name and renamed when complete, so whatever has a plain name is finished. Every
build has a hidden name of its own, so an installer that outlives a killed run cannot write into the next one.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from harness.core.errors import EngineError, InputError
from harness.core.system.files import cache_folder

_RECIPE_FILE = "recipe.txt"
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{32}\.partial")
_LINES_SHOWN = 20


@dataclass(frozen=True)
class StoredEnvironment:
    name: str
    state: str  # "ready", "being built" or "unfinished"
    size: int  # bytes, counting files that are hard links into uv's cache
    folder: Path


def environments_folder() -> Path:
    return cache_folder() / "environments"


def provide(
    name: str, recipe: str, entry: str, build: Callable[[Path], None], say: Callable[[str], None]
) -> Path:
    """The folder `name`, which `build` fills unless it was made from `recipe` and has the file `entry`."""
    folder = environments_folder() / name
    try:
        if _is_current(folder, recipe, entry):
            return folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        if _is_locked(name):
            say(f"Waiting for another run, which is building {name}.")
        with _lock(name):
            if not _is_current(folder, recipe, entry):
                _replace(folder, recipe, build)
    except OSError as error:
        raise EngineError(
            f"Could not build {name} in {folder.parent}: {error}. "
            "Set VLLM_PARITY_CACHE to a folder that is writable and has room."
        ) from error
    return folder


def provided(name: str, recipe: str, entry: str) -> Path | None:
    """What `provide` would give, if it would build nothing."""
    folder = environments_folder() / name
    with suppress(OSError):
        return folder if _is_current(folder, recipe, entry) else None
    return None


def unfinished_folder(purpose: str) -> tuple[Path, BaseFileLock]:
    """A hidden folder, and the lock that shows it to be in use. Those of `purpose` that are not in use go."""
    environments_folder().mkdir(parents=True, exist_ok=True)
    for name in _folders_by_name():
        if name.startswith(f"{purpose}-"):
            with suppress(InputError):
                remove_environment(name)
                Path(_lock(name).lock_file).unlink(missing_ok=True)
    name = f"{purpose}-{uuid.uuid4().hex[:8]}"
    lock, folder = _lock(name), _hidden(environments_folder() / name)
    lock.acquire()
    folder.mkdir()
    return folder, lock


def run_program(command: Sequence[str | Path], given: str = "") -> subprocess.CompletedProcess[str]:
    """All that it prints is in `stdout`. It is ended if this process is interrupted."""
    return subprocess.run(
        command,
        # Away from the user's project, whose own uv settings would otherwise apply.
        cwd=environments_folder(),
        env={**os.environ, "NO_COLOR": "1"},
        input=given,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def run_installer(command: Sequence[str | Path], purpose: str) -> None:
    """Run one step of a build."""
    done = run_program(command)
    if done.returncode:
        end = "\n".join(done.stdout.splitlines()[-_LINES_SHOWN:])
        raise EngineError(
            f"Could not {purpose}. Check the version, the network and the free disk space, "
            "or give the path of a Python that has the engine. "
            f"{Path(command[0]).name} exited with {done.returncode}:\n{end}"
        )


def list_environments() -> list[StoredEnvironment]:
    found = []
    for name, folders in sorted(_folders_by_name().items()):
        folder = environments_folder() / name
        state = "being built" if _is_locked(name) else "ready" if folder in folders else "unfinished"
        found.append(StoredEnvironment(name, state, sum(map(folder_size, folders)), folder))
    return found


def remove_environment(name: str) -> None:
    """Remove what `list_environments` calls `name`. The ENGINE that made it also serves as its name."""
    known = _folders_by_name()
    stored = name if name in known else name.replace("vllm@", "vllm-cpu@", 1)
    if stored not in known:
        choices = f"Choose from: {', '.join(sorted(known))}." if known else "None has been built."
        raise InputError(f"There is no environment named {name!r}. {choices}")
    try:
        with _lock(stored).acquire(blocking=False):
            _discard(environments_folder() / stored)
    except Timeout:
        raise InputError(f"{stored} is being built. Wait for that run to end, or stop it.") from None
    except OSError as error:
        raise InputError(f"Could not remove {stored}: {error}. Check the folder's permissions.") from error


def folder_size(folder: Path) -> int:
    """Bytes in a folder that may be changing. Symbolic links are not followed."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                size += os.lstat(os.path.join(parent, name)).st_size
    return size


def _is_current(folder: Path, recipe: str, entry: str) -> bool:
    try:
        return (folder / _RECIPE_FILE).read_bytes() == recipe.encode() and (folder / entry).exists()
    except FileNotFoundError:
        return False


def _replace(folder: Path, recipe: str, build: Callable[[Path], None]) -> None:
    _discard(folder)
    partial = _hidden(folder)
    try:
        build(partial)
        (partial / _RECIPE_FILE).write_bytes(recipe.encode())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _discard(folder: Path) -> None:
    # Hidden first, so that an interrupted removal does not leave half an environment under its plain name.
    with suppress(FileNotFoundError):
        folder.rename(_hidden(folder))
    for leftover in _folders_by_name().get(folder.name, []):
        shutil.rmtree(leftover, ignore_errors=True)


def _hidden(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.partial")


def _folders_by_name() -> dict[str, list[Path]]:
    folders: dict[str, list[Path]] = {}
    for path in environments_folder().glob("*"):
        if partial := _PARTIAL.fullmatch(path.name):
            folders.setdefault(partial[1], []).append(path)
        elif (path / _RECIPE_FILE).is_file():
            folders.setdefault(path.name, []).append(path)
    return folders


def _lock(name: str) -> FileLock:
    return FileLock(environments_folder() / f".{name}.lock")


def _is_locked(name: str) -> bool:
    try:
        with _lock(name).acquire(blocking=False):
            return False
    except Timeout:
        return True
    except OSError:
        return False  # A read-only cache can still be listed.
