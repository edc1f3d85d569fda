"""LLaVA-1.5, which sees an image as one tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from harness.cases.case import Turn
from harness.families import forms
from harness.families.base import Family
from harness.families.recipes import Prepared, edges
from harness.families.recipes.llava import Tower, prepare
from harness.families.recipes.settings import recipe_settings
from harness.families.recipes.steps import BICUBIC, CLIP_MEAN, CLIP_STD

_UNDERSTOOD = ("size", "crop_size", "image_mean", "image_std", "resample")


class Llava(Family):
    name = "llava"
    model_types: ClassVar[tuple[str, ...]] = ("llava",)

    def prompt(self, turns: Sequence[Turn]) -> str | None:
        if self.checkpoint.has_chat_template:
            return None
        is_mistral = self.checkpoint.text_config.get("model_type") == "mistral"
        return forms.mistral(turns) if is_mistral else forms.vicuna(turns)

    def recipe(self, image: Image.Image, processor_args: Mapping[str, Any]) -> Prepared | None:
        tower = self._tower(processor_args)
        if tower is None:
            return None
        config = self.checkpoint.image_processor_config
        # The authors pad, but most converted checkpoints ask for CLIP's crop, and the engines must obey.
        pads = config.get("do_pad") and config.get("image_processor_type", "").startswith("Llava")
        pixels = prepare(image, tower, "pad") if pads else tower.pixels(image)
        return Prepared(pixels, self._tile_tokens(tower))

    def edge_sizes(self, processor_args: Mapping[str, Any]) -> list[tuple[int, int]]:
        tower = self._tower(processor_args) or self._tower({})
        return edges.around_crop(tower.side) if tower else []

    @classmethod
    def write_tiny(cls, folder: Path, seed: int) -> None:
        from harness.families.tiny.llava import write_llava

        write_llava(folder, seed)

    @property
    def _vision(self) -> dict[str, Any]:
        return {"model_type": "clip_vision_model", **self.checkpoint.config.get("vision_config", {})}

    def _tower(self, processor_args: Mapping[str, Any]) -> Tower | None:
        """None unless it is CLIP's or SigLIP's: Pixtral, for one, has this model type too."""
        settings = recipe_settings(self.checkpoint.image_processor_config, processor_args, _UNDERSTOOD)
        if settings is None or not self._vision["model_type"].startswith(("clip", "siglip")):
            return None
        size = settings.get("size")
        crops = isinstance(size, int) or "shortest_edge" in (size or {})
        sides = _lengths(size) | (_lengths(settings.get("crop_size")) if crops else set())
        if len(sides) != 1 or (crops and settings.get("do_center_crop") is False):
            return None
        mean, std = settings.get("image_mean", CLIP_MEAN), settings.get("image_std", CLIP_STD)
        return Tower(sides.pop(), mean, std, crops, settings.get("resample", BICUBIC))

    def _patches(self, tower: Tower) -> int:
        """Along a tile's side."""
        return tower.side // self._vision.get("patch_size", 14)

    def _tile_tokens(self, tower: Tower) -> int:
        """Counted from the model's config. The processor's has its own copy, which can be wrong."""
        has_class_token = self._vision["model_type"].startswith("clip")
        drops_first = self._feature_strategy() == "default"
        return self._patches(tower) ** 2 + has_class_token - drops_first

    def _feature_strategy(self) -> str:
        return self.checkpoint.config.get("vision_feature_select_strategy", "default")


def _lengths(size: int | Mapping[str, int] | None) -> set[int]:
    return {size} if isinstance(size, int) else {length for length in (size or {}).values() if length}
