"""Tiny text models, and the text part of the others.

Configs are written as plain JSON in the spelling of the Hub's checkpoints. What Transformers saves is
spelled for its own version, and older engines misread or refuse it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from harness.core.errors import InputError
from harness.tiny.shared.tokenizer import CONTEXT, Vocabulary, chat_template, write_tokenizer
from harness.tiny.shared.weights import as_saved, save_weights, start_model

HIDDEN_SIZE = 128
HEAD_SIZE = 32
"""The smallest that vLLM's CPU attention kernel takes."""

_BY_TYPE: dict[str, dict[str, Any]] = {
    "mistral": {"head_dim": HEAD_SIZE, "sliding_window": None},
    "qwen3": {"head_dim": HEAD_SIZE},
    "gemma2": {"head_dim": HEAD_SIZE, "query_pre_attn_scalar": HEAD_SIZE, "tie_word_embeddings": True},
}


def text_config(model_type: str, vocabulary: Vocabulary, **overrides: Any) -> dict[str, Any]:
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise InputError(f"Transformers has no text model of type {model_type!r}. Try llama or qwen2.")
    return {
        "model_type": model_type,
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]],
        "vocab_size": len(vocabulary.ids),
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": 2 * HIDDEN_SIZE,
        "num_hidden_layers": 2,
        "num_attention_heads": HIDDEN_SIZE // HEAD_SIZE,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        **vocabulary.token_config,
        **_BY_TYPE.get(model_type, {}),
        **overrides,
    }


def write_text_model(folder: Path, model_type: str, seed: int = 0, **config_overrides: Any) -> None:
    """Write a model that takes Llama's config. Overrides go into config.json as given."""
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = write_tokenizer(folder, template=chat_template(), as_qwen=model_type == "qwen2")
    model = start_model(folder, text_config(model_type, vocabulary, **config_overrides), vocabulary, seed)
    save_weights(folder, as_saved(model))


def write_llama(folder: Path, seed: int) -> None:
    write_text_model(folder, "llama", seed)
