"""Faults that hide from a plain comparison of generated logprobs, and faults in mixtures of experts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks import edits as e
from benchmarks import patches as p
from benchmarks.faults import LLAMA, LLAVA, LM, Fault

PHI, MIXTRAL, QWEN_MOE = "tiny phi3", "tiny mixtral", "tiny qwen3-moe"
ANSWERS: dict[str, Any] = {"suite": None, "options": {"cases": Path(__file__).with_name("answers.csv")}}
LONG: dict[str, Any] = {
    "suite": None,
    "options": {"prompts": ["This is longer than a block of the cache. " * 8]},
}
NO_OP = e.quantise(nothing=True)
SHIFTED = p.change_prompt_logprobs(lambda rows: rows.roll(1, 0))
CLAMPED = p.change_prompt_logprobs(lambda rows: rows.clamp(min=-8))
UNDERSCORES = {
    "type": "Sequence",
    "decoders": [
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
        {"type": "Replace", "pattern": {"String": "e"}, "content": "_"},
    ],
}


def one_case_among(count: int, factor: float) -> Fault:
    prompts = [f"Tell me about the number {number}." for number in range(count - 1)] + ["Is ~~~~~~ a wave?"]
    name, edit = f"one token's embedding x {factor}, in 1 of {count} cases", e.scale_token("~", factor)
    return Fault(name, PHI, "embedding", edit=edit, suite=None, options={"prompts": prompts})


HIDDEN_FAULTS = [
    *(one_case_among(count, factor) for count in (24, 200) for factor in (1.1, 1.2, 1.5)),
    Fault("prompt logprobs a position late", LM, "model", SHIFTED),
    Fault("prompt logprobs a position late, with an image", LLAVA, "model", SHIFTED),
    Fault("prompt logprobs x 1.05", PHI, "model", p.change_prompt_logprobs(lambda rows: rows * 1.05)),
    Fault("prompt logprobs lost where cached", LLAMA, "model", p.zeros_when_cached, **LONG),
    Fault("logprobs of given tokens clamped", PHI, "model", CLAMPED),
    Fault("logprobs of an answer's tokens clamped", PHI, "head", CLAMPED, **ANSWERS),
    Fault(
        "an MLP x 1.2 in decode steps, on a file of answers",
        PHI,
        "decoder 1 mlp",
        p.scale_output("layers.1.mlp", 1.2, p.decoding),
        **ANSWERS,
    ),
    Fault(
        "an MLP x 1.02 under a config that quantises nothing",
        LLAMA,
        "decoder 2 mlp",
        p.scale_output("layers.2.mlp", 1.02),
        both=NO_OP,
    ),
    Fault(
        "final norm x 1.01, and only the candidate has that config",
        LLAMA,
        "head",
        edit=e.in_turn(NO_OP, e.scale_weight("model.norm.weight", 1.01)),
    ),
    Fault(
        "tokenizer's normaliser dropped on both sides",
        LLAMA,
        "prompt",
        both=e.set_tokenizer("Qwen2Tokenizer", normalizer={"type": "Lowercase"}),
    ),
    Fault("byte-level tokenizer read as Llama's", LLAMA, "prompt", both=e.set_tokenizer("LlamaTokenizer")),
    Fault(
        "tokenizer's decoder dropped on both sides",
        "tiny qwen2",
        "text",
        both=e.set_tokenizer("Qwen2Tokenizer", decoder=UNDERSCORES),
    ),
    Fault("one expert too few", MIXTRAL, "decoder 0 mlp", edit=e.set_config(num_experts_per_tok=1)),
    Fault("experts' weights renormalised", QWEN_MOE, "decoder 0 mlp", edit=e.set_config(norm_topk_prob=True)),
    Fault(
        "one expert dead", QWEN_MOE, "decoder 1 mlp", edit=e.scale_weight("1.mlp.experts.3.up_proj.weight", 0)
    ),
    Fault(
        "attention sinks lost",
        "tiny gpt-oss",
        "decoder 1 attention",
        edit=e.scale_weight("layers.1.self_attn.sinks", 0),
    ),
]
