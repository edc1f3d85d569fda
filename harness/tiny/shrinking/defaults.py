"""A full-size config for a model type: its class's defaults, with none left at a value that hides it."""

from __future__ import annotations

import re
import zlib
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from harness.core.errors import InputError
from harness.tiny.shrinking.classes import BROUGHT, Config, config_class, declared
from harness.tiny.shrinking.table import exceptions_for

_MULTIPLIER = re.compile(r"_multipliers?$|scaling_factor$|^(route_scale|logits_scaling)$")
_SHARED_EXPERTS = {"num_shared_experts": 1, "n_shared_experts": 1, "shared_intermediate_size": 1024}
_GROUPS = ("mamba_n_groups", "mamba_ngroups")
ATTENTION_MULTIPLIER = 0.125
"""It takes the place of one over the root of the head size, so near 1 each head would see a single token."""


def text_model_types() -> dict[str, str]:
    """Every causal language model in Transformers: its `model_type`, and its architecture as published."""
    names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
    return {model_type: exceptions_for(model_type).architecture or name for model_type, name in names}


def require_text_model(model_type: str) -> None:
    """Refuse a type that is not a decoder of text alone."""
    found, brought = config_class(model_type), BROUGHT.get()
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not (brought and brought.model):
        raise InputError(f"{model_type} is not a causal language model, so there is no rule to shrink it by.")
    if declared(model_type).get("is_encoder_decoder") or getattr(found, "is_encoder_decoder", False):
        raise InputError(f"{model_type} has an encoder as well as a decoder, and no rule shrinks the two.")
    if found.sub_configs.keys() & {"text_config", "vision_config", "audio_config", "audio_encoder"}:
        text = getattr(found.sub_configs.get("text_config"), "model_type", "")
        advice = f" Its text model alone is {text}." if text in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else ""
        raise InputError(f"{model_type} takes other input than text, and no rule shrinks that part.{advice}")


def default_config(model_type: str) -> Config:
    config = {"model_type": model_type, **declared(model_type)}
    for name, value in config.items():
        if _MULTIPLIER.search(name) and value == 1:
            config[name] = _not_one(name)
        elif name in _SHARED_EXPERTS and value == 0:
            config[name] = _SHARED_EXPERTS[name]
        elif name in _GROUPS and value == 1:
            config[name] = 2
    on: dict[str, Any] = {"attention_multiplier": ATTENTION_MULTIPLIER, "is_decoder": True}
    heads = config.get("num_attention_heads")
    if heads and "kv_lora_rank" not in config and config.get("num_key_value_heads") in (None, heads):
        on["num_key_value_heads"] = heads // 2
    config.update({name: value for name, value in on.items() if name in config})
    return config | exceptions_for(model_type).published


def _not_one(name: str) -> float:
    """A value from 1.2 to 1.7 that depends on the name, so that one multiplier cannot pass for another."""
    return round(1.2 + zlib.crc32(name.encode()) % 51 / 100, 2)
