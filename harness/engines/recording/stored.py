"""Cases as a recording stores them, and what is needed to use those of an earlier release.

The stored form is flat and public, so it stays as it is whatever becomes of `Request` and `Trace`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from harness.core.case import OWN_ANSWER
from harness.core.job import Job
from harness.core.request import Generate, Pool, Request
from harness.core.trace import Trace
from harness.engines.bundle import portable, restore
from harness.engines.recording.secrets import without_secrets
from harness.media import media_of

_OUTCOMES = {"refused": "refusal", "failed": "failure", "skipped": "skipped"}
_JOB = TypeAdapter(Job)


def stored_case(job: Job, trace: Trace) -> dict[str, Any]:
    request, done = {**asdict(Generate()), **asdict(job.request), **asdict(job.request.ask)}, portable(trace)
    if job.request.pools:
        request["pooling"] = {key: request.pop(key) for key in vars(job.request.pooling) if key != "document"}
    done |= {key: trace.why if trace.outcome == outcome else None for outcome, key in _OUTCOMES.items()}
    del request["ask"], done["outcome"], done["why"]
    return {**asdict(job), "request": request, "trace": done}


def read_job(case: dict[str, Any]) -> Job:
    flat = {key: value for key, value in dict(case["request"]).items() if key not in ("is_rollout", "kind")}
    pooling, document = flat.pop("pooling", None), flat.pop("document", None)
    request = Request.of(**flat)
    if pooling:
        request = replace(request, ask=Pool(**pooling, document=document))
    is_added = case.get("is_added", case.get("is_extra", False))
    return _JOB.validate_python({**case, "request": asdict(request), "earlier": [], "is_added": is_added})


def read_trace(stored: dict[str, Any], folder: Path) -> Trace:
    data = dict(stored)
    for outcome, key in _OUTCOMES.items():
        if (why := data.pop(key, None)) is not None:
            data |= {"outcome": outcome, "why": why}
    return restore(data, folder)


def as_recorded(jobs: list[Job], recorded: Sequence[Job], notes: list[str]) -> list[Job]:
    """The jobs, with a recording's own files where another library made those from the same source."""
    old_of = {job.index: job.request for job in recorded}
    if recorded and any(job.is_added and job.index not in old_of for job in jobs):
        jobs = [job for job in jobs if job.index in old_of or not job.is_added]
        notes.append(
            "The recording is older than some cases, such as generating where a case brings its answer, so "
            "those were left out. Record it again to check them too."
        )
    said = {job.index: job for job in recorded}
    jobs = [_with_recorded_history(job, said.get(job.index)) for job in jobs]
    swaps = {
        path: old
        for job in jobs
        if job.index in old_of
        for medium, files in media_of(job.request)
        for path, old in zip(files, getattr(old_of[job.index], medium.field), strict=False)
        if Path(path).name != Path(old).name and medium.alike(path, old)
    }
    if swaps:
        notes.append("The recording's audio is the same sound, resampled differently. Both sides got that.")
    return [replace(job, request=job.request.with_files(lambda path: swaps.get(path, path))) for job in jobs]


def _with_recorded_history(job: Job, recorded: Job | None) -> Job:
    """A later turn follows the answers that the recorded engine gave."""
    if not (job.earlier and recorded):
        return job
    bare = (replace(one.request, messages=None, prompt=None, prompt_ids=None) for one in (job, recorded))
    rest = {without_secrets(request).key() for request in bare}
    pattern = "(?s)" + ".*".join(map(re.escape, job.prompt.split(OWN_ANSWER)))
    is_same = len(rest) == 1 and re.fullmatch(pattern, recorded.prompt)
    said = {name: getattr(recorded.request, name) for name in ("messages", "prompt", "prompt_ids")}
    request = replace(job.request, **said)
    return replace(recorded, request=request) if is_same else job
