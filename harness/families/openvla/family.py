"""Prismatic and OpenVLA, which put an image's patches straight after the prompt's first token."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from harness.core.case import IMAGE_MARK, Turn
from harness.core.errors import InputError
from harness.families.base import Family, Prepared
from harness.families.shared import edges, forms
from harness.families.shared.settings import recipe_settings
from harness.families.shared.steps import BICUBIC, centre_on, mean_colour, normalise, resize_short_side

CONTEXT = 2048
STRATEGIES = ("resize-naive", "resize-crop", "letterbox")


@dataclass(frozen=True)
class Backbone:
    size: int
    mean: Sequence[float]
    std: Sequence[float]
    resample: int = BICUBIC


class OpenVla(Family):
    name = "openvla"
    model_types = ("openvla", "prismatic")
    tiny_writer = "harness.tiny.families.openvla:write_openvla"
    default_prompt = "What action should the robot take to pick up the red object?"
    max_images = 1
    # The published configs leave Llama's context unsaid, and vLLM refuses more than its default.
    engine_args: ClassVar[Mapping[str, Any]] = {"max_model_len": CONTEXT}
    takes_conversations = False
    reference_loader = "harness.families.openvla.reference:load"

    def prompt(self, turns: Sequence[Turn]) -> str | None:
        """The last space becomes the empty token that the authors append before they predict an action."""
        plain = [replace(turn, text=turn.text.replace(IMAGE_MARK, "").strip()) for turn in turns]
        if self.checkpoint.config.get("llm_backbone_id", "").startswith("vicuna"):
            return f"{forms.vicuna(plain)} "
        form = {"system": "{}\n", "user": "In: {}\nOut: ", "assistant": "{}</s>"}
        return "".join(form[turn.role].format(turn.text) for turn in plain)

    def placeholder_id(self) -> int | None:
        return placeholder_id(self.checkpoint.config)

    def recipe(self, image: Image.Image, processor_args: Mapping[str, Any]) -> Prepared | None:
        settings = recipe_settings(self.checkpoint.image_processor_config, processor_args, ())
        return Prepared(pixels(image, settings), patches(self.checkpoint.config)) if settings else None

    def edge_sizes(self, processor_args: Mapping[str, Any]) -> list[tuple[int, int]]:
        """The odd margins among these are also where a letterbox comes out one pixel off square."""
        return edges.around_crop(backbones(self.checkpoint.image_processor_config)[0].size)


def placeholder_id(config: Mapping[str, Any]) -> int:
    """The authors have no placeholder. Both sides show the patches as padding, or as the token named."""
    return config.get("image_token_index", config.get("pad_token_id", 32000))


def patches(config: Mapping[str, Any]) -> int:
    """Fused towers have the same grid, and timm's names give the size of a patch."""
    tower = (config.get("timm_model_ids") or [""])[0]
    patch = re.search(r"patch(\d+)", tower)
    if not patch or not config.get("image_sizes"):
        raise InputError("config.json lacks timm_model_ids or image_sizes. Copy them from its base model's.")
    return (config["image_sizes"][0] // int(patch[1])) ** 2


def pixels(image: Image.Image, settings: Mapping[str, Any]) -> np.ndarray:
    return prepare(image, backbones(settings), settings.get("image_resize_strategy", "letterbox"))


def backbones(settings: Mapping[str, Any]) -> list[Backbone]:
    """From preprocessor_config.json.

    The authors' processor derives `tvf_normalize_params` from `means` and `stds`, but a saved copy wins.
    Their converter saves one that is rounded to bfloat16.
    """
    try:
        saved = settings.get("tvf_normalize_params")
        norms = [(norm["mean"], norm["std"]) for norm in saved or ()]
        norms = norms or list(zip(settings["means"], settings["stds"], strict=True))
        return [
            Backbone(size[-1], mean, std, Image.Resampling[filter_name.upper()])
            for size, (mean, std), filter_name in zip(
                settings["input_sizes"], norms, settings["interpolations"], strict=True
            )
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"preprocessor_config.json does not describe each Prismatic tower ({error!r}). "
            "Copy it from the checkpoint's base model."
        ) from None


def prepare(image: Image.Image, backbones: Sequence[Backbone], strategy: str) -> np.ndarray:
    """The pixels of one image: three channels for each backbone, then rows and columns."""
    if strategy not in STRATEGIES:
        raise InputError(f"The resize strategy {strategy!r} is unknown. Use one of: {', '.join(STRATEGIES)}.")
    image = image.convert("RGB")
    if strategy == "letterbox":
        image = _letterbox(image, mean_colour(backbones[-1].mean))
    views = []
    for backbone in backbones:
        if strategy == "resize-naive":
            view = image.resize((backbone.size, backbone.size), backbone.resample)
        else:
            view = _crop(resize_short_side(image, backbone.size, backbone.resample), backbone.size)
        views.append(normalise(view, backbone.mean, backbone.std))
    return np.concatenate(views)


def _letterbox(image: Image.Image, colour: tuple[int, ...]) -> Image.Image:
    """Both ends get the same margin, so an odd difference leaves the result one pixel off square."""
    width, height = (side + (max(image.size) - side) // 2 * 2 for side in image.size)
    return centre_on(image, (width, height), colour)


def _crop(image: Image.Image, size: int) -> Image.Image:
    """The authors crop with torchvision, which rounds a half-pixel offset to the even side, not down."""
    left, top = (round((side - size) / 2) for side in image.size)
    return image.crop((left, top, left + size, top + size))
