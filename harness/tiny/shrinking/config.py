"""Shrinks a config by the names of its own fields."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from harness.tiny.shared.text import HEAD_SIZE, HIDDEN_SIZE
from harness.tiny.shared.tokenizer import CONTEXT
from harness.tiny.shrinking.classes import Config, declared, resolve
from harness.tiny.shrinking.layers import fewer_layers
from harness.tiny.shrinking.table import exceptions_for

HEADS = HIDDEN_SIZE // HEAD_SIZE
WINDOW = 24
"""Shorter than any prompt in a chat template, and no multiple of a KV-cache block."""
THRESHOLD = 64
"""The length at which a scaled rope changes its behaviour. A prompt of two lines passes it."""
MIXER_HEADS = 8

_WIDTH = (
    "hidden_size|d_model|n_embd|n_embed|emb_dim|embed_dim|embedding_dim|embedding_size|block_dim|conv_dim"
)
_HEADS = "(swa_)?num_attention_heads(_per_layer)?|n_heads?|attention_heads"
_KV_HEADS = "(swa_num|num_global|num)_key_value_heads|num_kv_heads|kv_n_heads"
_CONTEXT = "max_position_embeddings|n_positions|n_ctx|max_seq_len|model_max_length"
_EXPERTS = "(moe_)?num_(local_)?experts|n_routed_experts"
_SIZES = {
    _WIDTH: HIDDEN_SIZE,
    _HEADS: HEADS,
    _CONTEXT: CONTEXT,
    "original_max_position_embeddings|floor_scale|log_scaling_n_floor|rel_extent": THRESHOLD,
    "sliding_window(_size)?|window_size|attention_window_size": WINDOW,
    "attention_chunk_size": 128,
    "(mamba_)?chunk_size|index_topk|indexer_budget": 32,
    "query_pre_attn_scalar": 48,
    # So few experts that a short output reaches each of them.
    _EXPERTS: 4,
    "num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|n_group|num_expert_group": 2,
    "topk_group": 1,
    "zero_expert_num": 2,
    "moe_intermediate_size|expert_hidden_dim|expert_ffn_hidden_size|moe_latent_size": 64,
    ".*shared_(expert_)?intermediate_size|word_embed_proj_dim": 96,
    ".*intermediate_size(_mlp)?|ffn_(hidden_size|dim)|n_inner|block_ff_dim|d_inner|dff": 2 * HIDDEN_SIZE,
    "block_multiple_of": 32,
    # Latent and indexed attention. Their heads and latents keep the sizes that vLLM's kernels are built for.
    "[qo]_lora_rank": 96,
    "index(er)?_n_heads": HEADS,
    "o_groups": 2,
    # State-space layers and linear attention.
    "(ssm_)?state_size|mamba_d_state": 256,
    "time_step_rank|mamba_dt_rank": 8,
    "n_groups|mamba_n_?groups|linear_num_key_heads": 2,
    "num_heads|mamba_n(um)?_heads|n_mamba_heads": MIXER_HEADS,
    "mamba_d_ssm": MIXER_HEADS * HEAD_SIZE,
    "mamba_(d_head|head_?dim)": HEAD_SIZE,
    "linear_num_(value_)?heads": HEADS,
    # Narrow side paths.
    "hidden_size_per_layer_input|laurel_rank|adapter_rank|hc_lowrank": 16,
}
"""The most that a field may be, by its name. The first pattern that matches counts."""
_HEAD_SIZES = ("head_dim", "swa_head_dim", "global_head_dim")
_DERIVED = ("qk_head_dim", "attention_head_dim", "attention_hidden_size", "kv_channels", "num_query_groups")
DROPPED = ("quantization_config", "compression_config", "auto_map", "dtype", "torch_dtype", "_name_or_path")
_EXTRA_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_ROPES = ("rope_parameters", "rope_scaling")
_ORIGINAL = "original_max_position_embeddings"


def shrink_config(config: Mapping[str, Any]) -> Config:
    """A text model's config with the same features, and a few layers of width 128.

    `config` needs a `model_type`, and may be the one nested in a vision model's. The vocabulary and the token
    ids are left as they are.
    """
    model_type = config["model_type"]
    given = {name: value for name, value in config.items() if name not in DROPPED}
    resolved = resolve(given).to_dict()
    defaults, exceptions = declared(model_type), exceptions_for(model_type)
    full = {**defaults, **given}
    if not any(full.get(name) for name in _ROPES) and _is_scaled(resolved.get("rope_parameters") or {}):
        full["rope_parameters"] = resolved["rope_parameters"]
    small = _narrow(full | fewer_layers(full, resolved, exceptions.fewest_layers), full)
    small.update({name: 0 for name in _EXTRA_LAYERS if small.get(name)})
    small.update({name: value for name, value in exceptions.sizes.items() if small.get(name)})
    if "qk_rope_head_dim" in small and "kv_lora_rank" in small and small.get("head_dim"):
        small["head_dim"] = small["qk_rope_head_dim"]
    head_size = small.get("qk_rope_head_dim") or small.get("head_dim") or HEAD_SIZE
    for name in _ROPES:
        if small.get(name):
            small[name] = _shrink_rope(full[name], head_size, small.get("partial_rotary_factor") or 1.0)
    # A default that the source did not spell out stays unspelled, unless it had to change.
    return {
        name: value
        for name, value in small.items()
        if name not in (*_DERIVED, *exceptions.omitted) and (name in given or value != defaults.get(name))
    }


def _is_scaled(rope: Mapping[str, Any]) -> bool:
    """Whether the rope that a class supplies by itself has parameters that must shrink."""
    if nested := [value for value in rope.values() if isinstance(value, dict)]:
        return any(_is_scaled(one) or "partial_rotary_factor" in one for one in nested)
    return rope.get("rope_type", "default") != "default"


def _narrow(fields: Mapping[str, Any], full: Mapping[str, Any]) -> Config:
    return {name: _narrowed(name, value, full) for name, value in fields.items()}


def _narrowed(name: str, value: Any, full: Mapping[str, Any]) -> Any:
    if isinstance(value, dict):
        return value if name in _ROPES else _narrow(value, full)
    if isinstance(value, list | tuple):
        return [_narrowed(name, item, full) for item in value]
    if name == "partial_rotary_factor" and value:
        return _whole_fraction(value)
    if not isinstance(value, int) or isinstance(value, bool):
        return value
    heads = _first(full, _HEADS)
    if re.fullmatch(_KV_HEADS, name):
        return HEADS if value == heads else min(value, HEADS // 2)
    usual = (_first(full, _WIDTH) or 0) // heads if heads else value
    if name in _HEAD_SIZES:
        # A head that is not the width over the number of heads stays so, since ports assume that it is.
        return HEAD_SIZE if value == usual else 2 * HEAD_SIZE
    if name in ("v_head_dim", "swa_v_head_dim") and "kv_lora_rank" not in full:
        return _narrowed("head_dim", value, full) if value == full.get("head_dim") else HEAD_SIZE
    if re.fullmatch(_EXPERTS, name) and (_first(full, "n_group|num_expert_group") or 1) > 1:
        return min(value, 8)  # A group must leave the router a choice.
    if name == "rotary_dim":
        head = full.get("head_dim") or usual
        return int(_narrowed("head_dim", head, full) * _whole_fraction(value / head))
    most = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)
    is_exact = re.fullmatch(f"{_WIDTH}|{_HEADS}|{_CONTEXT}|mamba_d_head", name)
    return most if is_exact else min(value, most)


def _first(config: Mapping[str, Any], pattern: str) -> int | None:
    found = (value for name, value in config.items() if re.fullmatch(pattern, name))
    return next((value for value in found if isinstance(value, int)), None)


def _shrink_rope(rope: Mapping[str, Any], head_size: int, fraction: float) -> Config:
    """`rope` may hold one set of parameters for each kind of layer. `fraction` of a head is rotated."""
    small: Config = {
        name: _shrink_rope(value, head_size, fraction) if isinstance(value, dict) else value
        for name, value in rope.items()
    }
    if small.get("partial_rotary_factor"):
        fraction = small["partial_rotary_factor"] = _whole_fraction(small["partial_rotary_factor"])
    pairs = int(head_size * fraction) // 2
    if _ORIGINAL in small:
        small[_ORIGINAL] = THRESHOLD
    if "max_position_embeddings" in small:
        small["max_position_embeddings"] = CONTEXT
    if small.get("rope_type", small.get("type")) == "yarn":
        # vLLM takes the longest context to be the original one times the factor.
        small.update({_ORIGINAL: THRESHOLD, "factor": CONTEXT / THRESHOLD})
    for name in small.keys() & {"short_factor", "long_factor"}:
        small[name] = [small[name][at * len(small[name]) // pairs] for at in range(pairs)]
    if sections := small.get("mrope_section"):
        rest = [max(1, section * pairs // sum(sections)) for section in sections[1:]]
        small["mrope_section"] = [pairs - sum(rest), *rest]
    return small


def _whole_fraction(fraction: float) -> float:
    """The nearest quarter, which gives a small head a whole number of pairs to rotate."""
    return max(1, round(4 * fraction)) / 4
