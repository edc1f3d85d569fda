"""Prompt forms that several families fall back on when a checkpoint has no chat template."""

from __future__ import annotations

from collections.abc import Sequence

from harness.core.case import IMAGE_MARK, Turn


def chatml(turns: Sequence[Turn], image: str) -> str:
    """Qwen's form, with `image` at the place of each image."""
    body = "".join(f"<|im_start|>{turn.role}\n{turn.text}<|im_end|>\n" for turn in turns)
    return body.replace(IMAGE_MARK, image) + "<|im_start|>assistant\n"


def vicuna(turns: Sequence[Turn]) -> str:
    forms = {"system": "{} ", "user": "USER: {} ", "assistant": "ASSISTANT: {}</s>"}
    return "".join(forms[turn.role].format(_own_line(turn.text)) for turn in turns) + "ASSISTANT:"


def mistral(turns: Sequence[Turn]) -> str:
    forms = {"system": "{}\n\n", "user": "[INST] {} [/INST]", "assistant": " {}</s>"}
    return "".join(forms[turn.role].format(_own_line(turn.text)) for turn in turns)


def _own_line(text: str) -> str:
    return text.replace(f"{IMAGE_MARK}\n", IMAGE_MARK).replace(IMAGE_MARK, f"{IMAGE_MARK}\n")
