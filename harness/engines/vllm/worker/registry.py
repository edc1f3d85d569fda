"""vLLM's table of architectures."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins

from harness.families.shared.loading import read_json

_DECIDING = {"model", "trust_remote_code", "hf_overrides", "hf_config_path", "config_format", "model_impl"}
_DECIDING |= {"runner", "convert", "model_class_overrides"}
"""The engine arguments that have a say in which class runs a model."""


def architectures() -> list[str]:
    """With those that plugins add."""
    load_general_plugins()
    return sorted(registry.ModelRegistry.get_supported_archs())


def asked_for(arguments: dict[str, Any]) -> list[str]:
    """The architectures that these engine arguments name, unless they turn vLLM's own models down."""
    if arguments.get("model_impl") == "transformers":
        return []
    config, overrides = read_json(arguments["model"], "config.json"), arguments.get("hf_overrides")
    return (config | (overrides if isinstance(overrides, dict) else {})).get("architectures") or []


def why_unsupported(arguments: dict[str, Any]) -> str | None:
    """One line, if vLLM has no code that could run the model. Any other trouble is left for its start."""
    # Asked about a plugin's model, vLLM would import itself again in another process after each edit.
    if set(asked_for(arguments)) & set(architectures()):
        return None
    name, remedy = f"vLLM {vllm.__version__}", "Install a plugin that adds it, or name another vllm@VERSION."
    try:
        config = EngineArgs(**{k: v for k, v in arguments.items() if k in _DECIDING}).create_model_config()
    except ValueError as error:
        if found := re.search(r"architectures \[(.*?)\] are not supported for now", str(error)):
            listed = found[1].replace("'", "")
            return f"{name} has no {listed}, and cannot run it on Transformers' code either. {remedy}"
        found = re.search(
            r"Model architecture \w+ (was supported in vLLM until|is not supported in-tree).*", str(error)
        )
        return found and found[0].partition(" [type=")[0]
    back_end = Path(registry.__file__).with_name("transformers")
    has_cross_attention = any("CrossAttention" in file.read_text() for file in back_end.glob("*.py"))
    if config.using_transformers_backend() and config.is_encoder_decoder and not has_cross_attention:
        return (
            f"{name} has no {config.hf_config.architectures[0]}, and its Transformers back end runs no "
            f"model with both an encoder and a decoder. {remedy}"
        )
    return None


def inspect_here(architectures: list[str]) -> None:
    """Fill vLLM's own cache of facts about each architecture, as its first start would.

    Left to itself, it imports all of vLLM again in another process, which takes 15 s, only to keep CUDA out
    of this one. So this is for a CPU. If anything here fails, vLLM does that, and reports the cause.
    """
    for entry in map(registry.ModelRegistry.models.get, architectures):
        with _unless_syntax():
            spec = importlib.util.find_spec(entry.module_name)
            key = entry._get_modelinfo_module_hash(Path(str(spec and spec.origin)))
            if entry._load_modelinfo_from_cache(key) is None:
                facts = registry._ModelInfo.from_model_cls(entry.load_model_cls())
                entry._save_modelinfo_to_cache(facts, key)


def check_syntax(architectures: list[str]) -> None:
    """vLLM would only say that the architecture "failed to be inspected", and take 15 s over that."""
    for entry in map(registry.ModelRegistry.models.get, architectures):
        with _unless_syntax():
            spec: Any = importlib.util.find_spec(entry.module_name)
            spec.loader.get_code(spec.name)


@contextmanager
def _unless_syntax() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, SyntaxError):
            raise


def has_outside_plugins() -> bool:
    return any(not entry.value.startswith("vllm.") for entry in _plugins())


def load_plugins(without: str) -> list[str]:
    """Load the general plugins as vLLM's start would, and name those that are not its own.

    vLLM goes on without one that fails to import. Its own model would then be checked in the plugin's place.
    """
    found = [entry for entry in _plugins() if entry.name != without]
    if without:
        os.environ["VLLM_PLUGINS"] = ",".join(entry.name for entry in found)
    outside = [e for e in found if e.group == "vllm.general_plugins" and not e.value.startswith("vllm.")]
    for entry in outside:
        try:
            entry.load()
        except Exception as error:
            raise ImportError(
                f"the plugin {entry.name} cannot be imported. Repair it, or leave it out with VLLM_PLUGINS"
            ) from error
    load_general_plugins()
    return sorted(entry.name for entry in outside)


def _plugins() -> list[metadata.EntryPoint]:
    allowed, installed = os.environ.get("VLLM_PLUGINS"), metadata.entry_points()
    groups = [group for group in installed.groups if group.startswith("vllm.")]
    found = [entry for group in groups for entry in installed.select(group=group)]
    return [entry for entry in found if allowed is None or entry.name in allowed.split(",")]
