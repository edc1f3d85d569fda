"""LLaVA-1.5, LLaVA-NeXT and LLaVA-OneVision."""

from __future__ import annotations

from typing import Any

from harness.tiny.vision.description import (
    CLIP_COLOURS,
    FAMILY_TEXT,
    HALVES,
    PATCH,
    SIGLIP,
    SQUARE,
    TILE,
    TOWER,
    Description,
)

_TILE_TOKENS = (TILE // PATCH) ** 2
_LLAMA = {**FAMILY_TEXT, "model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 3}


def _pinpoints(shapes: list[tuple[int, int]]) -> dict[str, Any]:
    return {"image_grid_pinpoints": [[rows * TILE, columns * TILE] for rows, columns in shapes]}


def _with_clip(prefix: str, image_processor: str, grid: dict[str, Any]) -> Description:
    features = {"vision_feature_select_strategy": "default"}
    return Description(
        f"{prefix}ForConditionalGeneration",
        config={
            **features,
            **grid,
            "text_config": _LLAMA,
            "vision_config": {**TOWER, "model_type": "clip_vision_model", "num_hidden_layers": 4},
            "vision_feature_layer": -2,
            "image_token_index": "<image>",
            "image_seq_length": _TILE_TOKENS,
            "tie_word_embeddings": False,
        },
        image="<image>\n",
        processor={
            **features,
            "processor_class": f"{prefix}Processor",
            "patch_size": PATCH,
            "num_additional_image_tokens": 1,
        },
        image_processor={
            **CLIP_COLOURS,
            **grid,
            "image_processor_type": image_processor,
            "size": {"shortest_edge": TILE},
            "crop_size": SQUARE,
        },
        family_weights=True,
    )


# Up to 16 tiles, so that large images pass the limit of 9 and are pooled.
_GRID = _pinpoints([(rows, columns) for rows in range(1, 5) for columns in range(1, 5)])
_FEATURES = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_9"}
_PIXELS = {**HALVES, "size": SQUARE}
ONEVISION = Description(
    "LlavaOnevisionForConditionalGeneration",
    config={
        **_FEATURES,
        **_GRID,
        "text_config": {**FAMILY_TEXT, "model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]},
        "vision_config": SIGLIP,
        "vision_feature_layer": -1,
        "image_token_index": "<image>",
        "video_token_index": "<video>",
        "tie_word_embeddings": False,
    },
    image="<image>\n",
    video="<video>\n",
    processor={**_FEATURES, "processor_class": "LlavaOnevisionProcessor", "num_image_tokens": _TILE_TOKENS},
    image_processor={**_PIXELS, **_GRID, "image_processor_type": "LlavaOnevisionImageProcessor"},
    video_processor={**_PIXELS, "video_processor_type": "LlavaOnevisionVideoProcessor"},
    chatml=True,
    family_weights=True,
)

DESCRIPTIONS = {
    "llava": _with_clip("Llava", "CLIPImageProcessor", {}),
    "llava_next": _with_clip(
        "LlavaNext", "LlavaNextImageProcessor", _pinpoints([(1, 2), (2, 1), (2, 2), (3, 1), (1, 3)])
    ),
    "llava_onevision": ONEVISION,
}
