"""Tiny checkpoints of vision models. Importing this package needs no torch, and writing one does."""

from __future__ import annotations

import pkgutil
from pathlib import Path

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.errors import InputError
from harness.tiny.vision.catalogue import DESCRIPTIONS, FAMILY_WRITERS

__all__ = ["MODEL_TYPES", "write_vision"]

MODEL_TYPES: dict[str, str] = {
    **{name: architecture for name, (architecture, _) in FAMILY_WRITERS.items()},
    **{name: description.architecture for name, description in DESCRIPTIONS.items()},
}
"""The architecture of each `model_type` that can be written from its name alone."""


def write_vision(source: str | Checkpoint, folder: Path, seed: int) -> None:
    """Write a tiny checkpoint with its tokenizer and processor into the empty `folder`.

    `source` is one of `MODEL_TYPES`, or a checkpoint of such a type, whose weights are not read.
    """
    model_type = str(source.config.get("model_type")) if isinstance(source, Checkpoint) else source
    if model_type not in MODEL_TYPES:
        known = ", ".join(sorted(MODEL_TYPES))
        raise InputError(f"There is no tiny vision checkpoint for {model_type!r}. Choose one of: {known}.")
    if isinstance(source, Checkpoint):
        from harness.tiny.vision.from_checkpoint import write_shrunk

        write_shrunk(source, MODEL_TYPES[model_type], folder, seed)
    elif source in DESCRIPTIONS:
        from harness.tiny.vision.from_description import write_described

        write_described(source, DESCRIPTIONS[source], folder, seed)
    else:
        pkgutil.resolve_name(f"harness.tiny.families.{FAMILY_WRITERS[source][1]}")(folder, seed)
