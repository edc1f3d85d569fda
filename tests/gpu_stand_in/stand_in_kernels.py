"""What the stand-in puts in place of CUDA's kernels, and what Triton's interpreter needs for the rest."""

from __future__ import annotations

import os
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch.nn import functional
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.ops import triton_prefill_attention

ROWS = 512
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda values: values.relu().square(),
}


@cache
def install() -> None:
    _teach_bfloat16()
    _patch_language_once()
    if os.environ.get("STAND_IN_ATTENTION") != "triton":
        triton_attn.unified_attention = partial(_attend, triton_attn.unified_attention)
        triton_attn.triton_reshape_and_cache_flash = partial(
            _store, triton_attn.triton_reshape_and_cache_flash
        )
    # The interpreter's cost is for each tile, and Whisper's encoder has 53,000 of the usual size.
    triton_prefill_attention.get_block_size = lambda _dtype: 256
    _custom_ops.topk_softmax = partial(_route, partial(torch.softmax, dim=-1))
    _custom_ops.topk_sigmoid = partial(_route, torch.sigmoid)
    UnquantizedFusedMoEMethod.is_monolithic = False
    UnquantizedFusedMoEMethod.forward_oot = _run_experts


def _store(kernel: Any, key: Any, value: Any, keys: Any, values: Any, slots: Any, *rest: Any) -> None:
    if keys.dtype != key.dtype:
        kernel(key, value, keys, values, slots, *rest)
        return
    [rows], size = torch.where(slots >= 0), keys.shape[1]
    for kept, new in ((keys, key), (values, value)):
        kept[slots[rows] // size, slots[rows] % size] = new[rows]


def _attend(kernel: Any, **given: Any) -> None:
    """Plain attention over the paged cache, with a window and a cap. All else is left to vLLM's kernel."""
    query, starts, causal = given["q"], given["cu_seqlens_q"].tolist(), given["causal"]
    special = ("alibi_slopes", "sinks", "output_scale", "mm_prefix_range", "rswa_prefix_lens")
    window = given["window_size"][0]
    is_plain = given["k"].dtype == query.dtype and given["chunk_lookback"] < 0 and isinstance(causal, bool)
    if not is_plain or (window >= 0 and not causal) or any(given[name] is not None for name in special):
        kernel(**given)
        return
    for at, length in enumerate(given["seqused_k"].tolist()):
        blocks = given["block_table"][at, : -(-length // given["k"].shape[1])]
        key, value = (given[name][blocks].flatten(0, 1)[:length].float() for name in "kv")
        for start in range(starts[at], starts[at + 1], ROWS):
            end = min(start + ROWS, starts[at + 1])
            grouped = query[start:end].float().unflatten(1, (key.shape[1], -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, key) * given["softmax_scale"]
            if cap := given["softcap"]:
                scores = cap * torch.tanh(scores / cap)
            if causal:
                behind = (torch.arange(start, end) + length - starts[at + 1])[:, None] - torch.arange(length)
                scores.masked_fill_((behind < 0) | (behind > (window if window >= 0 else length)), -torch.inf)
            given["out"][start:end] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), value).flatten(1, 2)


def _route(
    score: Any,
    weights: Any,
    chosen: Any,
    _places: Any,
    logits: Any,
    renormalize: bool = False,
    bias: Any = None,
    factor: float = 1.0,
    is_padding: Any = None,
) -> None:
    scores = score(logits.float())
    best = (scores if bias is None else scores + bias).topk(chosen.shape[-1]).indices
    kept = scores.gather(-1, best)
    weights.copy_(factor * (kept / kept.sum(-1, keepdim=True) if renormalize else kept))
    chosen.copy_(best)


def _run_experts(_method: Any, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, **_: Any) -> Any:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        rows, slots = torch.where(topk_ids == expert)
        weight = topk_weights[rows, slots, None].float()
        before, after = (weight, 1) if layer.apply_router_weight_on_input else (1, weight)
        biases = [getattr(layer, name)[expert] for name in ("w13_bias", "w2_bias") if hasattr(layer, name)]
        wide = functional.linear((x[rows] * before).to(x.dtype), layer.w13_weight[expert], *biases[:1])
        active = _activate(layer, wide.float()).to(x.dtype)
        total.index_add_(
            0, rows, after * functional.linear(active, layer.w2_weight[expert], *biases[1:]).float()
        )
    return total.to(x.dtype)


def _activate(layer: Any, wide: Any) -> Any:
    name = layer.activation.value
    if name == "swigluoai":
        gate, up = wide[:, ::2].clamp(max=7), wide[:, 1::2].clamp(-7, 7)
        return (up + 1) * gate * torch.sigmoid(1.702 * gate)
    if name.removesuffix("_no_mul") not in ACTIVATIONS or layer.moe_config.swiglu_limit is not None:
        raise NotImplementedError(f"the stand-in has no experts with {name}, nor with a limit")
    if name.endswith("_no_mul"):
        return ACTIVATIONS[name.removesuffix("_no_mul")](wide)
    gate, up = wide.chunk(2, -1)
    return ACTIVATIONS[name](gate) * up


def _patch_language_once() -> None:
    """The interpreter swaps Triton's functions for its own at each call, which takes most of its time."""
    patch, done = interpreter._patch_lang, set()

    def once(function: Any) -> Any:
        if (home := function.__globals__["__name__"]) not in done:
            done.add(home)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = once


def _teach_bfloat16() -> None:
    """The interpreter keeps a bfloat16 as its 16 bits, and would add and multiply those as whole numbers."""
    builder, cast, dot = InterpreterBuilder, InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def in_float32(method: Any) -> Any:
        def widened(self: Any, *given: Any) -> Any:
            if not any(map(_is_bfloat16, given)):
                return method(self, *given)
            result = method(self, *map(_widen, given))
            return result if result.data.dtype == bool else _narrow(result)

        return widened

    def cast_impl(self: Any, source: Any, kind: Any) -> Any:
        if kind.scalar == tl.bfloat16:
            return _narrow(_widen(source))
        return cast(self, _widen(source), kind)

    for name in ("binary_op", "unary_op", "create_fma"):
        setattr(builder, name, in_float32(getattr(builder, name)))
    builder.cast_impl = cast_impl
    builder.create_dot = lambda self, left, right, *rest: dot(self, _widen(left), _widen(right), *rest)
    builder.get_bf16 = lambda self, value: _narrow(self.get_fp32(value))


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.data.dtype == np.uint16 and value.dtype.scalar.is_bf16()


def _widen(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(value: Any) -> Any:
    rounded = torch.from_numpy(np.array(value.data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
