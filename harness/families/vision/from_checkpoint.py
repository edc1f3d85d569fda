"""Shrinks a vision checkpoint. Its processor is kept, so an image has the same pixels and tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.core.checkpoint import Checkpoint
from harness.core.errors import InputError
from harness.families.shrinking.classes import Config, resolve
from harness.families.shrinking.config import shrink_config
from harness.families.shrinking.write import copy_tokenizer, never_generated
from harness.families.vision.description import EXPERT_WIDTH, GLM_OCR_MLP, HEAD, TOWER_WIDTH, WIDTH
from harness.families.vision.weights import write_model

_HEADS = TOWER_WIDTH // HEAD
_TOWER_SIZES = {
    "hidden_size|embed_dim": TOWER_WIDTH,
    # Llama 4 takes this for the width of four merged patches.
    "intermediate_size": 4 * TOWER_WIDTH,
    "num_(attention_)?heads": _HEADS,
    "head_dim": HEAD,
    "out_hidden_size|projection_dim": WIDTH,
    "projector_(in|out)put_dim|vision_output_dim|output_proj_dims": 96,
}
_PROJECTOR_SIZES = {
    "hidden_size|projection_dim": WIDTH,
    "alignment_intermediate_size|projector_hidden_size": 3 * WIDTH,
}
_TOWERS = ("vision_config", "audio_config")
_DEPTHS = ("num_hidden_layers", "depth")
_DROPPED = ("quantization_config", "compression_config", "auto_map", "dtype", "torch_dtype", "_name_or_path")
_MOST_LAYERS = 2
"""Of a tower's ordinary layers. Those that the config singles out are kept as well."""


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
    small = _kept(config) | _resized(resolved, _PROJECTOR_SIZES)
    for name in _TOWERS:
        if resolved.get(name):
            small[name] = _kept(config.get(name) or resolved[name]) | _narrow_tower(resolved[name])
    _keep_special_layers(small, resolved)
    text_type = {"model_type": resolved["text_config"]["model_type"]}
    # Qwen's older configs have the text model's fields at the top, and some have them in both places.
    if "num_attention_heads" in config:
        flat = {
            name: value for name, value in config.items() if not isinstance(value, dict) or "rope" in name
        }
        small |= _shrink_text(flat | text_type, small) | {"model_type": config["model_type"]}
    if config.get("text_config") or "num_attention_heads" not in config:
        small["text_config"] = _shrink_text(
            (config.get("text_config") or resolved["text_config"]) | text_type, small
        )
    return small


def _kept(config: Mapping[str, Any]) -> Config:
    return {name: value for name, value in config.items() if name not in _DROPPED}


def _resized(config: Mapping[str, Any], sizes: Mapping[str, int]) -> Config:
    return {
        name: size
        for name, value in config.items()
        for pattern, size in sizes.items()
        if value and re.fullmatch(pattern, name)
    }


def _narrow_tower(tower: Mapping[str, Any]) -> Config:
    """The fields that change."""
    small = _resized(tower, _TOWER_SIZES)
    small.update({name: min(tower[name], _MOST_LAYERS) for name in _DEPTHS if name in tower})
    if "embed_dim" in tower:
        small["hidden_size"] = WIDTH  # In Qwen2-VL, this is the width of the tower's output.
    if shared := tower.get("num_key_value_heads"):
        small["num_key_value_heads"] = (
            _HEADS if shared == tower.get("num_heads", tower.get("num_attention_heads")) else 1
        )
    return small


def _keep_special_layers(small: Config, resolved: Mapping[str, Any]) -> None:
    """Deepen the shrunk vision tower by the layers that see the whole image or give features."""
    full, tower = resolved["vision_config"], small["vision_config"]
    key = next(name for name in _DEPTHS if name in full)
    depth = full[key]
    whole, stacked = full.get("fullatt_block_indexes") or [], full.get("deepstack_visual_indexes") or []
    given = resolved.get("vision_feature_layer", [])
    # A feature layer counts the layers that have run, or if negative goes back from all of them.
    ran = [index % (depth + 1) for index in (given if isinstance(given, list) else [given])]
    kept = sorted({0, depth - 1, *whole[:1], *stacked, *(count - 1 for count in ran if count)})
    tower[key] = len(kept)
    for name, indexes in (("fullatt_block_indexes", whole), ("deepstack_visual_indexes", stacked)):
        if indexes:
            tower[name] = [at for at, index in enumerate(kept) if index in indexes]
    if ran:
        back = [-1 - sum(index >= count for index in kept) for count in ran]
        small["vision_feature_layer"] = back if isinstance(given, list) else back[0]


def _shrink_text(text: Mapping[str, Any], outer: Mapping[str, Any]) -> Config:
    small = shrink_config(text)
    if stacked := outer["vision_config"].get("deepstack_visual_indexes"):
        # Each is added to the image's positions after a decoder layer, and the text sees it in the next.
        small["num_hidden_layers"] = max(small["num_hidden_layers"], len(stacked) + 1)
    if small.get("moe_intermediate_size"):
        small["moe_intermediate_size"] = EXPERT_WIDTH
    if small["model_type"] == "glm_ocr_text":
        small["intermediate_size"] = GLM_OCR_MLP
    return small
