"""The warm launchers on this machine, as their files show them.

Each has a folder, inside one that only its owner can open. It holds `socket`, `about.json` from the command
that started it, `import.json` once the engine is imported, and `idle` while no command is connected.
"""

from __future__ import annotations

import json
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from harness.core.errors import EngineError
from harness.core.system.files import cache_folder

TITLES = {"hf": "Transformers", "vllm": "vLLM"}


@dataclass
class Kept:
    home: Path
    about: dict[str, Any]

    @property
    def process(self) -> psutil.Process | None:
        """None once it has ended, even if another process now has its id."""
        with suppress(psutil.Error):
            process = psutil.Process(self.about["pid"])
            if start_of(process.pid) == self.about["start"] and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    @property
    def name(self) -> str:
        return f"{TITLES[self.about['backend']]}, process {self.about['pid']}"

    @property
    def is_retired(self) -> bool:
        return not (self.home / "socket").exists()

    @property
    def idle_since(self) -> float | None:
        with suppress(OSError):
            return (self.home / "idle").stat().st_mtime
        return None

    def imported(self) -> dict[str, Any] | None:
        with suppress(OSError):
            return json.loads((self.home / "import.json").read_bytes())
        return None

    def describe(self) -> str:
        imported, since, megabytes = self.imported(), self.idle_since, 0.0
        state = "in use" if imported else "importing"
        if self.is_retired:
            state = "ends once its command has finished"
        elif since is not None:
            state = f"idle, ends in {(since + self.about['idle_seconds'] - time.time()) / 60:.0f} min"
        if imported and not imported["imports"]:
            state += "; it saves no time, since importing the engine starts CUDA"
        with suppress(psutil.Error):
            megabytes = psutil.Process(self.about["pid"]).memory_info().rss / 1e6
        return f"{self.name}: {state}; {megabytes:.0f} MB; {self.about['python']}"

    def retire(self) -> None:
        """No further command can connect, and it ends when those that are connected have finished."""
        (self.home / "socket").unlink(missing_ok=True)

    def stop(self) -> str:
        """Gives its name. The engines that it has forked belong to their commands, and go on."""
        deadline = time.monotonic() + 10
        while (process := self.process) and time.monotonic() < deadline:
            with suppress(psutil.Error):
                process.kill()
            time.sleep(0.02)
        shutil.rmtree(self.home, ignore_errors=True)
        return self.name


def start_of(pid: int) -> str:
    """The boot and the tick at which a process started. Unlike a date, these stay when the clock is set."""
    with suppress(OSError):
        tick = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + f" {tick}"
    return ""


def warm_folder() -> Path:
    """Machines, containers and users may share a cache folder, but never a launcher."""
    processes = os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns/pid") else 0
    return cache_folder() / f"warm-{socket.gethostname()}-{os.getuid()}-{processes}"


@contextmanager
def locked() -> Iterator[list[Kept]]:
    """Those that are alive, while no other command starts one. What a killed one left is removed."""
    folder = warm_folder()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
        raise EngineError(
            f"Others can open {folder}, so no engine is kept warm there. Remove that folder, or set "
            "VLLM_PARITY_CACHE to one on a file system with Unix permissions."
        )
    with FileLock(folder / "lock"):
        alive = []
        for home in sorted(folder.glob("launcher-*")):
            with suppress(OSError, ValueError):
                if (kept := Kept(home, json.loads((home / "about.json").read_bytes()))).process:
                    alive.append(kept)
                    continue
            shutil.rmtree(home, ignore_errors=True)
        yield alive


def running() -> list[Kept]:
    if not warm_folder().exists():
        return []
    with locked() as alive:
        return sorted(alive, key=lambda kept: kept.about["began"])


@contextmanager
def address(home: Path) -> Iterator[str]:
    """A short path to its socket, since an address holds only about a hundred bytes."""
    descriptor = os.open(home, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
