"""A vision model's random weights, saved under the names and in the layouts of published ones."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.core.system.files import write_json
from harness.tiny.shared.weights import as_saved, normal, save_weights
from harness.tiny.shrinking.weights import build
from harness.tiny.vision.description import tower_renames

CLIP_BOUND, LAST_CLIP_BOUND = 1.5, 0.4
"""Bounds that some of a layer's inputs and outputs pass. The last layer of a block has smaller values."""


def write_model(folder: Path, config: Mapping[str, Any], special_ids: Sequence[int], seed: int) -> None:
    """Write config.json and the weights."""
    model = build(config, special_ids, seed, "AutoModelForImageTextToText")
    _close_bounds(model, seed)
    save_as_published(folder, model)
    write_json(folder / "config.json", {**config, "torch_dtype": "float32"})


def _close_bounds(model: Any, seed: int) -> None:
    """Gemma 4's tower saves bounds for its activations, which start at infinity."""
    for name, buffer in model.named_buffers():
        if name.endswith(("_min", "_max")) and buffer.isinf().all():
            bound = LAST_CLIP_BOUND if re.search(r"\.(o|down)_proj\.", name) else CLIP_BOUND
            buffer.copy_(buffer.sign() * bound * (1 + 0.1 * normal(name, [1], seed).item()))


def save_as_published(folder: Path, model: Any) -> None:
    """Transformers 5 reads the published form of these weights, but saves one that vLLM cannot read."""
    weights = as_saved(model)
    for pattern, published in tower_renames(model.config.vision_config.model_type).items():
        weights = {re.sub(pattern, published, name): value for name, value in weights.items()}
    if model.config.model_type == "qwen3_vl_moe":
        weights = {name: value.mT if ".experts." in name else value for name, value in weights.items()}
    save_weights(folder, weights)
