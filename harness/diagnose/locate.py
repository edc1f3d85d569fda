"""Finds the first point at which two sides' activations part by more than rounding explains."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.core.capture import ALONE, Capture
from harness.core.result import Location, Point
from harness.report.wording import place

OVER_NOISE = {True: 20.0, False: 2.0}
"""How many times the noise an error must be, in float32 and in 16 bits."""
JUMP = {True: 5.0, False: 1.6}
"""How many times further above the noise a point must be than all before it, to be named with confidence."""
LEAST_NOISE = 1e-7
BLOCKS = ("mixer", "attention", "mlp")
STREAMS = ("middle", "output", "norm")
WORDS = {"middle": "before the MLP", "mlp": "MLP", "output": "output"}
ENDS: dict[str, tuple[Any, str]] = {
    "vision//input": ("vision", "vision embeddings"),
    "projector//input": ("vision", "vision features"),
    "projector//output": ("projector", "projector"),
    "decoder//input": ("embedding", "embeddings"),
    "encoder//input": ("embedding", "embeddings"),
    "head//norm": ("head", "final norm"),
}


@dataclass
class Placement:
    summary: str
    points: list[Point] = field(default_factory=list)
    first: int | None = None
    location: Location | None = None
    measured: list[Measured] = field(default_factory=list)
    size: str = ""
    """The summary's words on how large the error is, and where."""
    evidence: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    """Those lines of the evidence that say what is wrong at the place."""
    settings: tuple[Mapping[str, Any], Mapping[str, Any]] = ({}, {})
    """What the suspect layer's modules compute with in Transformers, and on the other side."""


@dataclass(frozen=True)
class Measured:
    name: str
    point: Point
    rows: np.ndarray
    """Each row's relative error."""
    excess: float
    """The error over the noise."""
    gap: list[str]
    """The points just before it that could not be compared."""


