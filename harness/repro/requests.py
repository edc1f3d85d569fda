"""Passes that leave fewer requests, with plainer settings and in a plainer order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from harness.core.case import Arrival
from harness.core.job import Job, phases
from harness.core.request import WHOLE_PROMPT, Generate, Request, Score
from harness.core.trace import Trace
from harness.repro.search import Search
from harness.repro.shrinking import fewest, least


def fewer_requests(search: Search) -> None:
    needed = {job.index for job in search.jobs if search.plan.compared and search.is_compared(job)}
    jobs = _with_phases(search.jobs)

    def works(company: list[int]) -> bool:
        kept = [(job, phase) for job, phase in jobs if job.index in needed or job.index in company]
        return bool(kept) and search.takes_jobs(_in_phases(kept))

    fewest([job.index for job, _ in jobs if job.index not in needed], works)


def _with_phases(jobs: list[Job]) -> list[tuple[Job, int]]:
    groups = phases([job.arrival or Arrival("") for job in jobs])
    return [(jobs[at], number) for number, group in enumerate(groups) for at in group]


def _in_phases(kept: list[tuple[Job, int]]) -> list[Job]:
    """A phase still waits for the one before when its first request has been left out."""
    before = [kept[0][1], *(phase for _, phase in kept)]
    return [_arriving(job, waits=phase != last) for (job, phase), last in zip(kept, before, strict=False)]


def _arriving(job: Job, **changes: Any) -> Job:
    return replace(job, arrival=replace(job.arrival, **changes)) if job.arrival else job


def plainer_order(search: Search) -> None:
    """One plain batch if that will do. Otherwise, only those parts of the traffic that are needed."""
    if search.takes_jobs(replace(job, schedule="batch", arrival=None) for job in search.jobs):
        return
    for limit in ("room", "budget"):
        search.takes_jobs(_arriving(job, **{limit: None}) for job in search.jobs)
    search.change(lambda job: _arriving(job, withdrawn=0))
    first = min(job.arrival.step if job.arrival else 0 for job in search.jobs)
    search.takes_jobs(_arriving(j, step=j.arrival.step - first) if j.arrival else j for j in search.jobs)
    search.change(lambda job: _arriving(job, step=0))


def as_ids(search: Search, traces: Mapping[int, Trace]) -> None:
    """Prompts of text become the ids that the candidate made of them, which need no tokenizer."""

    def converted(job: Job) -> Job:
        request, trace = job.request, traces.get(job.index)
        if not trace or not trace.ran or request.files or trace.encoder_ids or request.prompt_ids:
            return job
        ids, ask = trace.prompt_ids, request.ask
        if not request.generates:
            ids, ask = (
                ids + trace.output_ids * (request.scoring.answer is not None),
                Score(None, [WHOLE_PROMPT]),
            )
        own = Request(prompt_ids=ids, adapter=request.adapter, num_logprobs=request.num_logprobs, ask=ask)
        return replace(job, request=own)

    search.change(converted)


def plainer_requests(search: Search) -> None:
    def plain(job: Job) -> Job:
        ask = Generate(job.request.max_tokens, sampling={"ignore_eos": True})
        return (
            replace(job, request=replace(job.request, ask=ask), sample=(0, 1))
            if job.request.generates
            else job
        )

    search.change(plain)
    search.change(lambda job: replace(job, request=job.request.generating(stop=[])))
    for key in dict.fromkeys(
        key for job in search.jobs for key in job.request.sampling if key != "ignore_eos"
    ):
        search.change(_without(key))


def _without(key: str) -> Callable[[Job], Job]:
    def change(job: Job) -> Job:
        sampling = {name: value for name, value in job.request.sampling.items() if name != key}
        return replace(job, request=job.request.generating(sampling=sampling))

    return change


def shorter_outputs(search: Search) -> None:
    """All at once, and then each by itself."""
    for indices in [{job.index for job in search.jobs}, *({job.index} for job in search.jobs)]:
        jobs = search.jobs

        def works(count: int, jobs: list[Job] = jobs, indices: set[int] = indices) -> bool:
            return search.takes_jobs(_capped(job, count) if job.index in indices else job for job in jobs)

        least(max(job.request.max_tokens for job in jobs if job.index in indices), works)


def _capped(job: Job, count: int) -> Job:
    count = max(min(count, job.request.max_tokens), job.request.sampling.get("min_tokens", 0))
    return replace(job, request=job.request.generating(max_tokens=count))
