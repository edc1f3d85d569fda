"""Tiny checkpoints of vision models. Importing this package needs no torch, and writing one does."""

from __future__ import annotations

import pkgutil
from pathlib import Path

from harness.core.checkpoint import Checkpoint
from harness.core.errors import InputError
from harness.families.vision.catalogue import DESCRIPTIONS, FAMILY_WRITERS

__all__ = ["MODEL_TYPES", "write_vision"]

MODEL_TYPES: dict[str, str] = {
    **{name: architecture for name, (architecture, _) in FAMILY_WRITERS.items()},
    **{name: description.architecture for name, description in DESCRIPTIONS.items()},
}
"""The architecture of each `model_type` that can be written from its name alone."""


def write_vision(source: str | Checkpoint, folder: Path, seed: int) -> None:
    """Write a tiny checkpoint with its tokenizer and processor into the empty `folder`."""
    if isinstance(source, Checkpoint) or source not in MODEL_TYPES:
        known = ", ".join(sorted(MODEL_TYPES))
        raise InputError(f"There is no tiny vision checkpoint for {source!r}. Choose one of: {known}.")
    if source in FAMILY_WRITERS:
        pkgutil.resolve_name(f"harness.families.{FAMILY_WRITERS[source][1]}")(folder, seed)
    else:
        from harness.families.vision.writer import write_described

        write_described(source, DESCRIPTIONS[source], folder, seed)
