"""Qwen2-VL, and Qwen2.5-VL, which prepares its inputs in the same way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from PIL import Image

from harness.core.case import Turn
from harness.families.base import Family, Prepared
from harness.families.qwen2_vl.recipe import IMAGE_PAD, WIDEST_RATIO, Patcher
from harness.families.shared.forms import chatml
from harness.families.shared.settings import flat_args, recipe_settings

IMAGE = f"<|vision_start|>{IMAGE_PAD}<|vision_end|>"

_SETTINGS = [field.name for field in fields(Patcher)]
_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class Qwen2VL(Family):
    name = "qwen2-vl"
    model_types = ("qwen2_vl", "qwen2_5_vl")
    tiny_writer = "harness.tiny.families.qwen2_vl:write_qwen2_vl"

    def prompt(self, turns: Sequence[Turn]) -> str | None:
        return None if self.checkpoint.has_chat_template else chatml(turns, IMAGE)

    def recipe(self, image: Image.Image, processor_args: Mapping[str, Any]) -> Prepared | None:
        patcher = self._patcher(processor_args)
        if patcher is None or max(image.size) > WIDEST_RATIO * min(image.size):
            return None
        return Prepared(patcher.pixels(image), patcher.placeholders(image.size))

    def edge_sizes(self, processor_args: Mapping[str, Any]) -> list[tuple[int, int]]:
        return (self._patcher(processor_args) or self._patcher({}) or Patcher()).edge_sizes()

    def _patcher(self, processor_args: Mapping[str, Any]) -> Patcher | None:
        config = _one_spelling(self.checkpoint.image_processor_config)
        settings = recipe_settings(config, _one_spelling(flat_args(processor_args)), [*_SETTINGS, "size"])
        if settings is None:
            return None
        return Patcher(**{key: settings[key] for key in _SETTINGS if key in settings})


def _one_spelling(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The limits on pixels go by two names. A user's must win over the checkpoint's under either."""
    size = settings.get("size")
    size = size if isinstance(size, Mapping) else {}
    limits = {key: settings.get(key) or size.get(key) or size.get(edge) for key, edge in _LIMITS.items()}
    return {**settings, **{key: value for key, value in limits.items() if value}}
