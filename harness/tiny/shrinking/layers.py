"""Chooses the few layers that show every kind in a model, and renumbers the config for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

LONGEST_RUN = 8
"""The first layers are kept in one run, so that a config's periods and offsets still describe them."""

_COUNTS = ("num_layers_per_stack", "num_hidden_layers", "n_layer", "n_layers", "num_layers")
_BOUNDARIES = (
    "first_k_dense_replace",
    "num_dense_layers",
    "max_window_layers",
    "moe_layer_start_index",
    "dense_mlp_idx",
    "num_hash_layers",
)
"""The index of the first layer of another kind."""
_PERIODS = {
    "attn_layer_period": "attn_layer_offset",
    "expert_layer_period": "expert_layer_offset",
    "decoder_sparse_step": "",
    "moe_layer_interval": "",
    "moe_layer_freq": "",
}
"""Each with the field that says which layer of the period is special. Without one it is the last."""
_INDEX_LISTS = (
    "mlp_only_layers",
    "moe_layers",
    "full_attn_idxs",
    "hybrid_layer_ids",
    "local_layer_ids",
    "attn_layer_indices",
)
_PATTERNS = ("hybrid_override_pattern", "index_topk_pattern")
"""Text with a letter for each layer."""
_OTHER_LISTS = ("_token_id", "_limit", "_multipliers", "_cycles", "architectures")
"""The endings of lists that are as long as the model is deep only by chance."""


def fewer_layers(config: Mapping[str, Any], resolved: Mapping[str, Any], fewest: int) -> dict[str, Any]:
    """The fields that change. `resolved` is `config` with what Transformers derives from it."""
    counts = [config[name] for name in _COUNTS if config.get(name)]
    count = counts[0] if counts else len(resolved.get("layers_block_type") or ())
    if not count:
        return {}
    return renumbered(config, resolved, count, _choose({**config, **resolved}, count, fewest))


def renumbered(
    config: Mapping[str, Any], resolved: Mapping[str, Any], count: int, kept: Sequence[int]
) -> dict[str, Any]:
    """The fields that change when only these of `count` layers stay."""
    changes: dict[str, Any] = {}
    for name, value in config.items():
        if value is None:
            continue
        if name in _COUNTS:
            changes[name] = len(kept) * value // count
        elif name in _BOUNDARIES:
            changes[name] = sum(index < value for index in kept)
        elif name == "moe_layer_end_index" and value >= 0:
            changes[name] = sum(index <= value for index in kept) - 1
        elif name == "num_kv_shared_layers":
            changes[name] = sum(index >= count - value for index in kept)
        elif name in _INDEX_LISTS:
            changes[name] = [at for at, index in enumerate(kept) if index in value]
        elif name == "per_layer_config":
            changes[name] = {str(kept.index(int(at))): own for at, own in value.items() if int(at) in kept}
        elif name == "linear_attn_config":
            changes[name] = value | {
                key: [at + 1 for at, index in enumerate(kept) if index + 1 in value[key]]
                for key in value.keys() & {"full_attn_layers", "kda_layers"}
            }
    for name, value in config.items():
        each: Any = resolved.get(name) if value is None else value
        if _is_per_layer(name, each, count):
            chosen = [each[index] for index in kept]
            changes[name] = "".join(chosen) if isinstance(each, str) else chosen
    return changes


def _is_per_layer(name: str, value: Any, count: int) -> bool:
    is_sequence = isinstance(value, list | tuple) or (name in _PATTERNS and isinstance(value, str))
    is_other = name in _INDEX_LISTS or name.startswith("mtp_") or name.endswith(_OTHER_LISTS)
    return is_sequence and not is_other and len(value) == count


def _choose(config: Mapping[str, Any], count: int, fewest: int) -> Sequence[int]:
    firsts: dict[str, int] = {}
    for index in range(count):
        firsts.setdefault(repr(_kind(config, index, count)), index)
    run = max(min(fewest, count), *(index + 1 for index in firsts.values() if index < LONGEST_RUN))
    return sorted({*range(run), *firsts.values()})


def _kind(config: Mapping[str, Any], index: int, count: int) -> list[Any]:
    """All that the config says about one layer."""
    has_windows = config.get("use_sliding_window", True)
    kind = [value[index] for name, value in config.items() if _is_per_layer(name, value, count)]
    kind += [index in (config.get(name) or ()) for name in _INDEX_LISTS]
    kind += [
        index < (config.get(name) or 0) for name in _BOUNDARIES if has_windows or name != "max_window_layers"
    ]
    kind += [
        index % period == config.get(offset, period - 1)
        for name, offset in _PERIODS.items()
        if isinstance(period := config.get(name), int) and period > 0
    ]
    return [*kind, index >= count - (config.get("num_kv_shared_layers") or 0)]
