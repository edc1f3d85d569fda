"""What Transformers' worker says of itself, for a model of any kind."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from harness.engines.worker.settings import package_versions
from harness.families.shared import loading


def described(dtype: torch.dtype, settings: dict[str, Any]) -> dict[str, Any]:
    device = loading.device()
    return {
        "engine": "transformers",
        "version": transformers.__version__,
        "dtype": str(dtype).removeprefix("torch."),
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "packages": {name: found for name, found in package_versions().items() if "vllm" not in name},
        "settings": settings,
    }