def row_errors(reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    sizes = np.linalg.norm(reference, axis=1)
    floor = max(0.1 * float(np.median(sizes)), 1e-30)  # A row near zero would make much of nothing.
    with np.errstate(invalid="ignore"):
        errors = np.linalg.norm(reference - candidate, axis=1) / np.maximum(sizes, floor)
    return np.nan_to_num(errors, nan=1e9, posinf=1e9)


def locate(
    reference: Capture,
    candidate: Capture,
    noise: Mapping[str, float],
    *,
    is_float32: bool,
    is_image: np.ndarray,
    logprobs_differ: bool,
    batched: bool = False,
    conventions: Collection[str] = (),
) -> Placement:
    """`is_image` has an entry for each token of the prompt. Rows after those are decode steps.

    `conventions` are points that a trial has shown not to be comparable.
    """
    usable = {name: level for name, level in noise.items() if name not in conventions}
    measured, trailing_gap = _measure(reference, candidate, usable, is_float32, batched)
    points = [item.point for item in measured]
    if not any(item.name.startswith("decoder/0") for item in measured) and len(measured) < 3:
        return Placement("Unsure: the two sides' modules could not be matched by their structure.", points)
    first = next((at for at in range(len(measured)) if _counts(measured, at)), None)
    if first is None:
        if not logprobs_differ:
            return Placement(
                "Unsure: the difference did not show again while activations were recorded.", points
            )
        quiet = measured[-1].excess < OVER_NOISE[is_float32] / (2 if is_float32 else 1.6)
        if trailing_gap or measured[-1].name != "head//norm" or not quiet or not is_float32:
            return Placement(
                "Unsure: the logprobs differ, but no module's error stands clear of the noise.", points
            )
        summary = (
            "The first difference is in the head: all agrees up to the final norm's output, and the "
            "logprobs differ."
        )
        return Placement(summary, points, None, Location("head"), measured)
    item = measured[first]
    in_noise = (earlier.excess for earlier in measured[:first] if earlier.excess < OVER_NOISE[is_float32])
    point, before = item.point, max(in_noise, default=1.0)
    times = f"{item.excess:,.0f}" if item.excess >= 10 else f"{item.excess:.1f}"
    size = (
        f"the relative error is {point.error:.2g}, which is {times} times the noise, "
        f"where before it was at most {max(before, 1):.2g} times. "
        f"The module is {point.reference_module} in the reference and "
        f"{point.candidate_module} in the candidate.{_carriers(item, is_image)}"
    )
    if point.error > 1e6:
        size = f"a side's values are NaN, infinite or huge, in {point.candidate_module}."
    location = _location(item, measured[:first], is_image)
    if location is None:
        summary = (
            f"Unsure: it is at or before the {point.label}, but modules before that could not be matched."
        )
        return Placement(f"{summary} There {size}", points, first)
    if item.excess < JUMP[is_float32] * max(before, 1.0):
        return Placement(
            f"Unsure: the error grows with no clear jump. By the {point.label}, {size}", points, first
        )
    summary = f"The first difference is at {describe(location)}: {size}"
    return Placement(summary, points, first, location, measured, size)


def describe(location: Location) -> str:
    if location.layer is None:
        return f"the {place(location)}{', outside its layers' if location.part == 'vision' else ''}"
    return place(location)


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def errors_between(reference: Capture, candidate: Capture, name: str) -> float:
    forms = _forms(reference.values[name], candidate, name, batched=True) if name in reference.values else []
    return min((rms(row_errors(reference.values[name], form)) for form in forms), default=math.inf)


def factor_between(reference: Capture, candidate: Capture, name: str, threshold: float) -> float | None:
    """The one factor by which the candidate's values at a point differ, if that is all."""
    values = reference.values[name]
    for form in _forms(values, candidate, name, batched=True):
        factor = float((values * form).sum() / max(np.square(values).sum(), 1e-30))
        if rms(row_errors(factor * values, form)) <= min(threshold, 0.1 * abs(factor - 1)):
            return factor
    return None


def error_beside(reference: Capture, candidate: Capture, stream: str, blocks: Sequence[str]) -> float:
    """The error in a stream that is left once the errors of blocks that were added to it are taken out."""
    forms = {
        name: _forms(reference.values[name], candidate, name, batched=True) for name in (stream, *blocks)
    }
    if not all(forms.values()) or len({each[0].shape for each in forms.values()}) > 1:
        return math.inf
    added = np.stack([(forms[name][0] - reference.values[name]).ravel() for name in blocks], axis=1)
    errors = [math.inf]
    for form in forms[stream]:
        gap = (form - reference.values[stream]).ravel()
        if np.isfinite(gap).all() and np.isfinite(added).all():
            # Some models scale a block's output as they add it, so its share is fitted.
            share = (added @ np.linalg.lstsq(added, gap, rcond=None)[0]).reshape(form.shape)
            errors.append(rms(row_errors(form, reference.values[stream] + share)))
    return min(errors)


def _forms(ours: np.ndarray, candidate: Capture, name: str, batched: bool) -> list[np.ndarray]:
    """The candidate's values at a point that have our shape, with its residual and without."""
    forms = [candidate.values[key] for key in (name, name + ALONE) if key in candidate.values]
    # A decoder may run a step ahead, and in a batch the tower goes on to other requests' images.
    spare = len(forms[0]) - len(ours) if forms else 0
    if spare == 1 if name.startswith(("decoder", "head")) else spare > 0 and batched:
        forms = [form[: len(ours)] for form in forms]
    return [form for form in forms if form.shape == ours.shape]


def _measure(
    reference: Capture, candidate: Capture, noise: Mapping[str, float], is_float32: bool, batched: bool
) -> tuple[list[Measured], list[str]]:
    measured: list[Measured] = []
    gap: list[str] = []
    for name, ours in reference.values.items():
        if name.endswith(ALONE):
            continue
        if not (forms := _forms(ours, candidate, name, batched)) or name not in noise:
            gap.append(name)
            continue
        part, layer, what = name.split("/")
        if layer:
            location = Location(part, int(layer), _block(name, reference))
            label = f"{part} {layer} {WORDS.get(what, what)}"
        else:
            location, label = Location(ENDS[name][0]), ENDS[name][1]
        rows, level = min((row_errors(ours, form) for form in forms), key=rms), max(noise[name], LEAST_NOISE)
        modules = reference.modules[name], candidate.modules[name]
        point = Point(label, location, rms(rows), OVER_NOISE[is_float32] * level, *modules)
        measured.append(Measured(name, point, rows, point.error / level, gap))
        gap = []
    return measured, gap


def _block(name: str, reference: Capture) -> str | None:
    """The stream after a block counts with it, unless other blocks ran beside that one."""
    layer, _, what = name.rpartition("/")
    if what in BLOCKS:
        return what
    blocks = [block for block in BLOCKS if f"{layer}/{block}" in reference.values]
    if f"{layer}/middle" in reference.values:
        blocks = blocks[:-1] if what == "middle" else blocks[-1:]
    elif layer.startswith("encoder"):  # BERT's norms are inside its blocks, so it shows no middle.
        blocks = blocks[-1:]
    return blocks[0] if len(blocks) == 1 else None


def _counts(measured: list[Measured], at: int) -> bool:
    """A large error that the stream later knows nothing of is a convention, such as a bias added later."""
    point = measured[at].point
    later = (item.point for item in measured[at + 1 :] if item.name.endswith(STREAMS))
    is_large = point.error > max(0.02, 10 * point.threshold)
    return point.error > point.threshold and not (is_large and any(p.error <= p.threshold for p in later))


def _location(item: Measured, earlier: list[Measured], is_image: np.ndarray) -> Location | None:
    """As exact as the points that were compared allow."""
    location = item.point.location or Location()
    if item.name == "decoder//input" and is_image.any():
        over = item.rows > item.point.threshold
        if over[len(is_image) :].any() or (over[: len(is_image)] & ~is_image).any():
            return location
        # Only image rows differ. If the projector's own output agreed, what lays it into the prompt does not.
        return Location("projector") if earlier and earlier[-1].name == "projector//output" else None
    if item.name == "projector//input":
        return location
    if item.name == "projector//output" and not (earlier and earlier[-1].name == "projector//input"):
        return None
    if not item.gap or item.name == "decoder//input":
        return location
    same_layer = all(name.rpartition("/")[0] == item.name.rpartition("/")[0] for name in item.gap)
    if not same_layer or location.layer is None:
        return None
    hidden = {name.rpartition("/")[2] for name in item.gap}
    is_same = hidden <= {location.block, "middle" if location.block != "mlp" else None}
    return location if is_same else Location(location.part, location.layer)


def _carriers(item: Measured, is_image: np.ndarray) -> str:
    if not item.name.startswith(("decoder", "encoder", "head")):
        return " Image positions carry it."
    over = item.rows > item.point.threshold
    prompt, steps = over[: len(is_image)], over[len(is_image) :]
    if not prompt.any():
        return (
            f" It shows only in decode steps: {steps.sum()} of {len(steps)}, and at no position "
            "of the prompt."
        )
    counts = [f"{prompt[~is_image].sum() + steps.sum()} of {(~is_image).sum() + len(steps)} text positions"]
    if is_image.any():
        counts.append(f"{prompt[is_image].sum()} of {is_image.sum()} image positions")
    return f" It is carried by {' and '.join(counts)}, from position {int(np.argmax(over))} on."
