"""Variants of a config, each of which turns on one thing that is off."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from harness.core.errors import InputError
from harness.tiny.shrinking.classes import Config, declared, resolve
from harness.tiny.shrinking.config import WINDOW, shrink_config
from harness.tiny.shrinking.defaults import default_config, require_text_model
from harness.tiny.shrinking.table import exceptions_for
from harness.tiny.shrinking.weights import build, probe

MOVED = 1e-2
"""A variant must move some logit by this much, which is far beyond rounding."""
PROBE_VOCABULARY = 256

_NOT_FEATURES = re.compile(
    "^output_|cross_attention|bidirectional|mambapy|kernels|mem_eff|fp32|upcast|slow_but_exact|prenorm|mtp"
)
"""Switches for training, for another kernel, or for a model that is no longer a causal decoder."""
_VALUES = {
    "clip_qkv": 1.0,
    "final_logit_softcapping": 10.0,
    ".*softcap(ping)?": 2.0,
    "sliding_window": WINDOW,
    "moe_latent_size": 64,
}
"""For a field that is None or 0, a value within the range of what it limits."""
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def variants_of(model_type: str) -> list[str]:
    """The names of the type's variants, less those that Transformers ignores or cannot run."""
    require_text_model(model_type)
    return list(_effective(model_type))


def with_variant(config: Config, variant: str | None) -> Config:
    """A full-size config with one variant turned on."""
    if variant is None:
        return config
    offered = _candidates(config)
    if variant not in offered:
        names = _moving(config)
        advice = f"Choose one of: {', '.join(names)}." if names else "It has none."
        raise InputError(f"This {config['model_type']} config has no variant {variant!r}. {advice}")
    changed = config | offered[variant]
    if not _moves(_logits(config), _logits(changed)):
        raise InputError(
            f"Transformers ignores {variant} in this {config['model_type']} config, so that variant would "
            "prove nothing. Leave it out."
        )
    return changed


@cache
def _effective(model_type: str) -> tuple[str, ...]:
    return tuple(_moving(default_config(model_type)))


def _moving(config: Config) -> list[str]:
    plain, names = _logits(config), []
    for name, changes in sorted(_candidates(config).items()):
        try:
            logits = _logits(config | changes)
        except InputError:
            continue
        if _moves(plain, logits):
            names.append(name)
    return names


def _moves(plain: Any, changed: Any) -> bool:
    return float((plain - changed).abs().max()) > MOVED


def _logits(config: Config) -> Any:
    small = shrink_config(config)
    small.update({name: 0 for name in small if name.endswith("_token_id")})
    small.update({name: PROBE_VOCABULARY for name in small if name.startswith("vocab_size") and small[name]})
    return probe(build(small, (), 0))


def _candidates(config: Mapping[str, Any]) -> dict[str, Config]:
    model_type = config["model_type"]
    found: dict[str, Config] = {}
    fields = declared(model_type)
    for name, default in fields.items():
        value = config.get(name, default)
        if value is False and not _NOT_FEATURES.search(name):
            found[name] = {name: True}
        elif not value and (values := [on for pattern, on in _VALUES.items() if re.fullmatch(pattern, name)]):
            found[name] = {name: values[0]}
    if "use_sliding_window" in found:
        found.pop("sliding_window", None)
        found["use_sliding_window"]["sliding_window"] = WINDOW
        found["use_sliding_window"].update({name: 1 for name in fields if name == "max_window_layers"})
        found["use_sliding_window"].update({name: None for name in fields if name == "layer_types"})
    if rope := _with_yarn(getattr(resolve(config), "rope_parameters", None) or {}):
        found["rope_yarn"] = {"rope_parameters": rope}
    for name, changes in exceptions_for(model_type).variants.items():
        if any(config.get(key) != value for key, value in changes.items()):
            found[name] = changes
    return found


def _with_yarn(rope: Mapping[str, Any]) -> Config | None:
    """None if the rope is scaled already. Where layers differ, published models scale the full ones."""
    if isinstance(rope.get("full_attention"), dict):
        scaled = _with_yarn(rope["full_attention"])
        return scaled and {**rope, "full_attention": scaled}
    return {**rope, **_YARN} if rope.get("rope_type") == "default" else None
