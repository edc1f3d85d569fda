"""Vision models that cut a large image into square tiles."""

from __future__ import annotations

from typing import Any

from harness.tiny.vision.description import (
    EXPERT_WIDTH,
    HALVES,
    HEAD,
    PATCH,
    SIGLIP,
    SQUARE,
    TEXT,
    TILE,
    TOWER,
    TOWER_WIDTH,
    WIDTH,
    WINDOW,
    Description,
)

_TILE_TOKENS = (TILE // PATCH // 2) ** 2


def _idefics(prefix: str, **more: Any) -> Description:
    return Description(
        f"{prefix}ForConditionalGeneration",
        config={
            "text_config": {**TEXT, "model_type": "llama"},
            "vision_config": TOWER,
            "scale_factor": 2,
            "image_token_id": "<image>",
            "pad_token_id": "<pad>",
            "tie_word_embeddings": False,
        },
        image="<image>",
        processor={"processor_class": f"{prefix}Processor", "image_seq_len": _TILE_TOKENS},
        image_processor={
            "image_processor_type": f"{prefix}ImageProcessor",
            "size": {"longest_edge": 2 * TILE},
            "max_image_size": {"longest_edge": TILE},
        },
        special_tokens=[
            "<fake_token_around_image>",
            "<end_of_utterance>",
            "<global-img>",
            *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
        ],
        adds_bos=False,
        **more,
    )


INTERNVL = Description(
    "InternVLForConditionalGeneration",
    config={
        "text_config": {**TEXT, "model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]},
        "vision_config": {
            **TOWER,
            "image_size": [TILE, TILE],
            "patch_size": [PATCH, PATCH],
            "attention_bias": True,
            "use_qk_norm": True,
        },
        "image_seq_length": _TILE_TOKENS,
        "image_token_id": "<IMG_CONTEXT>",
        "tie_word_embeddings": False,
    },
    image="<IMG_CONTEXT>\n",
    video="<video>\n",
    processor={"processor_class": "InternVLProcessor", "image_seq_length": _TILE_TOKENS},
    image_processor={"image_processor_type": "GotOcr2ImageProcessorFast", "size": SQUARE, "max_patches": 6},
    video_processor={"video_processor_type": "InternVLVideoProcessor", "size": SQUARE},
    named_tokens={
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    },
    chatml=True,
)

LLAMA4 = Description(
    "Llama4ForConditionalGeneration",
    config={
        "text_config": {
            **TEXT,
            "model_type": "llama4_text",
            "head_dim": HEAD,
            "intermediate_size": EXPERT_WIDTH,
            "intermediate_size_mlp": 2 * WIDTH,
            "num_local_experts": 4,
            "interleave_moe_layer_step": 2,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 128,
            "floor_scale": WINDOW,
        },
        "vision_config": {
            **TOWER,
            "intermediate_size": 4 * TOWER_WIDTH,
            "projector_input_dim": 96,
            "projector_output_dim": 96,
            "vision_output_dim": 96,
        },
        "boi_token_index": "<|image_start|>",
        "eoi_token_index": "<|image_end|>",
        "image_token_index": "<|patch|>",
        "tie_word_embeddings": False,
    },
    image="<|image|>",
    processor={"processor_class": "Llama4Processor", "patch_size": PATCH},
    image_processor={"image_processor_type": "Llama4ImageProcessorFast", "size": SQUARE, "max_patches": 6},
    special_tokens=["<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>"],
)

COHERE2_VISION = Description(
    "Cohere2VisionForConditionalGeneration",
    config={
        "text_config": {
            **TEXT,
            "model_type": "cohere2",
            "architectures": ["Cohere2ForCausalLM"],
            "logit_scale": 0.5,
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "vision_config": SIGLIP,
        "alignment_intermediate_size": 3 * WIDTH,
        "adapter_layer_norm_eps": 1e-6,
        "image_token_id": "<|IMG_PATCH|>",
    },
    image="<|IMG_PATCH|>",
    processor={"processor_class": "Cohere2VisionProcessor"},
    image_processor={
        **HALVES,
        "image_processor_type": "Cohere2VisionImageProcessorFast",
        "size": SQUARE,
        "max_patches": 6,
        "patch_size": TILE // PATCH // 2,
    },
    named_tokens={
        "boi_token": "<|START_OF_IMG|>",
        "eoi_token": "<|END_OF_IMG|>",
        "image_token": "<|IMG_PATCH|>",
        "img_line_break_token": "<|IMG_LINE_BREAK|>",
    },
)

_LFM2_TILES = {
    "tile_size": 128,
    "encoder_patch_size": 16,
    "downsample_factor": 2,
    "min_tiles": 2,
    "max_tiles": 6,
    "min_image_tokens": 16,
    "max_image_tokens": 80,
    "max_pixels_tolerance": 2.0,
    "do_image_splitting": True,
    "use_thumbnail": True,
}
LFM2_VL = Description(
    "Lfm2VlForConditionalGeneration",
    config={
        **_LFM2_TILES,
        "text_config": {
            **TEXT,
            "model_type": "lfm2",
            "architectures": ["Lfm2ForCausalLM"],
            "layer_types": ["conv", "full_attention"],
            "block_dim": WIDTH,
            "conv_dim": WIDTH,
            "block_ff_dim": 3 * WIDTH,
        },
        "vision_config": {
            **SIGLIP,
            "model_type": "siglip2_vision_model",
            "patch_size": 16,
            "num_patches": 64,
        },
        "projector_hidden_size": 96,
        "image_token_id": "<image>",
    },
    image="<image>",
    processor={"processor_class": "Lfm2VlProcessor"},
    image_processor={**_LFM2_TILES, "image_processor_type": "Lfm2VlImageProcessorFast"},
    named_tokens={
        "image_token": "<image>",
        "image_start_token": "<|image_start|>",
        "image_end_token": "<|image_end|>",
        "image_thumbnail": "<|img_thumbnail|>",
    },
    special_tokens=[f"<|img_row_{row}_col_{column}|>" for row in range(1, 7) for column in range(1, 7)],
)

_PINPOINTS = {"image_grid_pinpoints": [[TILE, 2 * TILE], [2 * TILE, TILE], [2 * TILE, 2 * TILE]]}
_DOWNSAMPLED = {"downsample_rate": "2/4", "vision_feature_select_strategy": "full"}
GRANITE4_VISION = Description(
    "Granite4VisionForConditionalGeneration",
    config={
        **_PINPOINTS,
        **_DOWNSAMPLED,
        "text_config": {
            **TEXT,
            "model_type": "granite",
            "num_hidden_layers": 6,
            "attention_multiplier": 0.125,
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
        },
        "vision_config": SIGLIP,
        "deepstack_layer_map": [[-1, 0], [-2, 1]],
        "use_spatial_sampling": True,
        "spatial_target_layers": [2, 3, 4, 5],
        "use_image_newline_parameter": True,
        "image_token_index": "<image>",
    },
    image="<image>\n",
    processor={**_DOWNSAMPLED, "processor_class": "Granite4VisionProcessor", "patch_size": PATCH},
    image_processor={
        **_PINPOINTS,
        **HALVES,
        "image_processor_type": "LlavaNextImageProcessor",
        "size": SQUARE,
        "crop_size": SQUARE,
    },
    adds_bos=False,
)

DESCRIPTIONS = {
    "granite4_vision": GRANITE4_VISION,
    "idefics3": _idefics("Idefics3"),
    "smolvlm": _idefics(
        "SmolVLM",
        video_processor={
            "video_processor_type": "SmolVLMVideoProcessor",
            "size": {"longest_edge": TILE},
            "max_image_size": {"longest_edge": TILE},
        },
    ),
    "internvl": INTERNVL,
    "llama4": LLAMA4,
    "cohere2_vision": COHERE2_VISION,
    "lfm2_vl": LFM2_VL,
}
