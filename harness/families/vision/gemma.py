"""Google's vision models."""

from __future__ import annotations

from harness.families.vision.description import (
    HALVES,
    HEAD,
    NESTED_TOWER,
    PATCH,
    SIGLIP,
    SQUARE,
    TEXT,
    TILE,
    WIDTH,
    WINDOW,
    Description,
)

_IMAGE_TOKENS = (TILE // PATCH) ** 2
_NEWLINES = ["\n" * count for count in range(1, 5)]

GEMMA3 = Description(
    "Gemma3ForConditionalGeneration",
    config={
        "text_config": {
            **TEXT,
            "model_type": "gemma3_text",
            "num_hidden_layers": 3,
            "head_dim": HEAD,
            "query_pre_attn_scalar": 48,
            "sliding_window": 2 * WINDOW,
            "sliding_window_pattern": 2,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        # Twice as many patches along each side as tokens, so that the projector pools them.
        "vision_config": {**SIGLIP, "image_size": 2 * TILE},
        "mm_tokens_per_image": _IMAGE_TOKENS,
        "boi_token_index": "<start_of_image>",
        "eoi_token_index": "<end_of_image>",
        "image_token_index": "<image_soft_token>",
    },
    image="<start_of_image>",
    processor={"processor_class": "Gemma3Processor", "image_seq_length": _IMAGE_TOKENS},
    image_processor={
        **HALVES,
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": 2 * TILE, "width": 2 * TILE},
    },
    named_tokens={
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    plain_tokens=_NEWLINES,
    renames=[NESTED_TOWER],
)

PALIGEMMA = Description(
    "PaliGemmaForConditionalGeneration",
    config={
        "text_config": {**TEXT, "model_type": "gemma", "head_dim": HEAD, "num_key_value_heads": 1},
        "vision_config": {**SIGLIP, "projection_dim": WIDTH},
        "hidden_size": WIDTH,
        "projection_dim": WIDTH,
        "image_token_index": "<image>",
    },
    image="",
    processor={"processor_class": "PaliGemmaProcessor"},
    image_processor={
        **HALVES,
        "image_processor_type": "SiglipImageProcessor",
        "size": SQUARE,
        "image_seq_length": _IMAGE_TOKENS,
    },
    plain_tokens=_NEWLINES,
    adds_bos=False,
    renames=[NESTED_TOWER],
)

DESCRIPTIONS = {"gemma3": GEMMA3, "paligemma": PALIGEMMA}
