"""The three generations of LLaVA. Each extends the one before it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, ClassVar

from PIL import Image

from harness.core.case import IMAGE_MARK, Turn
from harness.families.base import Family, Prepared
from harness.families.llava.recipe import Tower, choose_canvas, feature_map, pooled, prepare
from harness.families.shared import edges, forms
from harness.families.shared.settings import recipe_settings
from harness.families.shared.steps import BICUBIC, CLIP_MEAN, CLIP_STD, Size

_UNDERSTOOD = ("size", "crop_size", "image_mean", "image_std", "resample")


class Llava(Family):
    """LLaVA-1.5, which sees an image as one tile."""

    name = "llava"
    model_types: ClassVar[tuple[str, ...]] = ("llava",)
    tiny_writer = "harness.tiny.vision:write_llava"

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


class LlavaNext(Llava):
    """LLaVA-NeXT, which sees the whole image and then its tiles, on the canvas that suits it best."""

    name = "llava-next"
    model_types: ClassVar[tuple[str, ...]] = ("llava_next",)
    tiny_writer = "harness.tiny.vision:write_llava_next"

    def recipe(self, image: Image.Image, processor_args: Mapping[str, Any]) -> Prepared | None:
        tower = self._tower(processor_args)
        if tower is None or not self._canvases():
            return None
        columns, rows = pooled(self._features(tower, image.size), self._patches(tower), self._mode())
        # Each row of features ends in a newline token.
        placeholders = self._tile_tokens(tower) + (columns + 1) * rows
        return Prepared(prepare(image, tower, self._mode(), self._canvases()), placeholders)

    def edge_sizes(self, processor_args: Mapping[str, Any]) -> list[tuple[int, int]]:
        tower = self._tower(processor_args) or self._tower({})
        if tower is None or not self._canvases():
            return []
        side = tower.side
        canvas = partial(choose_canvas, canvases=self._canvases())
        features = partial(self._features, tower)

        def pools(size: Size) -> bool:
            return pooled(features(size), self._patches(tower), self._mode()) != features(size)

        # A little under a tile high, so that the canvas has padding to drop.
        wide = edges.widening(side // 2, side - side // 8)
        sizes = [
            *edges.changes(canvas, edges.squares(side // 2)),
            *edges.changes(canvas, wide, most=2),
            *edges.changes(canvas, edges.turned(wide)),
            *edges.changes(features, edges.widening(side + side // 4, side // 2)),
            *edges.changes(pools, edges.squares(side)),
            *self._float_traps(tower),
        ]
        return edges.distinct(sizes)

    def _mode(self) -> str:
        return "anyres"

    def _canvases(self) -> list[Size]:
        """Transformers' configs give the height first."""
        return edges.turned(self.checkpoint.image_processor_config.get("image_grid_pinpoints") or ())

    def _features(self, tower: Tower, size: Size) -> Size:
        return feature_map(size, choose_canvas(size, self._canvases()), tower.side, self._patches(tower))

    def _float_traps(self, tower: Tower) -> list[Size]:
        """A size whose rows of features come to a whole number, of which floats fall just short."""
        for canvas in self._canvases():
            columns, rows = (side // tower.side * self._patches(tower) for side in canvas)
            # Padding goes in pairs of rows, so one row fewer shows only if an odd number are left over.
            for kept, width in product(range(rows - 1, 0, -2), range(tower.side, edges.LONGEST_SIDE)):
                height, rest = divmod(width * kept, columns)
                falls_short = not rest and int(height * (columns / width)) < kept
                if falls_short and choose_canvas((width, height), self._canvases()) == canvas:
                    return [(width, height), (height, width)]
        return []


class LlavaOnevision(LlavaNext):
    """LLaVA-NeXT with SigLIP and Qwen2, and a limit on the features of one image.

    Its recipe is for an image that is alone in its prompt. Several are each padded to one tile.
    """

    name = "llava-onevision"
    recipe_takes_several = False
    batches_videos = False
    model_types = ("llava_onevision",)
    tiny_writer = "harness.tiny.vision:write_llava_onevision"

    def prompt(self, turns: Sequence[Turn]) -> str | None:
        return None if self.checkpoint.has_chat_template else forms.chatml(turns, f"{IMAGE_MARK}\n")

    def _mode(self) -> str:
        return self.checkpoint.config.get("vision_aspect_ratio", "anyres_max_9")

    def _feature_strategy(self) -> str:
        return self.checkpoint.config.get("vision_feature_select_strategy", "full")
