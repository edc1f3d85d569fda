"""A tiny Qwen2-VL."""

from __future__ import annotations

from pathlib import Path

from harness.core.files import write_json
from harness.families.qwen2_vl.family import IMAGE
from harness.families.shared.steps import CLIP_MEAN, CLIP_STD
from harness.tiny.shared.text import HIDDEN_SIZE, text_config
from harness.tiny.shared.tokenizer import write_qwen_tokenizer
from harness.tiny.shared.weights import write_model

_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "vision_token_id": "<|vision_pad|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def write_qwen2_vl(folder: Path, seed: int) -> None:
    vocabulary = write_qwen_tokenizer(folder, list(_TOKENS.values()), IMAGE, IMAGE.replace("image", "video"))
    patches = {"patch_size": 14, "temporal_patch_size": 2}
    processor = {
        "processor_class": "Qwen2VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "min_pixels": 4 * 28 * 28,
        "max_pixels": 144 * 28 * 28,
        "merge_size": 2,
        "image_mean": CLIP_MEAN,
        "image_std": CLIP_STD,
        **patches,
    }
    write_json(folder / "preprocessor_config.json", processor)
    tower = {"depth": 2, "embed_dim": 64, "num_heads": 2, "mlp_ratio": 2, "spatial_merge_size": 2}
    config = {
        **text_config("qwen2", vocabulary),
        "model_type": "qwen2_vl",
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "hidden_act": "silu",
        "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
        "vision_config": {**tower, **patches, "hidden_size": HIDDEN_SIZE},
        **{key: vocabulary.ids[token] for key, token in _TOKENS.items()},
    }
    write_model(folder, config, vocabulary, seed)
