"""Shrinks a vision checkpoint. Its processor is kept, so an image has the same pixels and tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.errors import InputError
from harness.tiny.shrinking.classes import Config, resolve
from harness.tiny.shrinking.config import shrink_config
from harness.tiny.shrinking.write import copy_tokenizer, never_generated
from harness.tiny.vision.description import EXPERT_WIDTH, GLM_OCR_MLP, HEAD, TOWER_WIDTH, WIDTH
from harness.tiny.vision.layers import depth_key, fewer_tower_layers, fewest_decoder_layers
from harness.tiny.vision.weights import write_model

_HEADS = TOWER_WIDTH // HEAD
_TOWER_SIZES = {
    "hidden_size|embed_dim": TOWER_WIDTH,
    # Llama 4 takes this for the width of four merged patches.
    "intermediate_size": 4 * TOWER_WIDTH,
    "num_(attention_)?heads": _HEADS,
    "head_dim": HEAD,
    "(out|text)_hidden_size|projection_dim": WIDTH,
    "projector_(in|out)put_dim|vision_output_dim|output_proj_dims|mm_embed_dim": 96,
}
_PROJECTOR_SIZES = {
    "hidden_size|projection_dim": WIDTH,
    "alignment_intermediate_size|projector_hidden_size": 3 * WIDTH,
}
_DROPPED = ("quantization_config", "compression_config", "auto_map", "dtype", "torch_dtype", "_name_or_path")
_DERIVED = ("qformer_config",)
"""Both engines make it again from the tower's width."""


def write_shrunk(source: Checkpoint, architecture: str, folder: Path, seed: int) -> None:
    if not source.image_processor_config:
        raise InputError(
            f"{source.name} has no image processor. Put its processor's files beside config.json."
        )
    copy_tokenizer(source, folder)
    config = shrink_vision_config(source.config)
    config["architectures"] = config.get("architectures") or [architecture]
    rows = resolve(config).get_text_config().vocab_size
    write_model(folder, config, never_generated(source, rows), seed)


def shrink_vision_config(config: Mapping[str, Any]) -> Config:
    """A vision model's config with the same features and token ids, and a few narrow layers."""
    resolved = resolve(config).to_dict()
    if not resolved.get("vision_config"):
        raise InputError(
            f"This {config['model_type']} has no vision_config. Give a checkpoint that takes images."
        )
    outer, depths = fewer_tower_layers(resolved)
    small = _kept(config) | _resized(resolved, _PROJECTOR_SIZES) | outer
    small["vision_config"] = _narrow_tower(config, resolved, "vision_config") | depths
    if key := depth_key(resolved.get("audio_config") or {}):
        small["audio_config"] = _narrow_tower(config, resolved, "audio_config") | {key: 1}
    # Older configs have the text model's fields at the top, and some have them in both places.
    if is_flat := "num_attention_heads" in config:
        flat = {name: value for name, value in _kept(config).items() if not name.endswith("_config")}
        small |= _shrink_text(flat, resolved) | {"model_type": config["model_type"]}
    if config.get("text_config") or not is_flat:
        small["text_config"] = _shrink_text(config.get("text_config") or resolved["text_config"], resolved)
    return small


def _kept(config: Mapping[str, Any]) -> Config:
    return {name: value for name, value in config.items() if name not in (*_DROPPED, *_DERIVED)}


def _resized(config: Mapping[str, Any], sizes: Mapping[str, int]) -> Config:
    return {
        name: size
        for name, value in config.items()
        for pattern, size in sizes.items()
        if value and re.fullmatch(pattern, name)
    }


def _narrow_tower(config: Mapping[str, Any], resolved: Mapping[str, Any], name: str) -> Config:
    full = resolved[name]
    small = _kept(config.get(name) or full) | _resized(full, _TOWER_SIZES)
    if "embed_dim" in full:
        small["hidden_size"] = WIDTH  # In Qwen2-VL, this is the width of the tower's output.
    if kv_heads := full.get("num_key_value_heads"):
        is_grouped = kv_heads != full.get("num_heads", full.get("num_attention_heads"))
        small["num_key_value_heads"] = 1 if is_grouped else _HEADS
    return small


def _shrink_text(text: Mapping[str, Any], resolved: Mapping[str, Any]) -> Config:
    small = shrink_config({**text, "model_type": resolved["text_config"]["model_type"]})
    if (fewest := fewest_decoder_layers(resolved)) > small.get("num_hidden_layers", fewest):
        small["num_hidden_layers"] = fewest
        if kinds := small.get("layer_types"):
            small["layer_types"] = (kinds * fewest)[:fewest]
    if small.get("moe_intermediate_size"):
        small["moe_intermediate_size"] = EXPERT_WIDTH
    if small["model_type"] == "glm_ocr_text":
        small["intermediate_size"] = GLM_OCR_MLP
    return small
