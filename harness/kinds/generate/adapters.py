"""The cases of a check with adapters, and what a user should know about them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness.checkpoints.adapters import tensor_names
from harness.checkpoints.checkpoint import Checkpoint
from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.options import Options

WARM_LENGTH = 300
"""Tokens. The prefix cache holds only whole blocks, and on a CPU a block has 128."""
WARM_TOKENS = 16
_TOWER = re.compile(r"vis(ion|ual)|audio_tower|projector|connector|merger")
_WHOLE_WEIGHTS = re.compile(r"(embed_tokens|lm_head)\.base_layer\.weight$")


def fitting_adapters(options: Options, ours: Checkpoint, jobs: Sequence[Job], is_merged: bool) -> list[Job]:
    """The jobs, which may be a recording's, that both sides can run."""
    if options.candidate_model and len(ours.adapters) > 1:
        raise InputError("--candidate-model stands for the model with one adapter. Give only that adapter.")
    needed = 1 + max((job.request.adapter or 0 for job in jobs), default=0)
    if needed > max(1, len(ours.adapters)):
        raise InputError(f"The recording was made with {needed} adapters. Give them all, in the same order.")
    return [job for job in jobs if not (is_merged and job.request.adapter is None)]


def with_adapters(
    jobs: Sequence[Job], checkpoint: Checkpoint, is_merged: bool, suite: str | None
) -> list[Job]:
    """Each job with each adapter, side by side so that a batch mixes them.

    Unless the candidate is merged, a round on warm caches follows: one prompt goes to the base model, and
    then to each adapter in turn. The base model also shares a batch with the adapters, as on a server:
    in the larger suites the first batch, and otherwise a short one at the end.
    """
    if not checkpoint.adapters:
        return list(jobs)
    labels: dict[int | None, str] = {**dict(enumerate(_labels(checkpoint.adapters))), None: "base model"}

    def run_with(job: Job, adapter: int | None, always_named: bool = False) -> Job:
        is_named = always_named or adapter is None or len(checkpoint.adapters) > 1
        return replace(
            job,
            name=f"{job.name}, {labels[adapter]}" if is_named else job.name,
            request=replace(job.request, adapter=adapter),
            earlier=[replace(request, adapter=adapter) for request in job.earlier],
        )

    numbers = range(len(checkpoint.adapters))
    turns: list[int | None] = [*numbers, *[None] * (not is_merged)]
    found = []
    for at, job in enumerate(jobs):
        if job.arrival is None:
            found += [run_with(job, number) for number in numbers]
        else:  # Traffic is not multiplied. Those of its requests that come at odd times take turns.
            takes_turns = job.arrival.step and job.sample[1] == 1
            found.append(run_with(job, turns[at % len(turns)] if takes_turns else 0))
    generating = (job for job in jobs if job.request.generates)
    plain = [
        job for job in generating if not (job.earlier or job.arrival or job.request.generation.allowed_ids)
    ]
    if is_merged or not plain:
        return found
    request = plain[0].request.generating(
        max_tokens=min(WARM_TOKENS, plain[0].request.max_tokens), sampling={}
    )
    if not (request.files or request.prompt_ids):
        request = replace(request, length=min(WARM_LENGTH, (checkpoint.context or 2 * WARM_LENGTH) // 2))
    warm = replace(plain[0], name="warm cache", request=request, schedule="warm", is_added=False)
    mixed = [replace(run_with(plain[0], None), schedule="batch", is_added=False)]
    in_turn = [run_with(warm, number, always_named=True) for number in (None, *numbers)]
    if suite in ("edge", "full"):
        return [*mixed, *found, *in_turn]
    request = replace(request, length=plain[0].request.length)
    last = replace(warm, name="mixed batch", request=request, schedule="batch", is_added=True)
    return [*found, *in_turn, *(run_with(last, number, always_named=True) for number in (None, *numbers))]


def _labels(adapters: Sequence[Checkpoint]) -> list[str]:
    names = [Path(adapter.name).absolute().name for adapter in adapters]
    are_distinct = len(set(names)) == len(names)
    return [f"adapter {name if are_distinct else at}" for at, name in enumerate(names, start=1)]


def adapter_notes(options: Options, ours: Checkpoint, is_merged: bool) -> Iterator[str]:
    if options.inputs_only and ours.adapters:
        yield "The adapters were set aside, since they change neither prompts nor pixels."
        return
    if ours.adapters and is_merged:
        yield f"The reference ran {ours.name} with the adapter. The candidate was taken to have it merged."
    for adapter in ours.adapters:
        names, name = [] if is_merged else tensor_names(adapter), adapter.name
        if any(map(_TOWER.search, names)) and not options.engine_args.get("enable_tower_connector_lora"):
            yield (
                f"{name} has weights for the vision tower or its projector, which vLLM leaves out by "
                "default. For some models, --engine-arg enable_tower_connector_lora=true applies them."
            )
        if any(map(_WHOLE_WEIGHTS.search, names)):
            yield (
                f"{name} holds a copy of the embeddings or the head, which PEFT loads and vLLM leaves out. "
                "That matters if the copy differs from the base model's."
            )
        if adapter.has_chat_template and adapter.chat_templates != ours.chat_templates:
            yield (
                f"{name} brings a chat template that is not the base model's. vLLM does not read it, and nor "
                "did this check. To use it on both sides, give --chat-template."
            )
