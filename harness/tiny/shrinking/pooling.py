"""Tiny checkpoints of pooling models: an embedder as sentence-transformers saves one, and the classifiers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from harness.core.errors import InputError
from harness.core.system.files import write_json
from harness.tiny.shared.tokenizer import BOS, EOS, write_tokenizer
from harness.tiny.shared.weights import as_saved, normal, save_weights
from harness.tiny.shrinking.classes import Config, blaming, resolve
from harness.tiny.shrinking.config import shrink_config
from harness.tiny.shrinking.defaults import default_config
from harness.tiny.shrinking.weights import randomise

FORMS = {
    "embed": ("MODEL_MAPPING_NAMES", 0),
    "token-embed": ("MODEL_MAPPING_NAMES", 0),
    "classify": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES", 3),
    "score": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES", 1),
    "token-classify": ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES", 5),
}
"""For each task, Transformers' table of its classes, and the number of labels."""
LONGEST_INPUT = 96
POSITIONS = 256
DENSE_WIDTH = 64
QUERY_GAIN = 2.0
"""An encoder's tokens would otherwise all attend alike, and end up as one vector."""


def architecture_for(model_type: str, form: str) -> str | None:
    found = getattr(modeling_auto, FORMS[form][0]).get(model_type)
    return found if isinstance(found, str) else None


def write_pooling(model_type: str, form: str, folder: Path, seed: int = 0) -> None:
    if not (architecture := architecture_for(model_type, form)):
        raise InputError(f"Transformers has no class of {model_type} for the task {form}. Choose another.")
    is_encoder = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    config = _config(model_type, is_encoder, folder) | {"architectures": [architecture]}
    if labels := FORMS[form][1]:
        config["id2label"] = {str(at): f"class {at}" for at in range(labels)}
        config.pop("num_labels", None)
    with blaming(f"build a shrunk {architecture}"), torch.random.fork_rng(devices=[]):
        model = getattr(transformers, architecture)(resolve(config)).float()
        randomise(model, seed)
    for name, weight in model.named_parameters():
        weight.data *= QUERY_GAIN if name.endswith(".query.weight") else 1.0
    save_weights(folder, as_saved(model))
    write_json(folder / "config.json", {**config, **_older_keys(model.config), "torch_dtype": "float32"})
    if not labels:
        _write_modules(folder, model.config.hidden_size, "mean_tokens" if is_encoder else "lasttoken", seed)


def _config(model_type: str, is_encoder: bool, folder: Path) -> Config:
    """It writes the tokenizer too, whose ids the config has."""
    config = shrink_config(default_config(model_type))
    config.update({name: POSITIONS for name in ("max_position_embeddings", "n_positions") if name in config})
    tokenizing: dict[str, Any] = {"as_qwen": model_type == "qwen2"}
    if is_encoder:
        config.update(is_decoder=False)
        if "num_key_value_heads" in config:
            config["num_key_value_heads"] = config["num_attention_heads"]
        # Of the models that have token types, RoBERTa and its kin never get a second one.
        has_types = config.get("type_vocab_size", 0) > 1 and "roberta" not in model_type
        second, names = ":1" * has_types, ["input_ids", *["token_type_ids"] * has_types, "attention_mask"]
        tokenizing.update(form=f"{BOS} $A {EOS}", pair_form=f"{BOS} $A {EOS} $B{second} {EOS}{second}")
        tokenizing.update(model_input_names=names, model_max_length=POSITIONS - 2)
    vocabulary = write_tokenizer(folder, **tokenizing)
    config.update({name: vocabulary.pad_id for name in config if name.endswith("_token_id")})
    return {**config, **vocabulary.token_config, "vocab_size": len(vocabulary.ids)}


def _older_keys(config: Any) -> Config:
    """Keys that vLLM needs for some types, and that Transformers' config classes do not write."""
    if positions := {"gte": "rope", "xlm-roberta": "absolute"}.get(config.model_type):
        return {"position_embedding_type": positions}
    if config.model_type != "nomic_bert":
        return {}
    return {
        "activation_function": "swiglu",
        **dict.fromkeys(("mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias", "rotary_emb_interleaved"), False),
        "rotary_emb_scale_base": None,
        "layer_norm_epsilon": config.layer_norm_eps,
        "n_inner": config.intermediate_size,
        "n_embd": config.hidden_size,
        "n_layer": config.num_hidden_layers,
    }


def _write_modules(folder: Path, width: int, pooling: str, seed: int) -> None:
    """Pooling, a dense layer and a normalisation, in the form that most of the Hub has."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    write_json(
        folder / "sentence_bert_config.json", {"max_seq_length": LONGEST_INPUT, "do_lower_case": False}
    )
    prompts = {"prompts": {"query": "query: ", "document": ""}, "default_prompt_name": None}
    write_json(folder / "config_sentence_transformers.json", prompts)
    modes = {f"pooling_mode_{mode}": mode == pooling for mode in ("cls_token", "mean_tokens", "lasttoken")}
    dense = {"in_features": width, "out_features": DENSE_WIDTH, "bias": True}
    for name, config in (
        ("1_Pooling", {"word_embedding_dimension": width, **modes}),
        ("2_Dense", {**dense, "activation_function": "torch.nn.modules.activation.Tanh"}),
    ):
        (folder / name).mkdir()
        write_json(folder / name / "config.json", config)
    weight, bias = normal("dense", (DENSE_WIDTH, width), seed), normal("dense bias", (DENSE_WIDTH,), seed)
    save_weights(folder / "2_Dense", {"linear.weight": weight / width**0.5, "linear.bias": 0.1 * bias})
