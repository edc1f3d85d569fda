"""What the writer must be told about a vision architecture, and the parts that several have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.families.shared.steps import CLIP_MEAN, CLIP_STD

WIDTH = 128
"""The text model's hidden size."""
TOWER_WIDTH = 64
HEAD = 32
"""The smallest head that vLLM's CPU attention kernel takes."""
WINDOW = 48
"""A sliding window that a prompt with one image crosses."""
EXPERT_WIDTH = 96
"""No expert matrix may be square, as Transformers tells Qwen3-VL's two layouts apart by their shapes."""
GLM_OCR_MLP = 3 * WIDTH
"""As published. vLLM gives GLM-OCR's projector the text MLP's width, and Transformers gives it this one."""
PATCH = 14
TILE = 112

TEXT = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": WIDTH // HEAD,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rope_theta": 10000.0,
}
FAMILY_TEXT = {**TEXT, "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
TOWER = {
    "hidden_size": TOWER_WIDTH,
    "intermediate_size": 2 * TOWER_WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": TOWER_WIDTH // HEAD,
    "image_size": TILE,
    "patch_size": PATCH,
}
SIGLIP = {**TOWER, "model_type": "siglip_vision_model", "vision_use_head": False}
SQUARE = {"height": TILE, "width": TILE}
# vLLM reads these from the file alone, where Transformers would fall back on its class's defaults.
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP_COLOURS = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD}


@dataclass(frozen=True)
class Description:
    """A tiny checkpoint of one architecture, spelled as its published checkpoints are."""

    architecture: str
    config: Mapping[str, Any]
    """config.json without the vocabulary. A token's text stands where its id belongs."""
    image: str
    """What the chat template writes for an image. Empty if the model has no template."""
    processor: Mapping[str, Any]
    """processor_config.json. Empty if the checkpoint has none."""
    image_processor: Mapping[str, Any] | None = None
    """preprocessor_config.json, which newer checkpoints nest in `processor`."""
    video_processor: Mapping[str, Any] | None = None
    """video_preprocessor_config.json."""
    video: str = ""
    """What the chat template writes for a video. Empty if it has no place for one."""
    named_tokens: Mapping[str, str] = field(default_factory=dict)
    """The special tokens that the processor reads as attributes of the tokenizer."""
    special_tokens: Sequence[str] = ()
    """Those that neither `config` nor `named_tokens` mentions."""
    plain_tokens: Sequence[str] = ()
    """Ordinary pieces of text that an engine looks up as one token."""
    adds_bos: bool = True
    """Whether the tokenizer puts BOS before a text."""
    chatml: bool = False
    """Whether it has Qwen's tokenizer and turns."""
    family_weights: bool = False
    """Whether its weights are drawn as the families' are, and not as a shrunk model's."""


def tower_renames(tower_type: str) -> dict[str, str]:
    """Patterns in the names that Transformers 5 saves, with what vLLM wants in their place."""
    level = {r"(?<=vision_tower\.)(?!vision_model\.)": "vision_model."}
    return level if tower_type.startswith(("clip", "siglip")) else {}
