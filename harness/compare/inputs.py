"""The `prompt` and `pixels` stages."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from harness.compare.pairing import common_length
from harness.result import Finding
from harness.trace import Trace

ROUNDING = {"float32": 0.0, "float16": 2.0**-11, "bfloat16": 2.0**-8}
"""The most that a cast to each dtype changes a value, in proportion."""
PIXEL_SLACK = 1e-4
"""For the order of float32 operations. A step of 1 in 255 is at least 40 times as large."""
CELLS_NAMED = 12


def refusal_finding(reference: Trace, candidate: Trace) -> Finding | None:
    if (reference.refusal is None) == (candidate.refusal is None):
        return None
    refuses, takes = ("reference", "candidate") if reference.refusal else ("candidate", "reference")
    words = reference.refusal or candidate.refusal
    return Finding("prompt", f"the {refuses} refuses this input and the {takes} takes it: {words}")


def prompt_finding(
    reference: Sequence[int],
    candidate: Sequence[int],
    token_text: Callable[[int], str],
    what: str = "prompts",
) -> Finding | None:
    if list(reference) == list(candidate):
        return None
    start = common_length(reference, candidate)
    end = common_length(reference[start:][::-1], candidate[start:][::-1])

    def excerpt(ids: Sequence[int]) -> str:
        before, inside = _spell(ids[:start], token_text), _spell(ids[start : len(ids) - end], token_text)
        after = _spell(ids[len(ids) - end :], token_text)
        shown = inside if len(inside) <= 12 else [*inside[:8], "...", *inside[-3:]]
        return " ".join([*before[-3:], f"[{' '.join(shown)}]", *after[:3]])

    message = (
        f"the {what} part at token {start}, with {len(reference)} tokens in the reference's and "
        f"{len(candidate)} in the candidate's\nreference: {excerpt(reference)}\ncandidate: "
        f"{excerpt(candidate)}"
    )
    finding = Finding("prompt", message, position=start)
    sides = {"reference": list(reference), "candidate": list(candidate)}
    for (name, ids), other in zip(sides.items(), reversed(sides.values()), strict=True):
        if ids[1:] == other:
            kind = "A doubled BOS" if ids[:1] == other[:1] else "An extra BOS"
            finding.causes.append(
                f"{kind}: the {name}'s prompt has one more {token_text(ids[0])!r} at its start."
            )
    return finding


def pixel_finding(
    reference: Sequence[np.ndarray], candidate: Sequence[np.ndarray], dtypes: Sequence[str]
) -> Finding | None:
    """Engines batch and pad the same values differently, so those are compared as one run of values."""
    ours, theirs = flatten(reference), flatten(candidate)
    if len(ours) != len(theirs):
        ours, theirs = ours[ours != 0], theirs[theirs != 0]  # Padding, if that is all that differs.
    shapes = f"{_shapes(reference)} in the reference and {_shapes(candidate)} in the candidate"
    if len(ours) != len(theirs):
        return Finding("pixels", f"the tensors have the shapes {shapes}")
    allowed = PIXEL_SLACK + sum(ROUNDING.get(dtype, 0.0) for dtype in dtypes) * np.abs(ours)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
    over = ~(gaps <= allowed) | np.isinf(gaps)
    if not over.any():
        return None
    worst = int(np.argmax(np.where(over, gaps, 0)))
    message = (
        f"{int(over.sum()):,} of {len(ours):,} values differ, the worst by {gaps[worst]:.3g}: "
        f"{ours[worst]:.4g} in the reference and {theirs[worst]:.4g} in the candidate"
    )
    return Finding("pixels", message, size=float(gaps[worst]), allowance=float(allowed[worst]))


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
        return Finding("pixels", "the two sides make different numbers of image tokens")
    for image, (ours, theirs) in enumerate(zip(reference, candidate, strict=True), start=1):
        cells = [divmod(int(at), math.isqrt(len(ours))) for at in np.flatnonzero(np.not_equal(ours, theirs))]
        if cells:
            named = ", ".join(map(str, cells[:CELLS_NAMED])) + (", ..." if len(cells) > CELLS_NAMED else "")
            message = (
                f"{len(cells)} of {len(ours)} VQ-GAN tokens of image {image} differ, at (row, column) {named}"
            )
            return Finding("pixels", message, size=len(cells), allowance=0)
    return None


def count_of(token: int | None, trace: Trace) -> int:
    return (trace.prompt_ids + (trace.encoder_ids or [])).count(token) if token is not None else 0


def _spell(ids: Sequence[int], token_text: Callable[[int], str]) -> list[str]:
    runs = ((token, len(list(run))) for token, run in groupby(ids))
    return [repr(token_text(token)) + (f"x{count}" if count > 1 else "") for token, count in runs]


def _shapes(tensors: Sequence[np.ndarray]) -> str:
    return " + ".join("x".join(map(str, tensor.shape)) for tensor in tensors)
