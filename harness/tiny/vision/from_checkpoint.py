"""Shrinks a vision checkpoint. Its processor is kept, so an image has the same pixels and tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.errors import InputError
from harness.tiny.shrinking.classes import Config, resolve
from harness.tiny.shrinking.config import DROPPED, shrink_config
from harness.tiny.shrinking.write import copy_tokenizer, never_generated
from harness.tiny.vision.description import EXPERT_WIDTH, GLM_OCR_MLP, HEAD, TOWER_WIDTH, WIDTH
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
_INDEX_LISTS = ("fullatt_block_indexes", "deepstack_visual_indexes")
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
    outer, depths = _fewer_tower_layers(resolved)
    small = _kept(config) | _resized(resolved, _PROJECTOR_SIZES) | outer
    small["vision_config"] = _narrow_tower(config, resolved, "vision_config") | depths
    if key := _depth_key(resolved.get("audio_config") or {}):
        small["audio_config"] = _narrow_tower(config, resolved, "audio_config") | {key: 1}
    # Older configs have the text model's fields at the top, and some have them in both places.
    if is_flat := "num_attention_heads" in config:
        flat = {name: value for name, value in _kept(config).items() if not name.endswith("_config")}
        small |= _shrink_text(flat, resolved) | {"model_type": config["model_type"]}
    if config.get("text_config") or not is_flat:
        small["text_config"] = _shrink_text(config.get("text_config") or resolved["text_config"], resolved)
    return small


def _kept(config: Mapping[str, Any]) -> Config:
    return {name: value for name, value in config.items() if name not in (*DROPPED, *_DERIVED)}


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
    if (fewest := _fewest_decoder_layers(resolved)) > small.get("num_hidden_layers", fewest):
        small["num_hidden_layers"] = fewest
        if kinds := small.get("layer_types"):
            small["layer_types"] = (kinds * fewest)[:fewest]
    if small.get("moe_intermediate_size"):
        small["moe_intermediate_size"] = EXPERT_WIDTH
    if small["model_type"] == "glm_ocr_text":
        small["intermediate_size"] = GLM_OCR_MLP
    return small


def _depth_key(tower: Mapping[str, Any]) -> str | None:
    return next((name for name in ("num_hidden_layers", "depth") if name in tower), None)


def _fewer_tower_layers(config: Mapping[str, Any]) -> tuple[Config, Config]:
    """The fields that change in the whole config, and in the vision tower's.

    The tower keeps its first and last layers, one that sees the whole image, and each that gives features.
    """
    tower = config["vision_config"]
    if (key := _depth_key(tower)) is None:
        return {}, {}
    depth, pairs = tower[key], config.get("deepstack_layer_map") or []
    named = {
        name: config[name] for name in ("vision_feature_layer", "spatial_vision_layer") if name in config
    }
    features = [
        *(layer for layer, _ in pairs),
        *(layer for value in named.values() for layer in _listed(value)),
    ]

    def last_run(feature: int) -> int:
        """A feature layer counts the layers that have run, or if negative goes back from all of them."""
        return feature % (depth + 1) - 1

    whole, stacked = (tower.get(name) or [] for name in _INDEX_LISTS)
    kept = sorted({0, depth - 1, *whole[:1], *stacked, *map(last_run, features)} - {-1})

    def renumbered(feature: Any) -> Any:
        if isinstance(feature, list):
            return [renumbered(one) for one in feature]
        return -1 - sum(index > last_run(feature) for index in kept)

    outer = {name: renumbered(value) for name, value in named.items()}
    if pairs:
        targets = _decoder_targets(config)
        outer["deepstack_layer_map"] = [[renumbered(layer), targets.index(to)] for layer, to in pairs]
        outer["spatial_target_layers"] = [targets.index(to) for to in config["spatial_target_layers"]]
    lists = {
        name: [at for at, index in enumerate(kept) if index in tower[name]]
        for name in _INDEX_LISTS
        if tower.get(name)
    }
    return outer, {key: len(kept), **lists}


def _fewest_decoder_layers(config: Mapping[str, Any]) -> int:
    """How many it takes for the text to see each set of features that is added between them."""
    stacked = config["vision_config"].get("deepstack_visual_indexes") or []
    # Qwen adds a set after a layer, and Granite before one.
    return max(len(stacked) + 1, len(_decoder_targets(config)))


def _decoder_targets(config: Mapping[str, Any]) -> list[int]:
    pairs = config.get("deepstack_layer_map") or []
    return sorted({*(to for _, to in pairs), *(config.get("spatial_target_layers") or [])})


def _listed(value: int | list[int]) -> list[int]:
    return value if isinstance(value, list) else [value]
