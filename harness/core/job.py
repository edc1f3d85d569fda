"""A job: a case made ready for one model, with what a result shows of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from harness.core.case import Schedule
from harness.core.request import Request

BATCH_SIZE = 32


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


def rounds(jobs: Sequence[Job]) -> list[list[Job]]:
    """The groups that each begin on cold caches."""
    found = []
    for schedule, group in groupby(jobs, key=lambda job: job.schedule):
        alike = list(group)
        size = {"batch": BATCH_SIZE, "warm": len(alike)}.get(schedule, 1)
        found += [alike[start : start + size] for start in range(0, len(alike), size)]
    return found
