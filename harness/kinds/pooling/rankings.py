"""What a pooling model's users would notice: cosines, labels and rankings. None of it decides a verdict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.core.request import Request
from harness.core.result import PooledFigures
from harness.kinds.pooling.compare import cosines, is_vector

MOST_RANKED = 1000
NEIGHBOURS = 3


@dataclass(frozen=True)
class Outputs:
    """One case's values on both sides, which have one shape."""

    request: Request
    reference: np.ndarray
    candidate: np.ndarray


def pooled_figures(task: str, outputs: Sequence[Outputs]) -> PooledFigures:
    figures = PooledFigures(task)
    if vectors := [cosines(one.reference, one.candidate) for one in outputs if is_vector(one.request)]:
        figures.least_cosine = float(np.concatenate(vectors).min())
        figures.mean_cosine = float(np.concatenate(vectors).mean())
    for one in outputs:
        if one.request.pooling.task.endswith("classify") and (changed := _changed_labels(one)) is not None:
            figures.labels += len(changed)
            figures.labels_changed += int(changed.sum())
    rankings = [*_by_query(outputs), *_by_similarity(outputs)]
    figures.rankings, figures.rankings_changed = len(rankings), sum(rankings)
    return figures


def _changed_labels(one: Outputs) -> np.ndarray | None:
    """For each row. Labels that do not exclude each other are each on or off. A bare number has no label."""
    if one.request.pooling.probabilities == "sigmoid":
        return np.any((one.reference > 0.5) != (one.candidate > 0.5), axis=1)
    return (
        one.reference.argmax(axis=1) != one.candidate.argmax(axis=1) if one.reference.shape[1] > 1 else None
    )


def _by_query(outputs: Sequence[Outputs]) -> Iterator[bool]:
    """For each query with several documents, whether their order changed."""
    queries: dict[object, dict[str, Outputs]] = defaultdict(dict)
    for one in outputs:
        if (pool := one.request.pooling).document is not None and one.reference.size == 1:
            queries[one.request.prompt, replace(pool, document=None)][pool.document] = one
    for documents in queries.values():
        if len(documents) > 1:
            scores = np.array([[one.reference.item(), one.candidate.item()] for one in documents.values()])
            ours, theirs = np.argsort(-scores, axis=0, kind="stable").T
            yield bool((ours != theirs).any())


def _by_similarity(outputs: Sequence[Outputs]) -> Iterator[bool]:
    """For each text, whether its nearest neighbours among the others changed, or their order."""
    plain = (one for one in outputs if one.request.pooling.task == "embed")
    # Texts that the tokenizer makes the same would tie.
    distinct = {one.reference.tobytes(): one for one in plain if one.request.pooling.dimensions is None}
    texts = list(
        {one.request.prompt or str(one.request.prompt_ids): one for one in distinct.values()}.values()
    )
    if len(texts := texts[:MOST_RANKED]) < 3:
        return
    nearest = []
    for side in ("reference", "candidate"):
        vectors = np.concatenate([getattr(one, side) for one in texts]).astype(np.float64)
        vectors = np.nan_to_num(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30))
        similarities = vectors @ vectors.T
        np.fill_diagonal(similarities, -np.inf)
        nearest.append(np.argsort(-similarities, axis=1, kind="stable")[:, :NEIGHBOURS])
    yield from np.any(nearest[0] != nearest[1], axis=1).tolist()
