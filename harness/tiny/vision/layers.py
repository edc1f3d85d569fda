"""Chooses the few layers of a vision tower that its config singles out, and renumbers the config for them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from harness.tiny.shrinking.classes import Config

_INDEX_LISTS = ("fullatt_block_indexes", "deepstack_visual_indexes")


def depth_key(tower: Mapping[str, Any]) -> str | None:
    return next((name for name in ("num_hidden_layers", "depth") if name in tower), None)


def fewer_tower_layers(config: Mapping[str, Any]) -> tuple[Config, Config]:
    """The fields that change in the whole config, and in the vision tower's.

    The tower keeps its first and last layers, one that sees the whole image, and each that gives features.
    """
    tower = config["vision_config"]
    if (key := depth_key(tower)) is None:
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


def fewest_decoder_layers(config: Mapping[str, Any]) -> int:
    """How many it takes for the text to see each set of features that is added between them."""
    stacked = config["vision_config"].get("deepstack_visual_indexes") or []
    # Qwen adds a set after a layer, and Granite before one.
    return max(len(stacked) + 1, len(_decoder_targets(config)))


def _decoder_targets(config: Mapping[str, Any]) -> list[int]:
    pairs = config.get("deepstack_layer_map") or []
    return sorted({*(to for _, to in pairs), *(config.get("spatial_target_layers") or [])})


def _listed(value: int | list[int]) -> list[int]:
    return value if isinstance(value, list) else [value]
