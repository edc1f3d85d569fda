"""Compares what went into the model, while its tensors are still at hand, and says what is known of why."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from harness.cases.job import Job
from harness.compare.inputs import (
    code_finding,
    count_of,
    flatten,
    pixel_finding,
    prompt_finding,
    refusal_finding,
)
from harness.compare.pairing import Pair
from harness.families.recipes import Prepared
from harness.report.pictures import pixel_views
from harness.result import Finding, Stage
from harness.run.sides import Sides
from harness.trace import load_array
from harness.worker.media import open_image

RAW_CAUSES = {
    "transparency": "Transparency: vLLM blends it onto white, and most processors of Transformers drop it.",
    "EXIF orientation": "EXIF orientation: vLLM turns the image upright, and Transformers does not.",
    "16-bit depth": "16-bit depth: Pillow clips such values where it converts them to RGB.",
}
RESIZE_CAUSE = (
    "The resize back end, perhaps: Transformers 5 resizes with torchvision and earlier ones with "
    "Pillow, which "
    "round a level or two apart. --processor-arg backend=pil shows whether that is it."
)
FEW_LEVELS = 0.1
"""In normalised units, about six steps of 1 in 255."""


@dataclass
class InputReport:
    checked: list[Stage] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    views: dict[str, str] = field(default_factory=dict)


def compare_inputs(job: Job, pair: Pair, sides: Sides, with_views: bool) -> InputReport:
    reference, candidate, family = pair.reference, pair.candidate, sides.family
    if reference.failure or candidate.failure:
        return InputReport()
    if not pair.ran:
        finding = refusal_finding(reference, candidate)
        return InputReport(["prompt"], [finding] if finding else [])
    report, text = InputReport(["prompt"]), family.checkpoint.token_text
    finding = prompt_finding(reference.prompt_ids, candidate.prompt_ids, text)
    if not finding and reference.encoder_ids and candidate.encoder_ids:
        ours, theirs = (
            family.align_encoder_ids(ids) for ids in (reference.encoder_ids, candidate.encoder_ids)
        )
        finding = prompt_finding(ours, theirs, text, "encoder's prompts")
    if finding:
        finding.causes += _placeholder_causes(job, pair, sides)
        report.findings.append(finding)
    if reference.pixels and candidate.pixels:
        report.checked.append("pixels")
        _compare_pixels(job, pair, sides, report, with_views)
    for finding in report.findings if job.raw else ():
        finding.causes += [RAW_CAUSES[quirk] for quirk in job.quirks if quirk in RAW_CAUSES]
    return report


def _compare_pixels(job: Job, pair: Pair, sides: Sides, report: InputReport, with_views: bool) -> None:
    files = (pair.reference.pixels or [], pair.candidate.pixels or [])
    dtypes = (sides.reference_dtype, sides.dtype)
    finding = None
    if [Path(file).name for file in files[0]] != [Path(file).name for file in files[1]]:
        ours, theirs = ([load_array(file) for file in side] for side in files)
        finding = pixel_finding(ours, theirs, dtypes)
    if finding:
        if recipe := _recipe(job, sides):
            expected = [prepared.pixels for prepared in recipe]
            follows = [pixel_finding(expected, side, dtypes) is None for side in (ours, theirs)]
            if not any(follows):
                # Recipes resize with Pillow, so a side may follow one and still be a level or two away.
                follows = [_few_levels_apart(expected, side) for side in (ours, theirs)]
            finding.causes.append(_who_follows(follows, "pixels"))
        if job.request.images and finding.size is not None and _few_levels_apart(ours, theirs):
            finding.causes.append(RESIZE_CAUSE)
        report.views = pixel_views(ours, theirs) if with_views else {}
    elif pair.reference.codes and pair.candidate.codes and sides.noisy_dtype == "float32":
        # In 16 bits, rounding alone moves some cells to a neighbouring code, so the logprobs must tell.
        finding = code_finding(pair.reference.codes, pair.candidate.codes)
    if finding:
        report.findings.append(finding)


def _few_levels_apart(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> bool:
    one, other = flatten(ours), flatten(theirs)
    if len(one) != len(other):
        return False
    gaps = np.abs(one - other)
    return bool(np.quantile(gaps, 0.999) < FEW_LEVELS and np.median(gaps) < 0.004)


def _placeholder_causes(job: Job, pair: Pair, sides: Sides) -> list[str]:
    counts = [count_of(sides.family.placeholder_id(), trace) for trace in (pair.reference, pair.candidate)]
    if counts[0] == counts[1]:
        return []
    causes = [f"The reference has {counts[0]} image placeholders and the candidate {counts[1]}."]
    expected = [prepared.placeholders for prepared in _recipe(job, sides)]
    if expected and None not in expected:
        total = sum(filter(None, expected))
        causes.append(_who_follows([count == total for count in counts], f"{total} placeholders"))
    return causes


def _recipe(job: Job, sides: Sides) -> list[Prepared]:
    family, images = sides.family, job.request.images
    if len(images) > 1 and not family.recipe_takes_several:
        return []
    try:
        prepared = [family.recipe(open_image(path), sides.opener.processor_args) for path in images]
    except ValueError:
        return []  # The recipe refuses this image, and so has no opinion.
    return [item for item in prepared if item] if all(prepared) else []


def _who_follows(follows: list[bool], what: str) -> str:
    if all(follows):
        return f"Both sides are within resampling error of the authors' recipe ({what})."
    if not any(follows):
        return f"Neither side follows the authors' recipe ({what})."
    side, other = ("reference", "candidate") if follows[0] else ("candidate", "reference")
    return f"The {side} follows the authors' recipe ({what}), and the {other} does not."
