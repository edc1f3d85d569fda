"""Google's vision models."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from harness.tiny.vision.description import (
    HALVES,
    HEAD,
    PATCH,
    SIGLIP,
    SQUARE,
    TEXT,
    TILE,
    TOWER,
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
)

_POOLED = {"patch_size": 8, "pooling_kernel_size": 3, "max_soft_tokens": 70}
_GEMMA4_TEXT = {
    **{key: value for key, value in TEXT.items() if key != "rope_theta"},
    "head_dim": HEAD,
    "global_head_dim": 2 * HEAD,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 30.0,
}


def _gemma4_processor(prefix: str) -> dict[str, Any]:
    return {
        "processor_class": f"{prefix}Processor",
        "image_seq_length": _POOLED["max_soft_tokens"],
        "image_processor": {**_POOLED, "image_processor_type": f"{prefix}ImageProcessor"},
        "video_processor": {**_POOLED, "video_processor_type": f"{prefix}VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": f"{prefix}AudioFeatureExtractor"},
    }


GEMMA4 = Description(
    "Gemma4ForConditionalGeneration",
    config={
        "text_config": {
            **_GEMMA4_TEXT,
            "model_type": "gemma4_text",
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": None,
            # As published. vLLM takes token 0's per-layer input for an image, and Transformers the pad's.
            "pad_token_id": 0,
        },
        "vision_config": {
            **{key: value for key, value in TOWER.items() if key != "image_size"},
            "model_type": "gemma4_vision",
            "patch_size": _POOLED["patch_size"],
            "num_key_value_heads": 2,
            "head_dim": HEAD,
            "position_embedding_size": 640,
            "default_output_length": _POOLED["max_soft_tokens"],
            "use_clipped_linears": True,
            "standardize": True,
        },
        "audio_config": None,
        "vision_soft_tokens_per_image": _POOLED["max_soft_tokens"],
        "boi_token_id": "<|image>",
        "eoi_token_id": "<image|>",
        "image_token_id": "<|image|>",
        "video_token_id": "<|video|>",
        "boa_token_id": "<|audio>",
        "eoa_token_index": "<audio|>",
        "audio_token_id": "<|audio|>",
    },
    image="<|image|>",
    processor=_gemma4_processor("Gemma4"),
    named_tokens={
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "image_token": "<|image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "audio_token": "<|audio|>",
    },
    adds_bos=False,
)

GEMMA4_UNIFIED = replace(
    GEMMA4,
    architecture="Gemma4UnifiedForConditionalGeneration",
    config={
        **GEMMA4.config,
        "text_config": {
            **_GEMMA4_TEXT,
            "model_type": "gemma4_unified_text",
            "layer_types": ["sliding_attention", "full_attention"],
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
        "vision_config": {
            "patch_size": _POOLED["patch_size"],
            "num_soft_tokens": _POOLED["max_soft_tokens"],
            "mm_posemb_size": _POOLED["max_soft_tokens"],
            "mm_embed_dim": 96,
            "output_proj_dims": 96,
        },
    },
    processor=_gemma4_processor("Gemma4Unified"),
)

DESCRIPTIONS = {"gemma4_unified": GEMMA4_UNIFIED, "gemma3": GEMMA3, "paligemma": PALIGEMMA, "gemma4": GEMMA4}
