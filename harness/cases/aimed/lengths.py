"""The lengths of prompt at which a config makes a model compute otherwise."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from harness.checkpoints.checkpoint import rope_of

_LIMIT = re.compile(r"(window|window_size|window_length|chunk_size|local_attention)$")
_NAMES = {"sliding_window": "window", "attention_chunk_size": "attention chunk"}


def config_lengths(config: Mapping[str, Any]) -> dict[str, int]:
    """By a name for users. A rope that is scaled alike at every length has none."""
    found = {
        _NAMES.get(key, key): value
        for key, value in config.items()
        if _LIMIT.search(key) and type(value) is int and value > 1
    }
    if not config.get("use_sliding_window", True):
        found.pop("window", None)
    rope = rope_of(config)
    is_dynamic = rope.get("rope_type", rope.get("type")) == "dynamic"
    if is_dynamic or "long_factor" in rope or rope.get("llama_4_scaling_beta"):
        key = "max_position_embeddings" if is_dynamic else "original_max_position_embeddings"
        if isinstance(length := {**config, **rope}.get(key), int):
            found["rope threshold"] = length
    return found
