"""What a user should know about a run that is no difference in itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from harness.cases.edge import LONGEST_THRESHOLD, length_thresholds
from harness.checkpoint import Checkpoint
from harness.result import Result, Setup
from harness.run.jobs import needs_blank_image
from harness.run.sides import Sides

# Each key of generation_config.json with the value at which it does nothing.
ONLY_TRANSFORMERS = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "typical_p": 1.0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "forced_eos_token_id": None,
    "stop_strings": [],
}
SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}


def run_notes(result: Result, sides: Sides) -> Iterator[str]:
    checkpoint = sides.family.checkpoint
    if sides.options.candidate_model:
        yield f"The candidate ran another checkpoint: {sides.options.candidate_model}."
    yield from sides.opener.notes
    if sides.options.inputs_only:
        yield "No weights were loaded, so the model, sampling and text stages were left out."
    else:
        yield from generation_notes(checkpoint)
    if needs_blank_image(sides.options, sides.family):
        yield "This model cannot run without an image, so with no size factors its prompts got a blank one."
    if sides.family.text_only_note and not all(job.request.images for job in sides.jobs):
        yield sides.family.text_only_note
    if quirks := sorted({quirk for job in sides.jobs if not job.raw for quirk in job.quirks}):
        yield (
            f"Some images have {' and '.join(quirks)}, which the engines would treat differently. Both were "
            "given the same upright RGB pixels, on white. --raw-images shows the difference."
        )
    if refused := sum((case.note or "").startswith("Both") for case in result.cases):
        yield f"Both sides refuse {refused} of the cases, which counts as agreement."
    if cut := sum((case.note or "").startswith("Neither") for case in result.cases):
        yield (
            f"In {cut} cases the outputs part and neither side can score the other's, so the rest was "
            "not compared."
        )
    setups = [setup for setup in (result.reference, result.candidate) if setup]
    has_media = any(job.request.images or job.request.audio for job in sides.jobs)
    if not result.stages["pixels"].checked:
        why = (
            "a server does not show them"
            if any("server" in s.engine for s in setups)
            else "they could not be seen"
        )
        result.stages["pixels"].detail = why if has_media else "no images"
    if sides.options.suite in ("edge", "full"):
        for name, length in length_thresholds(checkpoint).items():
            if length > LONGEST_THRESHOLD:
                yield (
                    f"The {name} of {length} tokens is beyond the suite's {LONGEST_THRESHOLD}, and was "
                    "not reached."
                )
        if result.candidate and not result.candidate.settings.get("splits prefills"):
            yield (
                "The candidate's prefill budget cannot be lowered, so the cases that split a "
                "prompt ran whole."
            )
    if len(setups) == 2 and setups[0] == setups[1]:
        yield (
            "Both sides are the same engine with the same settings, so this shows only that it "
            "repeats itself."
        )


def generation_notes(checkpoint: Checkpoint) -> Iterator[str]:
    config = checkpoint.generation_config
    if only := _active(config, ONLY_TRANSFORMERS):
        yield (
            f"By default Transformers applies the checkpoint's {', '.join(only)} and vLLM does "
            "not, so users' "
            "outputs can differ. This check sets them aside on both sides."
        )
    if (sampling := _active(config, SAMPLING)) and not config.get("do_sample"):
        yield (
            f"The checkpoint sets {', '.join(sampling)} without do_sample, so by default vLLM samples and "
            "Transformers is greedy. This check is greedy on both sides."
        )
    if _active(config, {"repetition_penalty": 1.0}):
        yield "The checkpoint's repetition_penalty was set aside on both sides."
    tokenizer_config = checkpoint.read("tokenizer_config.json")
    end = tokenizer_config.get("eos_token")
    end_id = checkpoint.tokenizer.token_to_id(end) if checkpoint.tokenizer and isinstance(end, str) else None
    if end_id is not None and checkpoint.end_tokens and end_id not in checkpoint.end_tokens:
        yield (
            f"vLLM also stops at the tokenizer's {end!r}, which the generation config does not list for "
            "Transformers."
        )


def changes(reference: Setup, candidate: Setup) -> list[str]:
    """What differs between two set-ups, as `name: reference's -> candidate's`."""

    def facts(setup: Setup) -> dict[str, Any]:
        arguments = {
            f"{kind} argument {k}": v for kind, given in setup.arguments.items() for k, v in given.items()
        }
        named = {
            name: getattr(setup, name)
            for name in ("engine", "version", "dtype", "device", "model", "checkpoint")
        }
        return {**named, **setup.packages, **arguments}

    ours, theirs = facts(reference), facts(candidate)
    found = [(name, ours.get(name), theirs.get(name)) for name in {**ours, **theirs}]
    lines = [f"{name}: {_shown(a)} -> {_shown(b)}" for name, a, b in found if a != b]
    return lines + [
        f"{name}: {_shown(a)} -> {_shown(b)}"
        for name, a, b in differing_settings(reference.settings, candidate.settings)
    ]


def differing_settings(reference: dict[str, Any], candidate: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Of those that both sides report."""
    both = [(name, value, candidate[name]) for name, value in reference.items() if name in candidate]
    return [(name, ours, theirs) for name, ours, theirs in both if not _same(ours, theirs)]


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, int | float):
        return abs(ours - theirs) <= 1e-6 * abs(ours)
    return bool(ours == theirs)


def _shown(value: Any) -> str:
    return "none" if value in (None, "") else str(value)


def _active(config: dict[str, Any], neutral: dict[str, Any]) -> list[str]:
    return [key for key, value in neutral.items() if config.get(key) not in (None, value)]
