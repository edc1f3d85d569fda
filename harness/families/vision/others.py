"""Vision models that share their design with no other here."""

from __future__ import annotations

from harness.families.vision.description import (
    CLIP_COLOURS,
    HEAD,
    PATCH,
    TEXT,
    TILE,
    TOWER,
    Description,
)

MISTRAL3 = Description(
    "Mistral3ForConditionalGeneration",
    config={
        "text_config": {**TEXT, "model_type": "mistral", "head_dim": HEAD, "sliding_window": None},
        "vision_config": {
            **TOWER,
            "model_type": "pixtral",
            "image_size": 3 * TILE,
            "head_dim": HEAD,
            "hidden_act": "silu",
            "rope_theta": 10000.0,
        },
        "spatial_merge_size": 2,
        "image_token_index": "[IMG]",
        "tie_word_embeddings": False,
    },
    image="[IMG]",
    processor={"processor_class": "PixtralProcessor", "patch_size": PATCH, "spatial_merge_size": 2},
    image_processor={
        **CLIP_COLOURS,
        "image_processor_type": "PixtralImageProcessorFast",
        "patch_size": PATCH,
        "size": {"longest_edge": 3 * TILE},
    },
    special_tokens=["[IMG_BREAK]", "[IMG_END]"],
)

DESCRIPTIONS = {"mistral3": MISTRAL3}
