"""Qwen2-VL and Qwen2.5-VL, which share a recipe: patches, placeholders, and a conversation's labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from PIL import Image

from harness.core.case import IMAGE_MARK, Turn
from harness.core.errors import InputError
from harness.families.base import Family, Prepared
from harness.families.shared import edges
from harness.families.shared.forms import chatml
from harness.families.shared.settings import flat_args, recipe_settings
from harness.families.shared.steps import BICUBIC, CLIP_MEAN, CLIP_STD, Size, normalise

IMAGE_PAD = "<|image_pad|>"
IMAGE = f"<|vision_start|>{IMAGE_PAD}<|vision_end|>"
IGNORED = -100
WIDEST_RATIO = 200
"""The authors refuse an image that is more elongated."""

_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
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


_SETTINGS = [field.name for field in fields(Patcher)]


class Qwen2VL(Family):
    name = "qwen2-vl"
    model_types = ("qwen2_vl", "qwen2_5_vl")
    tiny_writer = "harness.tiny.vision:write_qwen2_vl"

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
