"""Further runs that show whether the model depends on its images, audio, video and adapters at all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.compare.guards import responds
from harness.core.evidence import Observation
from harness.core.job import Job
from harness.core.trace import Logprobs, Target, Trace
from harness.engines.base import Capability, Session
from harness.kinds.base import Traced, run_alone
from harness.kinds.generate.prompts import TEXT_CASES, spread
from harness.media import media_of
from harness.media.frames import count_frames, is_frames
from harness.media.picks import picks
from harness.media.video import PROBE_FRAMES, some_frames, store_altered


def probe_media(session: Session, traced: Traced, folder: Path) -> tuple[Trace, Trace] | None:
    """Two traces of one prompt with different images or clips. None if no such case ran."""
    traced = [(job, trace) for job, trace in traced if job.request.images or job.request.audio]
    if not traced:
        return None
    # Two cases with the same tokens and other pixels will do, unless a batch could explain their gap.
    first_with: dict[tuple[int, ...], Trace] = {}
    without_video = [trace for job, trace in traced if not job.request.videos]
    for trace in without_video if session.side.can(Capability.REPEATABLE) else ():
        other = first_with.setdefault((*trace.prompt_ids, -1, *(trace.encoder_ids or ())), trace)
        if responds(trace, other):
            return trace, other
    job, _ = min(traced, key=lambda item: len(item[1].prompt_ids))
    plain = job.request.for_one_token()
    altered = {path: path for path in plain.videos}
    for medium, files in media_of(replace(plain, videos=[])):
        altered |= {path: str(medium.altered(path, folder)) for path in files}
    one, other = run_alone(session, job, [plain, plain.with_files(altered.__getitem__)])
    return one, other


def probe_video(session: Session, traced: Traced, folder: Path) -> list[Trace] | None:
    """One prompt with a few of its frames, then with the earlier and with the later half of them changed.

    If no case has more than one frame, there is only one changed video. None if no case with video ran.
    """
    traced = [(job, trace) for job, trace in traced if job.request.videos]
    if not traced:
        return None
    job, trace = min(traced, key=lambda item: (_fewest_frames(*item) < 2, len(item[1].prompt_ids)))
    videos = [some_frames(path, PROBE_FRAMES, pick.get("indices")) for path, pick in picks(job, trace)]
    half = min(map(len, videos)) // 2
    request = job.request.for_one_token()
    if "do_sample_frames" in {**session.side.processor_args, **request.processor_args}:
        request = replace(request, processor_args={**request.processor_args, "do_sample_frames": False})
    changes = (slice(0), *([slice(half)] if half else []), slice(half, None))
    stored = ([str(store_altered(frames, changed, folder)) for frames in videos] for changed in changes)
    return run_alone(session, job, [replace(request, videos=files) for files in stored])


def probe_adapters(session: Session, measured: Sequence[Observation]) -> dict[int, tuple[Logprobs, Logprobs]]:
    """For each adapter, a few cases with media and a few without, scored with the adapter and without it."""
    groups: dict[tuple[int, bool], dict[str, Observation]] = {}
    for seen in measured:
        if (request := seen.job.request).adapter is not None:
            groups.setdefault((request.adapter, bool(request.files)), {})[request.key()] = seen
    chosen = [seen for group in groups.values() for seen in spread(list(group.values()), TEXT_CASES)]
    targets = [Target(seen.pair.tokens, [*map(sorted, seen.pair.candidate_rows.rows())]) for seen in chosen]

    def scored(**changes: Any) -> dict[int, Logprobs]:
        jobs = [
            replace(s.job, request=replace(s.job.request.generating(sampling={}), **changes)) for s in chosen
        ]
        return (
            {job.index: trace.logprobs for job, trace in session.score(jobs, targets, None)} if jobs else {}
        )

    adapted, without = scored(), scored(adapter=None)
    return {at: (rows, without[at]) for at, rows in adapted.items() if len(rows) == len(without[at]) > 0}


def _fewest_frames(job: Job, trace: Trace) -> int:
    return min(
        count_frames(path) if is_frames(path) else len(set(pick.get("indices") or range(2)))
        for path, pick in picks(job, trace)
    )
