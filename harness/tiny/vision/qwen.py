"""Qwen's vision models, and the others that cut an image of any shape into merged patches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from harness.tiny.vision.description import (
    CLIP_COLOURS,
    EXPERT_WIDTH,
    FAMILY_TEXT,
    GLM_OCR_MLP,
    HALVES,
    HEAD,
    PATCH,
    TEXT,
    TOWER,
    TOWER_WIDTH,
    WIDTH,
    WINDOW,
    Description,
)

_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_VIDEO = _IMAGE.replace("image", "video")
_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TOWER = {
    "depth": 2,
    "hidden_size": TOWER_WIDTH,
    "intermediate_size": 2 * TOWER_WIDTH,
    "num_heads": TOWER_WIDTH // HEAD,
    "out_hidden_size": WIDTH,
    "patch_size": PATCH,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
# Windows of 3 by 3 tokens, so that most images have some that are cut short.
_WINDOWED_TOWER = {**_TOWER, "depth": 3, "window_size": 6 * PATCH, "fullatt_block_indexes": [1]}


def _patches(patch: int) -> dict[str, Any]:
    """An image takes from 4 to 144 tokens."""
    token = (2 * patch) ** 2
    size = {"shortest_edge": 4 * token, "longest_edge": 144 * token}
    return {**CLIP_COLOURS, "size": size, "patch_size": patch, "temporal_patch_size": 2, "merge_size": 2}


_PATCHES = {"patch_size": PATCH, "temporal_patch_size": 2}
_QWEN2_TOWER = {"depth": 2, "embed_dim": TOWER_WIDTH, "num_heads": 2, "mlp_ratio": 2, "spatial_merge_size": 2}
QWEN2_VL = Description(
    "Qwen2VLForConditionalGeneration",
    config={
        **FAMILY_TEXT,
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
        "vision_token_id": "<|vision_pad|>",
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "hidden_act": "silu",
        "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
        "vision_config": {**_QWEN2_TOWER, **_PATCHES, "hidden_size": WIDTH},
    },
    image=_IMAGE,
    video=_VIDEO,
    processor={},
    image_processor={
        **CLIP_COLOURS,
        **_PATCHES,
        "processor_class": "Qwen2VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "min_pixels": 4 * 28 * 28,
        "max_pixels": 144 * 28 * 28,
        "merge_size": 2,
    },
    chatml=True,
    family_weights=True,
)

QWEN2_5_VL = Description(
    "Qwen2_5_VLForConditionalGeneration",
    config={
        **TEXT,
        **_TOKENS,
        "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
        "tie_word_embeddings": False,
        "vision_config": {**_WINDOWED_TOWER, "tokens_per_second": 2},
    },
    image=_IMAGE,
    video=_VIDEO,
    processor={"processor_class": "Qwen2_5_VLProcessor"},
    image_processor={**_patches(PATCH), "image_processor_type": "Qwen2VLImageProcessor"},
    chatml=True,
)

_QWEN3_TEXT = {
    **TEXT,
    "num_hidden_layers": 3,
    "head_dim": HEAD,
    "rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True},
    "tie_word_embeddings": False,
}
_QWEN3_TOWER = {**_TOWER, "patch_size": 16, "num_position_embeddings": 64}
_DEEPSTACK_TOWER = {**_QWEN3_TOWER, "depth": 3, "deepstack_visual_indexes": [0, 1]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_WIDTH}
_QWEN3_5_TEXT = {
    **{key: value for key, value in TEXT.items() if key != "rope_theta"},
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 2 * HEAD,
    # vLLM's CPU kernel refuses heads of 32.
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}


def _qwen3(model_type: str, prefix: str, text: dict[str, Any], tower: dict[str, Any]) -> Description:
    pixels = {**_patches(16), **HALVES}
    return Description(
        f"{prefix}ForConditionalGeneration",
        config={
            **_TOKENS,
            "text_config": {**text, "model_type": f"{model_type}_text"},
            "vision_config": {"deepstack_visual_indexes": [], **tower},
            "tie_word_embeddings": False,
        },
        image=_IMAGE,
        video=_VIDEO,
        processor={"processor_class": "Qwen3VLProcessor"},
        image_processor={**pixels, "image_processor_type": "Qwen2VLImageProcessorFast"},
        video_processor={**pixels, "video_processor_type": "Qwen3VLVideoProcessor"},
        chatml=True,
    )


EXAONE4_5 = replace(
    QWEN2_5_VL,
    architecture="Exaone4_5_ForConditionalGeneration",
    config={
        **_TOKENS,
        "text_config": {
            **TEXT,
            "model_type": "exaone4",
            "sliding_window": WINDOW,
            "sliding_window_pattern": 2,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "vision_config": {**_WINDOWED_TOWER, "num_key_value_heads": 1},
        "tie_word_embeddings": False,
    },
    processor={"processor_class": "Exaone4_5_Processor"},
)

_GLM_TOKENS = {
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
}
_GLM_HALF_ROPE = {
    "partial_rotary_factor": 0.5,
    "rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]},
}
_GLM_EXPERTS = {
    "head_dim": HEAD,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "use_qk_norm": False,
}


def _glm(model_type: str, prefix: str, processor: str, text: dict[str, Any]) -> Description:
    return Description(
        f"{prefix}ForConditionalGeneration",
        config={
            **_GLM_TOKENS,
            "text_config": {**TEXT, "model_type": f"{model_type}_text", "attention_bias": True, **text},
            "vision_config": {**_TOWER, "image_size": 8 * PATCH, "intermediate_size": 3 * WIDTH},
            "tie_word_embeddings": False,
        },
        image="<|begin_of_image|><|image|><|end_of_image|>",
        video="<|begin_of_video|><|video|><|end_of_video|>",
        processor={"processor_class": f"{processor}Processor"},
        image_processor={**_patches(PATCH), "image_processor_type": f"{processor}ImageProcessor"},
        video_processor={**_patches(PATCH), "video_processor_type": f"{processor}VideoProcessor"},
        adds_bos=False,
    )


PADDLEOCR_VL = Description(
    "PaddleOCRVLForConditionalGeneration",
    config={
        **TEXT,
        "head_dim": HEAD,
        "use_bias": False,
        "rope_scaling": {"rope_type": "default", "mrope_section": [4, 6, 6]},
        "vision_config": {**TOWER, "spatial_merge_size": 2},
        "vision_start_token_id": "<|IMAGE_START|>",
        "vision_end_token_id": "<|IMAGE_END|>",
        "image_token_id": "<|IMAGE_PLACEHOLDER|>",
        "video_token_id": "<|video_pad|>",
        "tie_word_embeddings": True,  # Later Transformers tie a flat config's head whatever this says.
    },
    image="<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
    processor={"processor_class": "PaddleOCRVLProcessor"},
    image_processor={
        **_patches(PATCH),
        **HALVES,
        "temporal_patch_size": 1,
        "image_processor_type": "PaddleOCRVLImageProcessor",
    },
    named_tokens={"image_token": "<|IMAGE_PLACEHOLDER|>"},
    adds_bos=False,
)

HUNYUAN_VL = Description(
    "HunYuanVLForConditionalGeneration",
    config={
        "text_config": {
            **TEXT,
            "model_type": "hunyuan_vl_text",
            "head_dim": HEAD,
            "rope_scaling": {"type": "xdrope", "alpha": 1000.0, "factor": 1.0, "xdrope_section": [4] * 4},
        },
        "vision_config": {
            **{key: value for key, value in TOWER.items() if key != "image_size"},
            "patch_size": 16,
            "num_key_value_heads": TOWER_WIDTH // HEAD,
            "max_image_size": 256,
            "out_hidden_size": WIDTH,
            "text_hidden_size": WIDTH,
        },
        "image_start_token_id": "<image_start>",
        "image_end_token_id": "<image_end>",
        "image_token_id": "<image>",
    },
    image="<image_start><image><image_end>",
    processor={"processor_class": "HunYuanVLProcessor"},
    image_processor={
        **_patches(16),
        "temporal_patch_size": 1,
        "image_processor_type": "HunYuanVLImageProcessor",
    },
    named_tokens={
        "image_start_token": "<image_start>",
        "image_end_token": "<image_end>",
        "image_token": "<image>",
    },
    adds_bos=False,
)

DESCRIPTIONS = {
    "hunyuan_vl": HUNYUAN_VL,
    "qwen2_vl": QWEN2_VL,
    "qwen2_5_vl": QWEN2_5_VL,
    "qwen3_vl": _qwen3("qwen3_vl", "Qwen3VL", _QWEN3_TEXT, _DEEPSTACK_TOWER),
    "qwen3_vl_moe": _qwen3(
        "qwen3_vl_moe", "Qwen3VLMoe", {**_QWEN3_TEXT, **_EXPERTS, "norm_topk_prob": True}, _DEEPSTACK_TOWER
    ),
    "qwen3_5": _qwen3("qwen3_5", "Qwen3_5", _QWEN3_5_TEXT, _QWEN3_TOWER),
    "qwen3_5_moe": _qwen3(
        "qwen3_5_moe",
        "Qwen3_5Moe",
        {**_QWEN3_5_TEXT, **_EXPERTS, "shared_expert_intermediate_size": 64},
        _QWEN3_TOWER,
    ),
    "exaone4_5": EXAONE4_5,
    "glm4v": _glm("glm4v", "Glm4v", "Glm4v", _GLM_HALF_ROPE),
    "glm4v_moe": _glm("glm4v_moe", "Glm4vMoe", "Glm4v", {**_GLM_HALF_ROPE, **_GLM_EXPERTS}),
    "glm_ocr": _glm(
        "glm_ocr",
        "GlmOcr",
        "Glm46V",
        {
            "head_dim": HEAD,
            "attention_bias": False,
            "intermediate_size": GLM_OCR_MLP,
            "partial_rotary_factor": 1.0,
            "rope_scaling": {"rope_type": "default", "mrope_section": [4, 6, 6]},
        },
    ),
    "paddleocr_vl": PADDLEOCR_VL,
}
