"""Imports, once in the launcher, parts of vLLM that each engine would otherwise import as it starts."""

from __future__ import annotations

import importlib
from contextlib import suppress

from harness.engines.vllm.worker import api, old, registry

MODULES = (
    "vllm.entrypoints.launchers.cli_args",
    "vllm._aiter_ops",
    "vllm.v1.sample.sampler",
    "vllm.v1.core.sched.scheduler",
    "vllm.model_executor.model_loader",
    "vllm.model_executor.layers.fused_moe",
    "vllm.model_executor.layers.sparse_attn_indexer",
    "vllm.model_executor.layers.quantization.fp8",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.lora.layers",
)
"""None imports a model's file, as vLLM's worker does, so an edit to such a file needs no new launcher."""


def preload() -> None:
    # Any program imports this before plugins are loaded. `import vllm` leaves it for its first use.
    importlib.import_module("vllm.entrypoints.llm")
    # The rest ask a GPU about itself, and a plugin may want to patch them first.
    if old.IN_USE or not api.on_cpu() or registry.has_outside_plugins():
        return
    for name in MODULES:
        with suppress(ImportError):  # Not every version has each.
            importlib.import_module(name)
