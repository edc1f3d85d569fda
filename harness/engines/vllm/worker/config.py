"""What vLLM was told of a model's config, and which code reads it. This depends on vLLM's version."""

from __future__ import annotations

import sys
from typing import Any

from harness.engines.vllm.worker.model import model_of
from harness.engines.worker.configs import flat


def config_folder(model_config: Any) -> str:
    return str(getattr(model_config, "hf_config_path", None) or model_config.model)


def overrides(model_config: Any) -> dict[str, Any]:
    """Its `hf_overrides`. A function is tried on a fresh config, to see what it changes."""
    given = model_config.hf_overrides
    if not callable(given):
        return dict(given or {})
    from vllm.transformers_utils.config import get_config

    try:
        fresh = get_config(config_folder(model_config), model_config.trust_remote_code)
    except (ValueError, OSError):  # It is the function that makes this config readable.
        return {}
    before, after = flat(fresh), flat(given(fresh))
    return {path: after.get(path) for path in before | after if before.get(path) != after.get(path)}


def model_files(worker: Any) -> list[str]:
    """Those that define the loaded model's modules."""
    homes = {kind.__module__ for module in model_of(worker).modules() for kind in type(module).__mro__}
    files = (getattr(sys.modules.get(home), "__file__", None) for home in homes if home[:6] != "torch.")
    return [file for file in files if file]
