"""Tiny checkpoints of vision models. Importing this package needs no torch, and writing one does."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.errors import InputError
from harness.tiny.vision import gemma, llava, others, qwen, tiled

DESCRIPTIONS = (
    llava.DESCRIPTIONS | gemma.DESCRIPTIONS | qwen.DESCRIPTIONS | tiled.DESCRIPTIONS | others.DESCRIPTIONS
)
MODEL_TYPES = {name: description.architecture for name, description in DESCRIPTIONS.items()}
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
    else:
        from harness.tiny.vision.from_description import write_described

        write_described(source, DESCRIPTIONS[source], folder, seed)


# For the families to name as their `tiny_writer`.
write_llava = partial(write_vision, "llava")
write_llava_next = partial(write_vision, "llava_next")
write_llava_onevision = partial(write_vision, "llava_onevision")
write_qwen2_vl = partial(write_vision, "qwen2_vl")
