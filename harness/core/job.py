"""A job: a case made ready for one model, with what a result shows of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

from harness.core.case import Arrival, Schedule
from harness.core.request import Request

BATCH_SIZE = 32
SPLIT_BUDGET = 24
"""Tokens a step, for the `split` schedule: fewer than an image takes, and no multiple of a block."""


@dataclass(frozen=True)
class Job:
    index: int
    name: str
    request: Request
    schedule: Schedule = "batch"
    prompt: str = ""
    images: list[str] = field(default_factory=list)
    size_factor: float | None = None
    quirks: list[str] = field(default_factory=list)
    """What the engines treat differently in its images' files."""
    raw: bool = False
    """Its images are handed over with those quirks."""
    is_added: bool = False
    """The check added it to the cases that were asked for. It comes last, and a recording may lack it."""
    earlier: list[Request] = field(default_factory=list)
    """The requests whose answers from the candidate take the place of each `OWN_ANSWER`, in order."""
    arrival: Arrival | None = None
    """For the schedule `traffic`."""
    sample: tuple[int, int] = (0, 1)
    """Which of its request's `n` samples it is, from 0, and that `n`."""


def rounds(jobs: Sequence[Job]) -> list[list[Job]]:
    """The groups that each begin on cold caches."""
    found: list[list[Job]] = []
    for (schedule, _), group in groupby(
        jobs, key=lambda j: (j.schedule, j.schedule == "traffic" and j.arrival and j.arrival.wave)
    ):
        size = {"batch": BATCH_SIZE, "alone": 1, "split": 1}.get(schedule)
        for at, job in enumerate(group):
            # The samples of one request stay together.
            if not at or (size and len(found[-1]) >= size and not job.sample[0]):
                found.append([])
            found[-1].append(job)
    return found


def phases(arrivals: Sequence[Arrival]) -> list[list[int]]:
    """The places of a wave's cases, in groups that each begin once the one before has finished."""
    starts = [at for at, arrival in enumerate(arrivals) if arrival.waits or not at]
    return [list(range(start, end)) for start, end in pairwise([*starts, len(arrivals)])]


@dataclass(frozen=True)
class Fan:
    """One request as it is sent, and the job that each of its samples belongs to."""

    sent: Job
    samples: dict[int, Job]

    @property
    def n(self) -> int:
        return self.sent.sample[1]


def fans(jobs: Sequence[Job]) -> list[Fan]:
    """vLLM gives a request's later samples the seeds that follow its own."""
    found: list[Fan] = []
    latest: dict[tuple[str, int], Fan] = {}
    for job in jobs:
        (number, n), request = job.sample, job.request
        if n == 1 or not request.samples:
            found.append(Fan(replace(job, sample=(0, 1)), {0: job}))
            continue
        seed = {"seed": request.sampling["seed"] - number} if "seed" in request.sampling else {}
        request = request.generating(draw=0, sampling=request.sampling | seed)
        if (key := (request.key(), n)) not in latest or number in latest[key].samples:
            latest[key] = Fan(replace(job, request=request), {})
            found.append(latest[key])
        latest[key].samples[number] = job
    return found


class Event(NamedTuple):
    step: int
    at: int
    """The request's place in its wave."""
    what: Literal["copy", "abort", "send"]


def timetable(arrivals: Sequence[Arrival], phase: Sequence[int]) -> list[Event]:
    events = []
    for at in phase:
        start, wait = arrivals[at].step, arrivals[at].withdrawn
        events += [Event(start, at, "copy"), Event(start + wait, at, "abort")] if wait else []
        events.append(Event(start + wait, at, "send"))
    return sorted(events, key=lambda event: event.step)
