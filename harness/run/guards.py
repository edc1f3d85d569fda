"""Reasons why agreement would prove nothing. Each turns a pass into an error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from harness.cases.job import Job
from harness.cases.media import normalise, prepare_audio, store_image
from harness.engines.base import Engine
from harness.result import Result
from harness.run.gather import Observation
from harness.run.sides import Sides
from harness.trace import Trace
from harness.worker.media import open_image
from harness.worker.wav import read_wav

FEWEST_POSITIONS = {"float32": 4, "float16": 32, "bfloat16": 32}
FLAT = 1.5
"""Logits are flat if, on average, the best token is within this many nats of a uniform guess."""
WIDEST_ALLOWANCE = 1.0
"""A mean error, in nats. A run that could not see this much proves nothing."""
RESPONSE = 1e-3
"""Another image must move some logprob by this many nats."""


def vacuity(result: Result, observations: Sequence[Observation], sides: Sides, spool: Path) -> str | None:
    ran = [seen for seen in observations if seen.pair.ran]
    if not ran:
        refusal = next((seen.pair.candidate.refusal for seen in observations), None)
        return (
            f"Nothing was compared: both sides refuse every case ({refusal}). Give inputs that the "
            "model takes."
        )
    media_ran = [(seen.job, seen.pair.reference) for seen in ran if _has_media(seen.job)]
    if not media_ran and any(_has_media(seen.job) for seen in observations):
        refusal = next(seen.pair.candidate.refusal for seen in observations if _has_media(seen.job))
        return f"Both sides refuse every image or clip ({refusal}). Give one that the model takes."
    if sides.options.inputs_only:
        return None
    distinct = {seen.job.request.key(): seen for seen in ran if seen.errors}.values()
    positions, fewest = sum(len(seen.pair.tokens) for seen in distinct), FEWEST_POSITIONS[sides.noisy_dtype]
    if positions < fewest:
        return (
            f"Too few positions to judge: {positions}, where {sides.noisy_dtype} needs {fewest}. "
            "Add cases, raise --max-tokens, or use prompts that the model answers at length."
        )
    allowance = result.allowance
    if allowance and allowance.source == "measured" and allowance.mean > WIDEST_ALLOWANCE:
        return (
            f"Rounding alone moves this model's logprobs by {allowance.noise:.2g} nats in "
            f"{sides.noisy_dtype}, "
            "which would hide even a lost layer. Use a finer --dtype, or state a --tolerance."
        )
    setups = [setup for setup in (result.reference, result.candidate) if setup]
    sizes = [setup.settings.get("vocabulary") for setup in setups] + [
        sides.family.checkpoint.text_config.get("vocab_size")
    ]
    best = np.concatenate([seen.pair.reference_rows.values[:, 0] for seen in distinct]).mean()
    if (vocabulary := next(filter(None, sizes), None)) and best + math.log(vocabulary) < FLAT:
        return (
            f"The reference's logits are flat: its best token averages {best:.2f} nats, and a uniform guess "
            f"{-math.log(vocabulary):.2f}. Faults hide in such a model. Use trained weights, or "
            "`vllm-parity tiny`."
        )
    return blindness(sides.reference, media_ran, spool)


def blindness(engine: Engine, traced: Sequence[tuple[Job, Trace]], spool: Path) -> str | None:
    """Says so if the engine's output does not depend on the images or the audio."""
    if not traced or engine.kind == "recording":  # A recording was checked for this when it was made.
        return None
    # Two cases with the same tokens and other pixels settle it at no cost.
    first_with: dict[tuple[int, ...], tuple[Job, Trace]] = {}
    for job, trace in traced if engine.kind == "hf" else ():
        other_job, other = first_with.setdefault(
            (*trace.prompt_ids, -1, *(trace.encoder_ids or ())), (job, trace)
        )
        if other_job is not job and _responds(trace, other):
            return None
    job, _ = min(traced, key=lambda item: len(item[1].prompt_ids))
    plain = replace(job.request, max_tokens=1, answer=None, allowed_ids=[], stop=[])
    other_media = replace(
        plain,
        images=[str(store_image(_unlike(path), spool)) for path in plain.images],
        audio=[str(prepare_audio(_unlike_sound(path), spool)) for path in plain.audio],
    )
    probes = [replace(job, request=request, schedule="alone") for request in (plain, other_media)]
    one, other = (trace for probe in probes for _, trace in list(engine.generate([probe], None)))
    if _responds(one, other):
        return None
    medium = "image" if plain.images else "audio"
    return (
        f"The reference's output does not depend on the {medium}: a very different one moved no logprob by "
        f"{RESPONSE} nats. Agreement would say nothing about that path. Check the checkpoint, the prompt's "
        "placeholders, and whether this version of the reference supports the model."
    )


def _has_media(job: Job) -> bool:
    return bool(job.request.images or job.request.audio)


def _responds(one: Trace, other: Trace) -> bool:
    if not (one.logprobs and other.logprobs):
        return False
    ours, theirs = one.logprobs.rows()[0], other.logprobs.rows()[0]
    return any(abs(ours[token] - theirs[token]) > RESPONSE for token in ours.keys() & theirs.keys()) or (
        next(iter(ours)) not in theirs
    )


def _unlike(path: str) -> Image.Image:
    """The same size, so that the prompt stays the same, and every value half the range away."""
    return ImageOps.mirror(normalise(open_image(path))).point(lambda value: (value + 128) % 256)


def _unlike_sound(path: str) -> tuple[np.ndarray, int]:
    samples, rate = read_wav(path)
    return (0.3 * np.sin(np.arange(len(samples)) * 0.2)).astype(np.float32), rate
