"""Vision models that share their design with no other here."""

from __future__ import annotations

from harness.tiny.vision.description import (
    CLIP_COLOURS,
    EXPERT_WIDTH,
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

ARIA = Description(
    "AriaForConditionalGeneration",
    config={
        "text_config": {
            **TEXT,
            "model_type": "aria_text",
            "intermediate_size": EXPERT_WIDTH,
            "moe_num_experts": 4,
        },
        # The processor takes images of 490 or 980 pixels, and no other size.
        "vision_config": {**TOWER, "model_type": "idefics3_vision", "image_size": 980},
        "projector_patch_to_query_dict": {"1225": 32, "4900": 64},
        "image_token_index": "<|img|>",
    },
    image="<fim_prefix><|img|><fim_suffix>",
    processor={"processor_class": "AriaProcessor", "size_conversion": {"490": 32, "980": 64}},
    image_processor={"image_processor_type": "AriaImageProcessor", "max_image_size": 980},
    named_tokens={"image_token": "<|img|>"},
    special_tokens=["<fim_prefix>", "<fim_suffix>"],
    adds_bos=False,
)

DESCRIPTIONS = {"aria": ARIA, "mistral3": MISTRAL3}
