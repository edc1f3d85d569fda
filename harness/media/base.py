"""What the rest of the code needs to know about one kind of media."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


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
