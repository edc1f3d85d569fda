"""The `prompt` and `pixels` stages."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from harness.compare.outputs import text_finding
from harness.core.evidence import Observation
from harness.core.result import Finding, Remark, Stage
from harness.core.trace import Trace, around_difference

ROUNDING = {"float32": 0.0, "float16": 2.0**-11, "bfloat16": 2.0**-8}
"""The most that a cast to each dtype changes a value, in proportion."""
PIXEL_SLACK = 1e-4
"""For the order of float32 operations. A step of 1 in 255 is at least 40 times as large."""
FEW_LEVELS = 0.1
"""In normalised units, about six steps of 1 in 255."""


def case_prompt_finding(seen: Observation, placeholder_id: int | None) -> Finding | None:
    """The `prompt` stage of a case that broke neither engine."""
    reference, candidate = seen.pair.reference, seen.pair.candidate
    if not seen.pair.ran:
        return refusal_finding(reference, candidate)
    finding = prompt_finding(reference.prompt_ids, candidate.prompt_ids)
    if not finding and reference.encoder_ids and candidate.encoder_ids:
        finding = prompt_finding(reference.encoder_ids, candidate.encoder_ids, "encoder_prompt")
    if finding:
        finding.remarks += _message_remarks(seen.job.request.messages or [])
    ours, theirs = (count_of(placeholder_id, trace) for trace in (reference, candidate))
    if finding and ours != theirs:
        finding.remarks.append(Remark("placeholders", {"reference": ours, "candidate": theirs}))
        if (wanted := seen.recipe_placeholders) is not None:
            finding.remarks.append(who_follows(ours == wanted, theirs == wanted, f"{wanted} placeholders"))
    if finding and seen.prompts:
        finding.facts["texts"] = seen.prompts
        is_named = any(remark.code in ("doubled_bos", "extra_bos") for remark in finding.remarks)
        finding.remarks += [seen.prompt_cause] if seen.prompt_cause and not is_named else []
    return finding


def _message_remarks(messages: Sequence[dict[str, Any]]) -> Iterator[Remark]:
    """What the messages hold that the engines are known to treat differently."""
    if any(message["role"] == "developer" for message in messages):
        yield Remark("developer_turn")
    if any("text" in a and "text" in b for message in messages for a, b in pairwise(message["content"])):
        yield Remark("text_parts")
    if any("reasoning" in message for message in messages):
        yield Remark("reasoning_field")


def tokenizer_findings(seen: Observation) -> dict[Stage, Finding]:
    """Where a side's tokenizer departs from the checkpoint's tokenizer.json."""
    found: dict[Stage, Finding | None] = {}
    for trace in (seen.pair.candidate, seen.pair.reference) if seen.pair.ran else ():
        if ids := trace.disputed_ids:
            found["prompt"] = prompt_finding(ids[1], ids[0], "tokenizer_ids")
        if texts := trace.disputed_text:
            found["text"] = text_finding(texts[1], texts[0], "tokenizer_text")
    return {stage: replace(f, remarks=[Remark("replaced_pipeline")]) for stage, f in found.items() if f}


def refusal_finding(reference: Trace, candidate: Trace) -> Finding | None:
    if reference.refused == candidate.refused:
        return None
    side, other = ("candidate", "reference") if candidate.refused else ("reference", "candidate")
    facts: dict[str, Any] = {"side": side, "other": other, "words": reference.why or candidate.why}
    facts["too_long"] = reference.is_too_long or candidate.is_too_long
    return Finding("prompt", code="refusal", facts=facts)


def prompt_finding(reference: list[int], candidate: list[int], code: str = "prompt") -> Finding | None:
    if reference == candidate:
        return None
    parts = dict(zip(("reference", "candidate"), around_difference(reference, candidate), strict=True))
    finding = Finding("prompt", position=len(parts["reference"][0]), code=code)
    for side, ids, other in (("reference", reference, candidate), ("candidate", candidate, reference)):
        finding.facts |= {side: list(parts[side]), f"{side}_length": len(ids)}
        if ids[1:] == other:
            kind = "doubled_bos" if ids[:1] == other[:1] else "extra_bos"
            finding.remarks.append(Remark(kind, {"side": side, "token": ids[0]}))
    return finding


def who_follows(reference: bool, candidate: bool, what: str) -> Remark:
    """Which of the sides prepares `what` as the model's authors do."""
    if reference == candidate:
        return Remark("both_follow" if reference else "neither_follows", {"what": what})
    side, other = ("reference", "candidate") if reference else ("candidate", "reference")
    return Remark("one_follows", {"what": what, "side": side, "other": other})


