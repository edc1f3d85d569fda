"""LLaVA-NeXT, which sees the whole image and then its tiles, on the canvas that suits it best."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from harness.families.llava import Llava
from harness.families.recipes import Prepared, edges
from harness.families.recipes.llava import Tower, choose_canvas, feature_map, pooled, prepare
from harness.families.recipes.steps import Size


class LlavaNext(Llava):
    name = "llava-next"
    model_types: ClassVar[tuple[str, ...]] = ("llava_next",)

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

    @classmethod
    def write_tiny(cls, folder: Path, seed: int) -> None:
        from harness.families.tiny.llava import write_llava_next

        write_llava_next(folder, seed)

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
