"""vLLM's table of architectures. Like `vllm_api`, this depends on vLLM's version."""

from __future__ import annotations

import importlib.util
from contextlib import suppress
from pathlib import Path

from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins


def architectures() -> list[str]:
    """With those that plugins add."""
    load_general_plugins()
    return sorted(registry.ModelRegistry.get_supported_archs())


def inspect_here(architectures: list[str]) -> None:
    """Fill vLLM's own cache of facts about each architecture, as its first start would.

    Left to itself, it imports all of vLLM again in another process, which takes 15 s, only to keep CUDA out
    of this one. So this is for a CPU. If anything here fails, vLLM does that, and reports the cause.
    """
    for entry in map(registry.ModelRegistry.models.get, architectures):
        with suppress(Exception):
            spec = importlib.util.find_spec(entry.module_name)
            key = entry._get_modelinfo_module_hash(Path(str(spec and spec.origin)))
            if entry._load_modelinfo_from_cache(key) is None:
                facts = registry._ModelInfo.from_model_cls(entry.load_model_cls())
                entry._save_modelinfo_to_cache(facts, key)
