"""What a report says about a pooling model, whose errors are not in nats."""

from __future__ import annotations

import math
from collections.abc import Iterator

from harness.core.result import Allowance, Figures, PooledFigures

SENTENCES = {
    "vector": "{place:row}the vectors are {size:.2g} of the reference's length apart, at a cosine of "
    "{cosine:.6f} (lengths: {reference_name} {reference:.6g}, {candidate_name} {candidate:.6g})",
    "score": "{place:row}the score: {reference_name} {reference:.7g}, {candidate_name} {candidate:.7g}",
    "label_score": "{place:row}label {label}: {reference_name} {reference:.7g}, {candidate_name} "
    "{candidate:.7g}",
    "pooled_shape": "the outputs' shapes differ: {reference_name} {reference:shapes}, {candidate_name} "
    "{candidate:shapes}",
    "pooled_not_finite": "{place:row}the {sides:sides} gave NaN or infinity",
    "token_count": "the numbers of tokens differ: {reference_name} {reference}, {candidate_name} {candidate}",
    "only_length": "They point the same way, and differ in scale, as when one side does not normalise.",
    "not_truncated": "sentence-transformers cuts long text, and vLLM refuses it unless the request has "
    '"truncate_prompt_tokens": -1.',
    "truncation_side": "The request has a truncation_side. With one, vLLM cuts the finished token ids, "
    "special tokens too, and Transformers cuts the text and keeps those.",
    "default_prompt": "sentence-transformers puts the checkpoint's default prompt, {prompt!r}, before each "
    "text, and vLLM does not. Its users must add it. Give a case a prompt_name to have that done here.",
    "empty_document": "The document is empty. vLLM then encodes the query alone, and sentence-transformers "
    "still encodes a pair, with its second separator.",
    "no_output": "the {side} gave no output",
    "pooled_too_noisy": "Rounding alone moves this model's outputs by {noise:.2g} in {dtype}, which would "
    "hide a fault. Use a finer --dtype, add cases, or state a --tolerance.",
    "pooled_routing": "{dtype} gives no verdict for this mixture of experts. Some outputs differ, by up to "
    "{worst:.2g}, but so they do when rounding sends a token to another expert. Use --dtype float32.",
    "ignores_input": "The reference's output hardly depends on its input: different texts moved it by "
    "{response:.2g}, where {needed:.2g} is needed. Agreement would prove nothing. Check the checkpoint's "
    "weights and its tokenizer, or use a finer --dtype.",
    "input_not_probed": "The run did not show that the output depends on the input. Add another case.",
    "counted_tokens": "A server does not show the token ids, so only their number was compared.",
}
MEANINGS = {
    "least cosine": "between the two sides' vectors",
    "labels changed": "no part of the verdict",
    "rankings changed": "no part of the verdict",
}


def measure(pooling: PooledFigures) -> str:
    """What an error is called, for the task."""
    return "relative distance" if pooling.task in ("embed", "token-embed") else "error"


def definition(pooling: PooledFigures) -> str:
    vectors = "A vector's error is its distance from the reference's, over the length of that one."
    scores = "The error of scores is their largest difference. For probabilities, it is that of their logs."
    tasks = pooling.task.split(" and ")
    return " ".join(dict.fromkeys(vectors if task.endswith("embed") else scores for task in tasks))


def compared(pooling: PooledFigures, figures: Figures) -> str:
    rows = "token" if pooling.task.startswith("token") else "output"
    return f"{figures.positions} {rows}{'s' * (figures.positions != 1)}"


def model_lines(pooling: PooledFigures, figures: Figures, allowance: Allowance) -> Iterator[str]:
    """The `model` stage's lines, without their indent."""
    yield (
        f"{pooling.task}: {compared(pooling, figures)}; mean {measure(pooling)} {figures.mean:.2g} "
        f"({allowance.mean:.2g} allowed), worst {figures.worst:.2g}"
    )
    if effects := [f"{name} {value}" for name, value in effects_of(pooling)]:
        yield "; ".join(effects)


def effects_of(pooling: PooledFigures) -> Iterator[tuple[str, str]]:
    """What users would notice, each with a name and a value."""
    if math.isfinite(pooling.least_cosine):
        yield "least cosine", f"{pooling.least_cosine:.7f}"
    if pooling.labels:
        yield "labels changed", f"{pooling.labels_changed} of {pooling.labels}"
    if pooling.rankings:
        yield "rankings changed", f"{pooling.rankings_changed} of {pooling.rankings}"
