"""Florence-2: an image and a task such as `<OD>` go to the encoder, and places come back as tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any, ClassVar

from PIL import Image

from harness.core.case import IMAGE_MARK, Turn
from harness.families.base import Family, Prepared
from harness.families.shared import edges
from harness.families.shared.settings import recipe_settings
from harness.families.shared.steps import BICUBIC, normalise

_BART_TOKENS = {
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
    "forced_bos_token_id": 0,
}
_UNDERSTOOD = ("image_mean", "image_std", "resample")


class Florence2(Family):
    name = "florence2"
    model_types = ("florence2",)
    tiny_writer = "harness.tiny.families.florence2:write_florence2"
    default_prompt = "<MORE_DETAILED_CAPTION>"
    max_images = 1
    # Microsoft's config has this only under text_config. Without it at the top, vLLM 0.8.5 puts BOS before
    # any decoder prompt, and so cannot be given the one that the model was trained on.
    engine_args: ClassVar[Mapping[str, Any]] = {
        "hf_overrides": {"decoder_start_token_id": _BART_TOKENS["decoder_start_token_id"]}
    }
    needs_media = True
    takes_conversations = False
    skip_special_tokens = False
    last_vllm = "0.8.5"
    needs_remote_code = True
    reference_loader = "harness.families.florence2.reference:load"

    def prompt(self, turns: Sequence[Turn]) -> str | None:
        """The image always comes first, and a task token has to stand alone."""
        return "\n".join(turn.text for turn in turns).replace(IMAGE_MARK, "").strip()

    def sanitize(self, text: str) -> str:
        return text.replace("<s>", "").replace("</s>", "")

    def has_vllm_plugin(self) -> bool:
        points = entry_points(group="vllm.general_plugins")
        return any(point.module == "vllm_bart_plugin" for point in points)

    def decoder_prompt(self) -> list[int] | None:
        """Transformers forces BOS as the first output and vLLM does not, so both are given it."""
        return [self._tokens["decoder_start_token_id"], self._tokens["forced_bos_token_id"]]

    def align_encoder_ids(self, ids: list[int]) -> list[int]:
        """vLLM holds the image's place with padding, and Transformers' own layout with `<image>`."""
        placeholder, pad = self.placeholder_id(), self._tokens["pad_token_id"]
        return [pad if token == placeholder else token for token in ids]

    def placeholder_id(self) -> int | None:
        is_microsofts = has_microsoft_layout(self.checkpoint.config)
        return self._tokens["pad_token_id"] if is_microsofts else super().placeholder_id()

    def recipe(self, image: Image.Image, processor_args: Mapping[str, Any]) -> Prepared | None:
        """The whole image is squashed to one size."""
        settings = recipe_settings(self.checkpoint.image_processor_config, processor_args, _UNDERSTOOD)
        if not settings or not self._size or not {"image_mean", "image_std"} <= settings.keys():
            return None
        squashed = image.convert("RGB").resize(self._size, settings.get("resample", BICUBIC))
        pixels = normalise(squashed, settings["image_mean"], settings["image_std"])
        return Prepared(pixels, settings.get("image_seq_length"))

    def edge_sizes(self, processor_args: Mapping[str, Any]) -> list[tuple[int, int]]:
        """Either side of no resize, in both directions and in one."""
        if not self._size:
            return []
        width, height = self._size
        steps = ((-1, -1), (0, 0), (1, 1), (1, 0), (0, 1))
        return edges.distinct((width + across, height + down) for across, down in steps)

    @property
    def _tokens(self) -> dict[str, int]:
        return token_ids(self.checkpoint.config, self.checkpoint.generation_config)

    @property
    def _size(self) -> tuple[int, int] | None:
        size = self.checkpoint.image_processor_config.get("size")
        return (size["width"], size["height"]) if isinstance(size, dict) and size.get("width") else None


def has_microsoft_layout(config: Mapping[str, Any]) -> bool:
    """The other layout is Transformers' own. Its converter keeps Microsoft's keys beside its new ones."""
    vision = config.get("vision_config") or {}
    return "dim_embed" in vision and "embed_dim" not in vision


def token_ids(config: Mapping[str, Any], generation_config: Mapping[str, Any]) -> dict[str, int]:
    sources = (generation_config, config.get("text_config") or {}, _BART_TOKENS)
    return {
        key: next(source[key] for source in sources if source.get(key) is not None) for key in _BART_TOKENS
    }
