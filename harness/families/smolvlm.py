"""SmolVLM and Idefics3, which enlarge every image to a fixed long side and cut it into tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from harness.core.case import IMAGE_MARK, Turn
from harness.families.base import Family
from harness.families.shared import edges
from harness.families.shared.settings import flat_args


class SmolVLM(Family):
    name = "smolvlm"
    model_types = ("idefics3", "smolvlm")
    vllm_lacks_video = True

    def prompt(self, turns: Sequence[Turn]) -> str | None:
        if self.checkpoint.has_chat_template:
            return None
        lines = [f"{t.role.title()}:{'' if t.text.startswith(IMAGE_MARK) else ' '}{t.text}" for t in turns]
        return "<end_of_utterance>\n".join([*lines, "Assistant:"])

    def has_place_for_video(self, template: str = "") -> bool:
        """For video, its processor swaps in a template of its own."""
        return True

    def quick_processor_args(self) -> dict[str, Any]:
        """One tile for each image, in place of up to 17."""
        return {"size": {"longest_edge": self._length("max_image_size", {})}}

    def edge_sizes(self, processor_args: Mapping[str, Any]) -> list[tuple[int, int]]:
        """The shape alone sets the grid, so small images reach every change of it."""
        tile = self._length("max_image_size", processor_args)
        long = self._length("size", processor_args)
        width = tile if long > tile else 2 * tile

        def rows(size: tuple[int, int]) -> int:
            return -(-(long * size[1] // size[0]) // tile)

        grids = edges.changes(rows, [(width, height) for height in range(4, width)], most=3)
        # The scaled short side is rounded up to an even number.
        rounding = [(width, width // 2 + extra) for extra in range(3)]
        squares = [(tile + extra, tile + extra) for extra in (-1, 0, 1)]
        return edges.distinct([*grids, *edges.turned(grids[:2]), *rounding, *squares, (width, 4), (4, width)])

    def _length(self, key: str, processor_args: Mapping[str, Any]) -> int:
        size = flat_args(processor_args).get(key) or self.checkpoint.image_processor_config.get(key)
        return size.get("longest_edge", 512) if isinstance(size, Mapping) else 512
