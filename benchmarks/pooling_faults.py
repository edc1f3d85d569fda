"""Faults in pooling models, each with the stage and the place at which it ought to be found."""

from __future__ import annotations

from typing import Any

from benchmarks import edits as e
from benchmarks import patches as p
from benchmarks.faults import Fault

EMBEDDER, DECODER = "tiny bert, task embed", "tiny llama, task embed"
CLASSIFIER, TAGGER = "tiny bert, task classify", "tiny bert, task token-classify"
POOLERS = "vllm.model_executor.layers.pooler"


def first_token(_original: Any, _pooler: Any, hidden: Any, batch: Any) -> Any:
    return hidden[batch.get_pooling_cursor().first_token_indices_gpu].float()


def last_but_one(_original: Any, _pooler: Any, hidden: Any, batch: Any) -> Any:
    return hidden[batch.get_pooling_cursor().last_token_indices_gpu - 1]


def mean_over_longest(original: Any, pooler: Any, hidden: Any, batch: Any) -> Any:
    """Divides by the batch's longest length, as if padding counted."""
    lengths = batch.get_pooling_cursor().prompt_lens_cpu.to(hidden.device)
    return original(pooler, hidden, batch) * (lengths / lengths.max())[:, None]


def no_dense_layer(model: Any) -> None:
    model.pooler.poolers_by_task["embed"].head.projector = None


def no_dense_activation(model: Any) -> None:
    del model.pooler.poolers_by_task["embed"].head.projector[-1]


def one_token_short(original: Any, parameters: Any) -> Any:
    arguments = original(parameters)
    if parameters.truncate_prompt_tokens:
        arguments["max_length"] -= 1
    return arguments


no_token_types = p.change_inputs("token_type_embeddings", lambda types: (0 * types,))
cls_for_mean = p.wrap(f"{POOLERS}.seqwise.methods:MeanPool.forward", first_token)

POOLING_FAULTS = [
    Fault("CLS for mean pooling", "MiniLM", "pooler", cls_for_mean),
    Fault(
        "normalisation lost",
        "MiniLM",
        "head",
        p.wrap(f"{POOLERS}.activations:PoolerNormalize.forward_chunk", lambda _own, _self, values: values),
    ),
    Fault("dense layer lost", EMBEDDER, "head", no_dense_layer),
    Fault("dense layer's tanh lost", EMBEDDER, "head", no_dense_activation),
    Fault("token types dropped", "reranker", "embedding", no_token_types),
    Fault(
        "sigmoid for softmax",
        CLASSIFIER,
        "head",
        p.wrap(f"{POOLERS}.activations:PoolerClassify.forward_chunk", lambda _own, _self, x: x.sigmoid()),
    ),
    Fault(
        "truncation one token short",
        "MiniLM",
        "prompt",
        p.wrap("vllm.renderers.params:TokenizeParams.get_encode_kwargs", one_token_short),
    ),
    Fault(
        "last token but one pooled",
        DECODER,
        "pooler",
        p.wrap(f"{POOLERS}.seqwise.methods:LastPool.forward", last_but_one),
    ),
    Fault(
        "mean over the batch's longest length",
        EMBEDDER,
        "model",
        p.wrap(f"{POOLERS}.seqwise.methods:MeanPool.forward", mean_over_longest),
    ),
    Fault("an encoder's MLP x 1.05", "MiniLM", "encoder 3 mlp", p.scale_output("layer.3.output.dense", 1.05)),
    Fault("GELU by tanh in a tagger", TAGGER, "encoder 0 mlp", edit=e.set_config(hidden_act="gelu_new")),
]
