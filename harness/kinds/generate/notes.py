"""What a user should know about a plan that generates, and is no difference in itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from harness.cases.edge import LONGEST_THRESHOLD, length_thresholds
from harness.checkpoints.checkpoint import Checkpoint
from harness.core.job import Job
from harness.core.options import Options
from harness.engines.base import Capability, Side
from harness.families import Family
from harness.kinds.generate.jobs import needs_blank_image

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
CONFIG_ARGUMENTS = ("generation_config", "override_generation_config")
SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}


def set_aside(options: Options, jobs: Sequence[Job]) -> Iterator[str]:
    """The options that no case has a use for."""
    if options.processor_args and not any(job.request.files for job in jobs):
        yield "--processor-arg was set aside: no case has an image or audio."
    if any(job.request.processor_args and not job.request.files for job in jobs):
        yield "mm_processor_kwargs was set aside in the cases that have no image or audio."
    for name, value in options.sampling.items():
        is_used = any(job.request.sampling.get(name, 1) == value for job in jobs)
        if name != "seed" and value >= 0.01 and not is_used:
            yield f"--{name.replace('_', '-')} was set aside: each case has its own value, or is greedy."
    if any(job.sample[1] > 1 and not job.request.samples for job in jobs if job.request.generates):
        yield "vLLM takes no n above 1 for greedy decoding, so such a row was sent as n requests."
    if options.frame_counts and not any(job.request.videos for job in jobs):
        yield "--frame-counts was set aside: no case has a video."
    if options.images and options.size_factors == ():
        yield "The images were set aside, since an empty list of size factors asks for prompts with no image."
    elif options.size_factors and not any(job.request.images or job.request.videos for job in jobs):
        yield "--size-factors was set aside: no case has an image."


def case_notes(options: Options, family: Family, jobs: Sequence[Job]) -> Iterator[str]:
    if needs_blank_image(options, family):
        yield "This model cannot run without an image, so with no size factors its prompts got a blank one."
    if family.text_only_note and not all(job.request.images for job in jobs):
        yield family.text_only_note
    if quirks := sorted({quirk for job in jobs if not job.raw for quirk in job.quirks}):
        yield (
            f"Some images have {' and '.join(quirks)}, which the engines would treat differently. Both were "
            "given the same upright RGB pixels, on white. --raw-images shows the difference."
        )
    for name, length in length_thresholds(family.checkpoint).items():
        if options.suite in ("edge", "full") and length > LONGEST_THRESHOLD:
            yield f"The {name} of {length} tokens was not reached: the suite stops at {LONGEST_THRESHOLD}."


def generation_notes(checkpoint: Checkpoint, candidate: Side) -> Iterator[str]:
    both = (checkpoint, candidate.checkpoint)
    yield from dict.fromkeys(note for one in both for note in _generation_notes(one))
    # A local engine reports its end tokens, so a difference in those is a finding.
    reports_ends = candidate.can(Capability.LOAD)
    if not reports_ends:
        yield from dict.fromkeys(note for one in both for note in _end_token_notes(one))
    names = [name for name in CONFIG_ARGUMENTS if candidate.engine_args.get(name, "vllm") != "vllm"]
    if names and not candidate.can(Capability.RESPONDS):
        yield (
            f"The sampling defaults in {' and '.join(names)} were not checked. Each request here "
            "sets its own sampling. --serve checks a server's."
        )
    ours, theirs = checkpoint.generation_config, candidate.checkpoint.generation_config
    keys = (k for k in ours | theirs if "version" not in k and not (reports_ends and k == "eos_token_id"))
    if changed := sorted(k for k in keys if ours.get(k) != theirs.get(k)):
        yield (
            f"The candidate's generation config differs in {', '.join(changed)}. Only its end tokens "
            "apply here, so its users' outputs can differ where this check's do not."
        )


def _generation_notes(checkpoint: Checkpoint) -> Iterator[str]:
    config = checkpoint.generation_config
    if only := _active(config, ONLY_TRANSFORMERS):
        yield (
            f"By default Transformers applies the checkpoint's {', '.join(only)} and vLLM does not, so "
            "users' outputs can differ. This check sets them aside on both sides."
        )
    if (sampling := _active(config, SAMPLING)) and not config.get("do_sample"):
        yield (
            f"The checkpoint sets {', '.join(sampling)} without do_sample, so by default vLLM samples and "
            "Transformers is greedy. This check uses only each case's own settings."
        )
    if _active(config, {"repetition_penalty": 1.0}):
        yield "The checkpoint's repetition_penalty was set aside on both sides."


def _end_token_notes(checkpoint: Checkpoint) -> Iterator[str]:
    for token in checkpoint.tokenizer_end_tokens:
        if checkpoint.end_tokens and token not in checkpoint.end_tokens:
            yield (
                f"vLLM also stops at the tokenizer's {checkpoint.token_text(token)!r}, which the generation "
                "config does not list for Transformers."
            )


def _active(config: dict[str, Any], neutral: dict[str, Any]) -> list[str]:
    return [key for key, value in neutral.items() if config.get(key) not in (None, value)]
