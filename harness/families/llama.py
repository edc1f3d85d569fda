"""Llama, which needs nothing special. It is here for its tiny checkpoint."""

from __future__ import annotations

from pathlib import Path

from harness.families.base import Family


class Llama(Family):
    name = "llama"
    model_types = ("llama",)

    @classmethod
    def write_tiny(cls, folder: Path, seed: int) -> None:
        from harness.families.tiny.text import write_text_model

        write_text_model(folder, "llama", seed)
