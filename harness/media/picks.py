"""The frames that each side took of a case's videos."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from harness.compare.frames import first_difference
from harness.core.evidence import Pair
from harness.core.job import Job
from harness.core.trace import Picked, Trace
from harness.media.video import some_frames


def parted_frames(job: Job, pair: Pair) -> list[list[np.ndarray]]:
    """For each side, the first frame that is not the other's. Nothing, if they picked the same."""
    sides = zip(picks(job, pair.reference), picks(job, pair.candidate), strict=True)
    for (path, reference), (_, candidate) in sides:
        if numbers := first_difference(reference, candidate):
            frames = [some_frames(path, 1, [number]) for number in numbers]
            if not all(frames):
                return []
            return [[np.moveaxis(np.asarray(one[0], np.float32), -1, 0)] for one in frames]
    return []


def picks(job: Job, trace: Trace) -> Iterator[tuple[str, Picked]]:
    return zip(job.request.videos, trace.frames or [Picked()] * len(job.request.videos), strict=True)
