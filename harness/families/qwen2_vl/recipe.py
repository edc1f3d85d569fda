"""Qwen2-VL's recipe: the grid of patches, the placeholders, and the labels of a conversation."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from harness.core.case import IMAGE_MARK
from harness.core.errors import InputError
from harness.families.shared import edges
from harness.families.shared.steps import BICUBIC, CLIP_MEAN, CLIP_STD, Size, normalise

IMAGE_PAD = "<|image_pad|>"
IGNORED = -100
WIDEST_RATIO = 200
"""The authors refuse an image that is more elongated."""

_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Patcher:
    min_pixels: int = 56 * 56
    max_pixels: int = 28 * 28 * 1280
    patch_size: int = 14
    merge_size: int = 2
    temporal_patch_size: int = 2
    image_mean: Sequence[float] = CLIP_MEAN
    image_std: Sequence[float] = CLIP_STD
    resample: int = BICUBIC

    @property
    def cell(self) -> int:
        """The side of the square of pixels that one placeholder stands for."""
        return self.patch_size * self.merge_size

    def grid(self, size: Size) -> tuple[int, int, int]:
        """Patches in time, height and width."""
        cells = self._rounded(size)
        area = size[0] * size[1]
        if (fit := self._fit(size)) == "shrink":
            shrink = math.sqrt(area / self.max_pixels)
            cells = [max(1, math.floor(side / shrink / self.cell)) for side in size]
        elif fit == "grow":
            grow = math.sqrt(self.min_pixels / area)
            cells = [math.ceil(side * grow / self.cell) for side in size]
        return 1, cells[1] * self.merge_size, cells[0] * self.merge_size

    def placeholders(self, size: Size) -> int:
        return math.prod(self.grid(size)) // self.merge_size**2

    def pixels(self, image: Image.Image) -> np.ndarray:
        """One row for each patch, with the patches that merge into one token next to each other."""
        _, rows, columns = self.grid(image.size)
        patch, merge = self.patch_size, self.merge_size
        resized = image.convert("RGB").resize((columns * patch, rows * patch), self.resample)
        values = normalise(resized, self.image_mean, self.image_std)
        cut = values.reshape(3, rows // merge, merge, patch, columns // merge, merge, patch)
        patches = np.einsum("cRryKkx->RKrkcyx", cut).reshape(rows * columns, 3, 1, patch * patch)
        # A still image is a clip whose frames are all the same.
        return patches.repeat(self.temporal_patch_size, axis=2).reshape(rows * columns, -1)

    def edge_sizes(self) -> list[Size]:
        cell = self.cell
        # Halves round to even, so two neighbouring changes round in opposite directions.
        rounding = edges.changes(self.grid, edges.widening(3 * cell, 3 * cell), most=2)
        limits = edges.changes(self._fit, edges.squares(cell), most=2)
        thin = edges.changes(self._rounded, [(8 * cell, height) for height in range(4, cell)])
        extreme = [(4 * WIDEST_RATIO, 4), (4, 4)]
        return edges.distinct([*rounding, *edges.turned(rounding[:2]), *limits, *thin, *extreme])

    def _rounded(self, size: Size) -> list[int]:
        return [round(side / self.cell) for side in size]

    def _fit(self, size: Size) -> str:
        area = math.prod(self._rounded(size)) * self.cell**2
        return "shrink" if area > self.max_pixels else "grow" if area < self.min_pixels else "keep"


def image_paths(sample: Mapping[str, Any]) -> list[str]:
    """The images of a training sample, which has either `image` or `images`."""
    return [sample["image"]] if sample.get("image") else list(sample.get("images") or ())


def expand(sample: Mapping[str, Any], placeholders: Sequence[int]) -> list[dict[str, str]]:
    """A sample's `conversations` as messages, with each image's mark replaced by its placeholders."""
    turns = sample["conversations"]
    for turn in turns:
        if turn["from"] not in _ROLES:
            raise InputError(f'A turn is from {turn["from"]!r}. Use "human" or "gpt".')
    marks = sum(turn["value"].count(IMAGE_MARK) for turn in turns if turn["from"] == "human")
    if marks != len(placeholders):
        raise InputError(
            f"The conversation has {marks} {IMAGE_MARK} for {len(placeholders)} images. Give one for each."
        )
    counts = iter(placeholders)
    messages = []
    for turn in turns:
        first, *rest = turn["value"].split(IMAGE_MARK) if turn["from"] == "human" else [turn["value"]]
        text = first + "".join(IMAGE_PAD * next(counts) + piece for piece in rest)
        messages.append({"role": _ROLES[turn["from"]], "content": text})
    return messages


def label(
    messages: Sequence[Mapping[str, str]],
    render: Callable[[Sequence[Mapping[str, str]], bool], str],
    tokenise: Callable[[str], list[int]],
) -> tuple[list[int], list[int]]:
    """The token ids of a conversation, and labels that are `IGNORED` everywhere but on its answers.

    `render(messages, add_generation_prompt)` applies the chat template. It is given the conversation
    from its start each time, so a system message, the template's own included, appears once.
    """
    ids: list[int] = []
    labels: list[int] = []
    done = ""
    for count, message in enumerate(messages, start=1):
        if message["role"] == "system":
            continue
        is_answer = message["role"] == "assistant"
        text = render(messages[:count], not is_answer)
        if not text.startswith(done):
            raise InputError("The turns cannot be labelled. Alternate between a question and its answer.")
        new = tokenise(text[len(done) :])
        ids += new
        labels += new if is_answer else [IGNORED] * len(new)
        done = text
    return ids, labels
