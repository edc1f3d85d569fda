"""Plans a check of a model that generates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.options import Options
from harness.engines.base import Capability, Side
from harness.engines.recording.stored import as_recorded
from harness.kinds.base import Brief, Kind, Method
from harness.kinds.generate import notes
from harness.kinds.generate.adapters import adapter_notes, fitting_adapters
from harness.kinds.generate.aim import Aim
from harness.kinds.generate.gates import refuse_sampled, with_gate_logprobs
from harness.kinds.generate.greedy import Greedy
from harness.kinds.generate.inputs_only import InputsOnly
from harness.kinds.generate.jobs import make_jobs, read_own_cases
from harness.kinds.generate.requests import template_notes
from harness.kinds.generate.sampled import Sampled
from harness.kinds.generate.videos import as_served


class Generating(Kind):
    task = "generate"

    def __init__(self, options: Options, told: list[str]) -> None:
        self._own = read_own_cases(options, told)

    def jobs(self, brief: Brief) -> list[Job]:
        options, engines = with_gate_logprobs(brief.options, brief.family, brief.engines), brief.engines
        aim = Aim(options, brief.family, brief.candidate, engines)
        jobs = make_jobs(aim, self._own, brief.processor_args, brief.folder, brief.notes, brief.is_merged)
        if any(Capability.SERVES in engine.capabilities for engine in engines):
            jobs = as_served(jobs, brief.folder, brief.notes)
        mode = options.engine_args.get("logprobs_mode") or engines[1].preset.logprobs_mode
        return as_recorded(
            _in_mode(jobs, mode or brief.recorded.logprobs_mode), brief.recorded.jobs, brief.notes
        )

    def fitted(self, brief: Brief, jobs: Sequence[Job]) -> list[Job]:
        jobs = fitting_adapters(brief.options, brief.family.checkpoint, jobs, brief.is_merged)
        refuse_sampled(brief.options, jobs)
        return jobs

    def method(self, options: Options, jobs: Sequence[Job]) -> Method:
        if options.inputs_only:
            return InputsOnly()
        return Sampled() if any(job.request.has_rule for job in jobs) else Greedy()

    def carried(self, jobs: Sequence[Job]) -> list[str]:
        return ["media_io_kwargs"] * any(job.request.video_sampling for job in jobs)

    def review(self, brief: Brief, jobs: Sequence[Job], reference: Side, candidate: Side) -> Iterator[str]:
        options, family = brief.options, brief.family
        _check_constraints(
            jobs, [candidate] if reference.can(Capability.EXACT_SCORES) else [candidate, reference]
        )
        yield from notes.set_aside(options, jobs)
        yield from template_notes(jobs, family)
        yield from adapter_notes(options, family.checkpoint, brief.is_merged)
        if reference is candidate:  # It is being recorded.
            return
        if options.inputs_only:
            yield "No weights were loaded, so the model, sampling and text stages were left out."
        else:
            yield from notes.generation_notes(family.checkpoint, candidate)
        yield from notes.case_notes(options, family, jobs)


def _in_mode(jobs: list[Job], mode: str | None) -> list[Job]:
    """The jobs, each knowing which logprobs the candidate reports."""
    if mode in (None, "", "raw_logprobs"):
        return jobs
    if mode != "processed_logprobs":
        raise InputError(
            f"With logprobs_mode {mode!r} there are no logprobs to compare. Use raw_logprobs or "
            "processed_logprobs."
        )
    if job := next((job for job in jobs if job.request.constraints), None):
        raise InputError(
            f"{job.name} constrains its output, so only vLLM knows its processed logprobs. Use raw_logprobs."
        )
    return [
        replace(j, request=j.request.generating(logprobs_mode=mode)) if j.request.has_rule else j
        for j in jobs
    ]


def _check_constraints(jobs: Sequence[Job], generating: Sequence[Side]) -> None:
    job = next((job for job in jobs if job.request.constraints), None)
    if job and any(s.can(Capability.GENERATE) and not s.can(Capability.CONSTRAINTS) for s in generating):
        raise InputError(
            f"{job.name} constrains its output ({job.request.constraints[0]}), which only vLLM can do. "
            "Have vLLM generate, or leave the case out."
        )
