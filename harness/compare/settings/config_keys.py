"""What is known about the keys of configs: which say nothing, which do nothing, and which mean the same."""

from __future__ import annotations

import re
from typing import Any

BOOKKEEPING = re.compile(
    r"transformers_version|(torch_)?dtype|auto_map|label2id|name_or_path|\w*processor_(class|type)"
    r"|feature_extractor_type|use_cache|return_dict|output_\w+s"
)
"""No setting of the model, so a difference is not even named."""
IDLE = re.compile(
    r"\w*(dropout|pdrop|layerdrop|drop_path|init_std|initializer|_loss|jitter)\w*|pretraining_tp"
    r"|gradient_checkpointing|chunk_size(_feed_forward)?|mamba_chunk_size|cache_implementation"
    r"|num_nextn_predict_layers|mtp_\w+|time_step_(min|max|floor)|use_mamba_kernels|use_flash_attn\w*"
    r"|attn_implementation|do_sample|temperature|top_p|max_length|num_beams|mask_(time|feature)_\w+"
)
"""For training, or for how a result is computed and not what it is."""
SETS_LAYER_TYPES = re.compile(
    r"use_sliding_window|max_window_layers|sliding_window_pattern|full_attention_interval"
)
SEEN_ELSEWHERE = re.compile(
    r"architectures|model_type|tie_word_embeddings|vocab_size|\w+_token_(id|index)|\w+ion_config|id2label"
    rf"|{SETS_LAYER_TYPES.pattern}"
)
"""Where one of these acts, another setting differs too, or the prompts do, or every logprob does."""
SHAPE = re.compile(
    r"(?!\w*(window|chunk|per_tok))(\w+_(size|dim|rank|heads|layers|experts)|[nd]_(embd|head|layer|inner|model)"
    r"|depth|layer_types|vision_feature_layer)"
)
SCALE = re.compile(r"\w*(multiplier|scale|scalar|scaling_factor|bias|interleave)\w*")
"""A conversion may change a shape or a scale and the weights with it, and compute the same."""
READ_BY_ENGINE = ("sliding_window", "attention_chunk_size", "is_causal", "head_dtype")
"""vLLM applies these to any model, whether or not its code mentions them."""
CONTEXTS = ("max_position_embeddings", "n_positions", "max_target_positions", "seq_length", "max_seq_len")
ROPE_DEFAULTS = {
    "rope_type": "default",
    "partial_rotary_factor": 1.0,
    "factor": 1.0,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "mrope_interleaved": False,
}
SYNONYMS = {
    "swish": "silu",
    "swiglu": "silu",
    "geglu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
    "gelu_accurate": "gelu_pytorch_tanh",
    "gelu_python_tanh": "gelu_pytorch_tanh",
    "su": "longrope",
    "mrope": "default",
    "deepseek_yarn": "yarn",
    "deepseek_llama_scaling": "default",
}
"""Names of activations and of ropes."""


def same(reference: Any, candidate: Any) -> bool:
    """Whether two values mean the same."""
    both = (reference, candidate)
    if all(isinstance(value, str) for value in both):
        return bool(SYNONYMS.get(reference, reference) == SYNONYMS.get(candidate, candidate))
    if all(isinstance(value, list | tuple) for value in both):
        return len(reference) == len(candidate) and all(map(same, reference, candidate))
    if all(isinstance(value, int | float) for value in both) and float in map(type, both):
        return bool(reference == candidate or abs(reference - candidate) <= 1e-6 * abs(reference))
    return bool(reference == candidate)


def leaf(path: str) -> str:
    return path.rpartition(".")[2]
