"""Places a pooling model's difference: in a layer, in the pooler, or in the head that follows it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from harness.core.capture import HIDDEN, POOLED, Capture
from harness.core.request import Request
from harness.core.result import Location, Point
from harness.diagnose.confirm import Trial, confirmed
from harness.diagnose.locate import LEAST_NOISE, OVER_NOISE, Placement, locate, rms, row_errors
from harness.kinds.pooling import compare

CLEAR = 5.0
"""How many times its threshold an error must be, for the errors before it to be ruled out as its cause."""


def locate_pooled(
    request: Request,
    reference: Capture,
    candidate: Capture,
    noise: Mapping[str, float],
    output_noise: float,
    is_float32: bool,
    trial: Trial,
) -> Placement:
    ours, theirs = reference.trace.pooled, candidate.trace.pooled
    if ours is None or theirs is None:
        return Placement("Unsure: a side did not run the case again.")
    before, after = [
        replace(c, values={k: v for k, v in c.values.items() if k != POOLED}) for c in (reference, candidate)
    ]
    no_images = np.zeros(len(reference.trace.prompt_ids), bool)
    search = partial(
        locate, before, after, noise, is_float32=is_float32, is_image=no_images, logprobs_differ=False
    )
    if (found := search()).first is not None and found.points[found.first].location != Location("head"):
        return confirmed(search, trial, request.num_logprobs)
    if found.first is not None:  # All layers agree, and the norm that follows them does not.
        return found
    points, over = found.points, OVER_NOISE[is_float32]

    def point(name: str, label: str, part: str) -> Point | None:
        one, other = reference.values.get(name), candidate.values.get(name)
        if one is None or other is None or one.shape != other.shape or name not in noise:
            return None
        sizes = rms(row_errors(one, other)), over * max(noise[name], LEAST_NOISE)
        return Point(label, Location(part), *sizes, reference.modules[name], candidate.modules[name])

    hidden, vector = point(HIDDEN, "last hidden states", "head"), point(POOLED, "pooled vector", "pooler")
    if hidden is None or hidden.error > hidden.threshold:
        return Placement("Unsure: the two sides' modules could not be matched by their structure.", points)
    error = compare.row_errors(request, ours.values, theirs.values).mean
    output = Point("output", Location("head"), error, over * max(output_noise, LEAST_NOISE))
    points = [*points, *filter(None, [vector]), output]
    first = next((one for one in (vector, output) if one and one.error > one.threshold), None)
    if first is None or first.error < CLEAR * first.threshold:
        return Placement("Unsure: no module's error stands clear of the noise.", points)
    if first is vector:
        summary = (
            "The first difference is at the pooler: the last hidden states agree, and the pooled vectors are "
            f"{vector.error:.2g} apart. The module is {vector.reference_module} in the reference and "
            f"{vector.candidate_module} in the candidate."
        )
    elif vector or request.pooling.task.startswith("token"):
        summary = (
            f"The first difference is in the head: all agrees up to the {(vector or hidden).label}. Then "
            "come the dense layers or the classifier, and the normalisation or the activation."
        )
    else:
        return Placement(
            "Unsure: it is in the pooler or in the head, as the last hidden states agree.", points
        )
    return Placement(summary, points, points.index(first), first.location)
