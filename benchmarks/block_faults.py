"""Faults that bfloat16's rounding hides end to end: small ones, and those of routers and single experts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from benchmarks import edits as e
from benchmarks import patches as p
from benchmarks.faults import LLAMA, LLAVA, LM, Fault
from benchmarks.hidden_faults import MIXTRAL, QWEN_MOE

DEEPSEEK, HYBRID = "tiny deepseek_v3:rope_yarn", "tiny nemotron_h"


SHORT: dict[str, Any] = {"suite": None, "options": {"prompts": ["Explain tides.", "Write about bees."]}}


def one_percent(model: str, where: str, ending: str, *, vision: bool = False) -> Fault:
    return Fault(f"{ending} x 1.01", model, where, p.scale_output(ending, 1.01, vision=vision))


def weight_by(factor: float, model: str, where: str, ending: str) -> Fault:
    return Fault(f"{ending} x {factor}", model, where, edit=e.scale_weight(ending, factor))


def eight_bits(values: Any) -> Any:
    step = values.abs().amax(-1, keepdim=True).float() / 127
    return ((values / step).round() * step).to(values.dtype)


def stale_last_head(heads: Any) -> Any:
    """As if a kernel had skipped the end of a tile, in the first row of each step."""
    heads[..., 0, -32:] = 0
    return heads


def favour_first_expert(logits: Any) -> Any:
    logits[..., 0] += 0.25
    return logits


BLOCK_FAULTS = [
    one_percent(LM, "decoder 17 mlp", "layers.17.mlp"),
    one_percent(LM, "decoder 4 attention", "layers.4.self_attn"),
    one_percent(LLAMA, "decoder 1 attention", "layers.1.self_attn"),
    one_percent(LLAMA, "embedding", "embed_tokens"),
    one_percent("tiny gpt_neox", "decoder 1 mlp", "layers.1.mlp"),
    one_percent(MIXTRAL, "decoder 1 mlp", "layers.1.block_sparse_moe"),
    one_percent(LLAVA, "vision 1 mlp", "layers.1.mlp", vision=True),
    one_percent(LLAVA, "projector", "multi_modal_projector"),
    # A long prompt crashes this vLLM's Mamba 2: see cpu-mamba2-prefix-caching in the known differences.
    replace(weight_by(1.01, HYBRID, "decoder 0 mixer", "layers.0.mixer.out_proj.weight"), **SHORT),
    weight_by(1.01, LLAMA, "decoder 3 attention", "layers.3.self_attn.v_proj.weight"),
    weight_by(1.01, LLAMA, "head", "lm_head.weight"),
    weight_by(0.99, LLAMA, "decoder 1 mlp", "layers.1.mlp.up_proj.weight"),
    weight_by(1.02, LLAMA, "decoder 2 attention", "layers.2.self_attn.q_proj.weight"),
    Fault(
        "an MLP x 1.01 in decode steps",
        LLAMA,
        "decoder 2 mlp",
        p.scale_output("layers.2.mlp", 1.01, p.decoding),
    ),
    Fault(
        "activations in 8 bits", LLAMA, "decoder 2 mlp", p.change_output("layers.2.mlp.act_fn", eight_bits)
    ),
    Fault(
        "a head lost in each step's first row",
        LLAMA,
        "decoder 3 attention",
        p.change_inputs("layers.3.self_attn.o_proj", stale_last_head),
    ),
    Fault(
        "a router favours one expert",
        MIXTRAL,
        "decoder 1 mlp",
        p.change_output("layers.1.block_sparse_moe.gate", favour_first_expert),
    ),
    weight_by(1.1, QWEN_MOE, "decoder 1 mlp", "layers.1.mlp.gate.weight"),
    weight_by(0, DEEPSEEK, "decoder 3 mlp", "layers.3.mlp.gate.e_score_correction_bias"),
    weight_by(1.05, QWEN_MOE, "decoder 1 mlp", "1.mlp.experts.5.down_proj.weight"),
    weight_by(1.05, MIXTRAL, "decoder 0 mlp", "0.block_sparse_moe.experts.2.w2.weight"),
    Fault(
        "two experts swapped",
        QWEN_MOE,
        "decoder 0 mlp",
        edit=e.swap_weights(*(f"model.layers.0.mlp.experts.{n}.down_proj.weight" for n in (1, 6))),
    ),
]
