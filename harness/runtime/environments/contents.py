"""What an environment has installed, for refusing bad input without importing an engine."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Contents:
    python: str
    """Empty for this process's own."""
    folders: dict[str, Path]
    """Of those packages that it has, by the name that is imported."""
    versions: dict[str, str]
    plugins: list[Path]
    """The code of vLLM's plugins, which may add arguments and models."""

    def files(self, package: str, *patterns: str) -> list[Path]:
        folder = self.folders.get(package)
        return [file for pattern in patterns for file in folder.glob(pattern)] if folder else []

    def text(self, package: str, *patterns: str) -> str:
        return "\n".join(file.read_text(errors="replace") for file in self.files(package, *patterns))


def mentions(places: Iterable[Path], word: str) -> bool:
    """Whether it stands, as a whole word, in any of these files or in the Python files of these folders."""
    plain = word.encode(errors="replace")
    whole = re.compile(rb"%b(?<![\w-]%b)(?![\w-])" % (re.escape(plain), re.escape(plain)))
    files = (file for place in places for file in (place.rglob("*.py") if place.is_dir() else [place]))
    return any(whole.search(file.read_bytes()) for file in files if os.access(file, os.R_OK))
