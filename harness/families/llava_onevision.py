"""LLaVA-OneVision: LLaVA-NeXT with SigLIP and Qwen2, and a limit on the features of one image."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from harness.cases.case import IMAGE_MARK, Turn
from harness.families.forms import chatml
from harness.families.llava_next import LlavaNext


class LlavaOnevision(LlavaNext):
    """Its recipe is for an image that is alone in its prompt. Several are each padded to one tile."""

    name = "llava-onevision"
    recipe_takes_several = False
    model_types = ("llava_onevision",)

    def prompt(self, turns: Sequence[Turn]) -> str | None:
        return None if self.checkpoint.has_chat_template else chatml(turns, f"{IMAGE_MARK}\n")

    @classmethod
    def write_tiny(cls, folder: Path, seed: int) -> None:
        from harness.families.tiny.llava import write_llava_onevision

        write_llava_onevision(folder, seed)

    def _mode(self) -> str:
        return self.checkpoint.config.get("vision_aspect_ratio", "anyres_max_9")

    def _feature_strategy(self) -> str:
        return self.checkpoint.config.get("vision_feature_select_strategy", "full")
