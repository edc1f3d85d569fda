"""For the reference cache: what Transformers imported and read while it computed the entries.

That is known only afterwards, so it cannot be part of a key. Each entry belongs to a manifest, which lists it
all by content, and is used only while that manifest holds. A fresh install of the same packages keeps it.
"""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from harness.checkpoints.stamps import ABSENT, Stamps, first_change, holds, stamp
from harness.core.system.files import digest, remembered_digest, write_atomic

MANIFESTS_TRIED = 4
FEW = 100
LARGE = 1 << 24
LIBRARY_ENDS = 1 << 20
"""A large library is known by its size and its ends. Its start has the linker's digest of the whole."""


@dataclass
class Manifest:
    path: Path
    model: Path
    """A file in this folder is listed by its path from there, so a copy of the model must match too."""
    files: dict[str, list[str]] = field(default_factory=dict)
    """Each path's stamp and content."""
    variables: dict[str, str] = field(default_factory=dict)
    """Digests of their values, since some are secrets."""

    @classmethod
    def find(cls, folder: Path, key: str, model: Path, variables: Mapping[str, str]) -> Manifest:
        """One of this key that holds, or else a new one."""
        with suppress(OSError):
            paths = sorted(folder.glob(f"{key}-*.json"), key=lambda path: -path.stat().st_mtime)
            for path in paths[:MANIFESTS_TRIED]:
                with suppress(OSError, ValueError, TypeError):
                    found = cls(path, model, **json.loads(path.read_bytes()))
                    if found.holds(variables):
                        with suppress(OSError):
                            path.touch()
                        return found
        return cls(folder / f"{key}-{uuid.uuid4().hex}.json", model)

    @property
    def stamps(self) -> Stamps:
        return {os.path.join(self.model, name): known for name, (known, _) in self.files.items()}

    def holds(self, variables: Mapping[str, str]) -> bool:
        if any(known != _value(variables, name) for name, known in self.variables.items()):
            return False
        for name, (known, content) in self.files.items():
            if not holds(path := os.path.join(self.model, name), known):
                self.files[name] = [stamp(path), content]
                if _content(path) != content:
                    return False
        return True

    def save(self, read: Stamps, names: set[str], variables: Mapping[str, str]) -> bool:
        """Add what a worker read. False if that has changed since, or the manifest no longer holds."""
        fresh = {p: known for p, known in read.items() if self._name(p) not in self.files}
        digests = self._digests_in_latest() if len(fresh) > FEW else {}
        added = {
            self._name(p): digests[p] if digests.get(p, [None])[0] == known else [known, _content(p)]
            for p, known in fresh.items()
        }
        if first_change(read) or not self.holds(variables):
            return False
        if not added and names <= self.variables.keys() and self.path.exists():
            return True
        self.files |= added
        self.variables |= {name: _value(variables, name) for name in names}
        with FileLock(self.path.with_name("lock")):
            if self.path.exists():  # Another run may have added entries that rest on further files.
                stored = json.loads(self.path.read_bytes())
                files, values = stored["files"], stored["variables"]
                if _contradict(files, self.files) or _contradict(values, self.variables):
                    return False
                self.files, self.variables = files | self.files, values | self.variables
            write_atomic(self.path, json.dumps({"files": self.files, "variables": self.variables}).encode())
        return True

    def _name(self, path: str) -> str:
        return path.removeprefix(f"{self.model}/") or "./"

    def _digests_in_latest(self) -> dict[str, list[Any]]:
        """Another model's manifest has read nearly the same thousands of files."""
        with suppress(OSError, ValueError, KeyError):
            latest = max(self.path.parent.glob("*.json"), key=lambda path: path.stat().st_mtime)
            return json.loads(latest.read_bytes())["files"]
        return {}


def _contradict(one: Mapping[str, list[str] | str], other: Mapping[str, list[str] | str]) -> bool:
    both = ((one[name], other[name]) for name in one.keys() & other.keys())
    return any(a[1:] != b[1:] if isinstance(a, list) else a != b for a, b in both)


def _value(variables: Mapping[str, str], name: str) -> str:
    return digest(json.dumps(variables.get(name)).encode())


def _content(path: str) -> str:
    if path.endswith("/"):
        return digest(os.fsencode(stamp(path).partition("/")[2]))
    if not os.path.isfile(path):
        return ABSENT
    try:
        if (size := os.path.getsize(path)) < LARGE:
            return digest(Path(path).read_bytes())
        with open(path, "rb") as file:
            if not (start := file.read(LIBRARY_ENDS)).startswith(b"\x7fELF"):
                return remembered_digest([path])
            file.seek(-LIBRARY_ENDS, os.SEEK_END)
            return digest(start + file.read() + str(size).encode())
    except PermissionError:
        return ABSENT
