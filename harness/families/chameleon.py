"""Chameleon, whose VQ-GAN turns an image into ordinary tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from harness.core.case import IMAGE_MARK, Turn
from harness.families.base import Family, Prepared
from harness.families.shared import edges
from harness.families.shared.settings import recipe_settings
from harness.families.shared.steps import LANCZOS, centre_crop, normalise


class Chameleon(Family):
    name = "chameleon"
    model_types = ("chameleon",)
    tiny_writer = "harness.tiny.families.chameleon:write_chameleon"
    max_images = 1
    last_vllm = "0.28.0"
    text_skips_processor = True
    text_only_note = (
        "Given text alone, Transformers' processor appends the separator that asks for an answer, and vLLM "
        "does not. This check writes it into the prompt, and gives that to each tokenizer."
    )

    def prompt(self, turns: Sequence[Turn]) -> str | None:
        """It has no roles. Its processor ends the prompt with the separator that asks for an answer."""
        text = "\n".join(turn.text for turn in turns)
        if IMAGE_MARK in text:
            return text
        separator = self.checkpoint.read("tokenizer_config.json").get("sep_token") or ""
        return text + (separator if isinstance(separator, str) else separator["content"])

    def placeholder_id(self) -> int | None:
        return (self.checkpoint.config.get("vocabulary_map") or {}).get(IMAGE_MARK)

    def recipe(self, image: Image.Image, processor_args: Mapping[str, Any]) -> Prepared | None:
        if recipe_settings(self.checkpoint.image_processor_config, processor_args, ()) is None:
            return None
        levels = len(self._vq.get("channel_multiplier", (1, 1, 2, 2, 4)))
        cells = self._side // 2 ** (levels - 1)
        return Prepared(prepare(image, self._side), cells**2)

    def edge_sizes(self, processor_args: Mapping[str, Any]) -> list[tuple[int, int]]:
        return edges.around_crop(self._side)

    @property
    def _vq(self) -> dict[str, Any]:
        return self.checkpoint.config.get("vq_config") or {}

    @property
    def _side(self) -> int:
        return self._vq.get("resolution", 512)


def prepare(image: Image.Image, side: int = 512) -> np.ndarray:
    """The VQ-GAN's input: (3, side, side) in [-1, 1]."""
    scale = side / min(image.size)
    resized = _on_white(image).resize((round(scale * image.width), round(scale * image.height)), LANCZOS)
    return normalise(centre_crop(resized, (side, side)), [0.5] * 3, [0.5] * 3)


def _on_white(image: Image.Image) -> Image.Image:
    values = np.asarray(image.convert("RGBA"))
    opacity = values[..., 3:] / 255
    return Image.fromarray(((1 - opacity) * 255 + opacity * values[..., :3]).astype(np.uint8))