def pixel_finding(
    reference: Sequence[np.ndarray], candidate: Sequence[np.ndarray], dtypes: Sequence[str]
) -> Finding | None:
    """Engines batch and pad the same tiles differently, so only a tile's own shape has to agree."""
    reference, candidate = without_filler(reference, candidate)
    ours, theirs = flatten(reference), flatten(candidate)
    is_padded = len(ours) != len(theirs)
    if is_padded:
        ours, theirs = ours[ours != 0], theirs[theirs != 0]  # Padding, if that is all that differs.
    if len(ours) != len(theirs) or not (is_padded or _same_tiles(reference, candidate)):
        shapes = {"reference": [t.shape for t in reference], "candidate": [t.shape for t in candidate]}
        return Finding("pixels", code="pixel_shapes", facts=shapes)
    allowed = PIXEL_SLACK + sum(ROUNDING.get(dtype, 0.0) for dtype in dtypes) * np.abs(ours)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
    over = ~(gaps <= allowed) | np.isinf(gaps)
    if not over.any():
        return None
    worst = int(np.argmax(np.where(over, gaps, 0)))
    facts = {"count": int(over.sum()), "total": len(ours)}
    facts |= {"reference": ours[worst].item(), "candidate": theirs[worst].item()}
    size, allowance = float(gaps[worst]), float(allowed[worst])
    return Finding("pixels", size=size, allowance=allowance, code="pixel_values", facts=facts)


def without_filler(
    reference: Sequence[np.ndarray], candidate: Sequence[np.ndarray]
) -> tuple[Sequence[np.ndarray], Sequence[np.ndarray]]:
    """Both sides' tiles, less those that only fill an image up to the size of its batch.

    A side that fills before it normalises has plain black tiles there, and so may a real image. So plain
    tiles at an image's end are left out only where the other side has none in their place.
    """
    images = [_images(reference), _images(candidate)]
    if len(images[0]) != len(images[1]) or [*map(len, images[0])] == [*map(len, images[1])]:
        return reference, candidate
    kept = []
    for pair in zip(*images, strict=True):
        count = min(map(len, pair))
        if not count or any((tiles[count:] != tiles[count:, :, :1, :1]).any() for tiles in pair):
            return reference, candidate
        kept.append([tiles[:count] for tiles in pair])
    return [ours for ours, _ in kept], [theirs for _, theirs in kept]


def _images(tensors: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each image's tiles, less those of zeros. Nothing, if the tensors are not laid out as tiles."""
    if not all(tensor.ndim > 3 and tensor.size for tensor in tensors):
        return []
    images = (image for tensor in tensors for image in tensor.reshape(-1, *tensor.shape[-4:]))
    return [image[image.any(axis=(1, 2, 3))] for image in images]


def _same_tiles(reference: Sequence[np.ndarray], candidate: Sequence[np.ndarray]) -> bool:
    """By their rows and columns, or by the length of a patch if a side keeps a plain list of patches."""
    axes = 2 if all(tensor.ndim > 2 for tensor in (*reference, *candidate)) else 1
    ours, theirs = (
        [shape for shape, _ in groupby(t.shape[-axes:] for t in side)] for side in (reference, candidate)
    )
    return ours == theirs


def few_levels_apart(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> bool:
    """Whether two images are as close as two libraries' resizing leaves them."""
    one, other = flatten(ours), flatten(theirs)
    if len(one) != len(other):
        return False
    gaps = np.abs(one - other)
    return bool(np.quantile(gaps, 0.999) < FEW_LEVELS and np.median(gaps) < 0.004)


def flatten(tensors: Sequence[np.ndarray]) -> np.ndarray:
    """All values in order, less the tiles of zeros that fill a batch."""
    pieces = []
    for tensor in tensors:
        if tensor.ndim > 3 and tensor.size:
            tiles = tensor.reshape(-1, math.prod(tensor.shape[-3:]))
            tensor = tiles[tiles.any(axis=1)]
        pieces.append(tensor.ravel())
    return np.concatenate(pieces) if pieces else np.zeros(0, np.float32)


def code_finding(reference: Sequence[Sequence[int]], candidate: Sequence[Sequence[int]]) -> Finding | None:
    """Codebook indices are discrete, so they must be equal."""
    if [len(codes) for codes in reference] != [len(codes) for codes in candidate]:
        return Finding("pixels", code="code_count")
    for image, (ours, theirs) in enumerate(zip(reference, candidate, strict=True), start=1):
        cells = [divmod(int(at), math.isqrt(len(ours))) for at in np.flatnonzero(np.not_equal(ours, theirs))]
        if cells:
            facts = {"cells": cells, "total": len(ours), "image": image}
            return Finding("pixels", size=len(cells), allowance=0, code="codes", facts=facts)
    return None


def count_of(token: int | None, trace: Trace) -> int:
    return (trace.prompt_ids + (trace.encoder_ids or [])).count(token) if token is not None else 0
