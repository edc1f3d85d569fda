"""Tiny LLaVA-1.5, LLaVA-NeXT and LLaVA-OneVision."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from harness.core.files import write_json
from harness.families.shared.steps import CLIP_MEAN, CLIP_STD
from harness.tiny.shared.text import text_config
from harness.tiny.shared.tokenizer import chat_template, write_qwen_tokenizer, write_tokenizer
from harness.tiny.shared.weights import write_model

TILE = 112
PATCH = 14
IMAGE, VIDEO = "<image>", "<video>"

_SQUARE = {"height": TILE, "width": TILE}
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "image_size": TILE,
    "patch_size": PATCH,
}


def write_llava(folder: Path, seed: int) -> None:
    _write_with_clip(folder, seed, "llava", "Llava", "CLIPImageProcessor", {})


def write_llava_next(folder: Path, seed: int) -> None:
    grid = _pinpoints([(1, 2), (2, 1), (2, 2), (3, 1), (1, 3)])
    _write_with_clip(folder, seed, "llava_next", "LlavaNext", "LlavaNextImageProcessor", grid)


def write_llava_onevision(folder: Path, seed: int) -> None:
    vocabulary = write_qwen_tokenizer(folder, [IMAGE, VIDEO], f"{IMAGE}\n", f"{VIDEO}\n")
    # Up to 16 tiles, so that large images pass the limit of 9 and are pooled.
    grid = _pinpoints([(rows, columns) for rows in range(1, 5) for columns in range(1, 5)])
    features = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_9"}
    processor = {"processor_class": "LlavaOnevisionProcessor"}
    pixels = {**processor, "size": _SQUARE, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    write_json(
        folder / "processor_config.json", {**processor, **features, "num_image_tokens": (TILE // PATCH) ** 2}
    )
    write_json(
        folder / "preprocessor_config.json",
        {**pixels, **grid, "image_processor_type": "LlavaOnevisionImageProcessor"},
    )
    write_json(
        folder / "video_preprocessor_config.json",
        {**pixels, "video_processor_type": "LlavaOnevisionVideoProcessor"},
    )
    tower = {**_TOWER, "model_type": "siglip_vision_model", "num_hidden_layers": 2, "vision_use_head": False}
    config = {
        "model_type": "llava_onevision",
        "architectures": ["LlavaOnevisionForConditionalGeneration"],
        "text_config": text_config("qwen2", vocabulary),
        "vision_config": tower,
        "vision_feature_layer": -1,
        "image_token_index": vocabulary.ids[IMAGE],
        "video_token_index": vocabulary.ids[VIDEO],
        "tie_word_embeddings": False,
        **features,
        **grid,
    }
    write_model(folder, config, vocabulary, seed, rename=_as_on_the_hub)


def _write_with_clip(
    folder: Path, seed: int, model_type: str, prefix: str, image_processor: str, grid: dict[str, Any]
) -> None:
    vocabulary = write_tokenizer(folder, special=[IMAGE], template=chat_template(image=f"{IMAGE}\n"))
    features = {"vision_feature_select_strategy": "default"}
    processor = {"processor_class": f"{prefix}Processor"}
    write_json(
        folder / "processor_config.json",
        {**processor, **features, "patch_size": PATCH, "num_additional_image_tokens": 1},
    )
    pixels = {
        "image_processor_type": image_processor,
        "size": {"shortest_edge": TILE},
        "crop_size": _SQUARE,
        "image_mean": CLIP_MEAN,
        "image_std": CLIP_STD,
    }
    write_json(folder / "preprocessor_config.json", {**processor, **pixels, **grid})
    config = {
        "model_type": model_type,
        "architectures": [f"{prefix}ForConditionalGeneration"],
        "text_config": text_config("llama", vocabulary, num_hidden_layers=3),
        "vision_config": {**_TOWER, "model_type": "clip_vision_model", "num_hidden_layers": 4},
        "vision_feature_layer": -2,
        "image_token_index": vocabulary.ids[IMAGE],
        "image_seq_length": (TILE // PATCH) ** 2,
        "tie_word_embeddings": False,
        **features,
        **grid,
    }
    write_model(folder, config, vocabulary, seed, rename=_as_on_the_hub)


def _pinpoints(shapes: list[tuple[int, int]]) -> dict[str, Any]:
    return {"image_grid_pinpoints": [[rows * TILE, columns * TILE] for rows, columns in shapes]}


def _as_on_the_hub(name: str) -> str:
    """Transformers 5 saves the tower without the level `vision_model`, which vLLM needs."""
    return re.sub(r"^vision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", name)
