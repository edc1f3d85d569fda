"""PaliGemma, which takes one image and a task such as `caption en`, with no chat template."""

from __future__ import annotations

from collections.abc import Sequence

from harness.core.case import IMAGE_MARK, Turn
from harness.families.base import Family


class PaliGemma(Family):
    name = "paligemma"
    model_types = ("paligemma",)
    default_prompt = "caption en"
    max_images = 1
    needs_media = True
    takes_conversations = False

    def prompt(self, turns: Sequence[Turn]) -> str:
        """The task alone. Each engine puts the image and BOS before it, and a newline after it."""
        return "\n".join(turn.text.replace(IMAGE_MARK, "").strip() for turn in turns)
