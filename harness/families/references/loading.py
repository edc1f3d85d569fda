"""Reading a checkpoint's files, and filling a Transformers model with weights that were renamed."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

IS_VERSION_5 = int(transformers.__version__.split(".")[0]) >= 5


def read_json(folder: str, name: str) -> dict[str, Any]:
    path = Path(folder, name)
    return json.loads(path.read_bytes()) if path.is_file() else {}


def read_weights(folder: str) -> dict[str, torch.Tensor]:
    parts = [load_file(path) for path in sorted(Path(folder).glob("model*.safetensors"))] or [
        torch.load(path, map_location="cpu", weights_only=True)
        for path in sorted(Path(folder).glob("pytorch_model*.bin"))
    ]
    return {name: value for part in parts for name, value in part.items()}


def from_weights(
    model_class: Any,
    config: Any,
    weights: dict[str, torch.Tensor],
    dtype: torch.dtype,
    model_kwargs: dict[str, Any] | None,
) -> Any:
    """Every weight must find its place: one that is dropped could be just what vLLM drops too."""
    arguments = {"dtype" if IS_VERSION_5 else "torch_dtype": dtype, **(model_kwargs or {})}
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True, **arguments
    )
    for kind in ("missing", "unexpected"):
        if names := sorted(report[f"{kind}_keys"]):
            raise ValueError(
                f"the checkpoint does not fit {model_class.__name__}: {len(names)} weights are {kind}, "
                f"such as {names[0]}. Check that its config.json belongs to its weights"
            )
    return model
