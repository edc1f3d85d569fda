"""`vllm-parity survey`: runs one, and prints and saves it."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.core.serial import plain
from harness.core.system.files import write_atomic
from harness.core.system.progress import say
from harness.known.files import read_known
from harness.known.survey import FORMAT, Row, Surveyed
from harness.report import survey as report
from harness.report.terminal import printable
from harness.runtime.pool import shared_pool
from harness.survey.catalogue import catalogue
from harness.survey.run import default_jobs, survey

INTERRUPTED = 130


def run_survey(
    model_types: Sequence[str],
    options: Mapping[str, Any],
    outputs: Mapping[str, Path],
    show: Callable[[str], None],
    *,
    known: str | None,
    kind: str | None,
    variants: bool | None,
    jobs: int | None,
) -> int:
    """Gives the exit code. What has finished is kept if it is interrupted."""
    read_known(known)
    began, found, finished = time.monotonic(), [], False
    say("Asking the engines what they have")
    with shared_pool().keeping_warm(options.get("keep_warm", False)):
        listed = catalogue(model_types, kind, options, pools=True)
    with_variants = bool(model_types) if variants is None else variants
    try:
        jobs = jobs or default_jobs(sum(not row.reason for row in listed))
        for done, some in enumerate(survey(listed, with_variants, options, jobs), 1):
            for one in some:
                found.append(Surveyed(mark(one.row, known), one.result))
                if one.row.status != "left out":
                    clock = f"[{time.monotonic() - began:3.0f} s] {done} of {len(listed)}"
                    say(printable(f"{clock}: {one.row.name}: {one.row.verdict}"))
        finished = True
    except KeyboardInterrupt:
        reached = {one.row.name for one in found}
        for row in (row for row in listed if row.name not in reached):
            row.reason, row.status = "The survey was interrupted before it.", "left out"
            found.append(Surveyed(row))
    found.sort(key=lambda one: (one.row.model_type, one.row.variant or ""))
    rows = [one.row for one in found]
    verdict = report.verdict_of(rows) if finished else "error"
    try:
        if path := outputs.get("json"):
            lines = ",\n".join(json.dumps(plain(row)) for row in rows)
            head = f'{{"format": {FORMAT}, "verdict": "{verdict}", "architectures": ['
            write_atomic(path, f"{head}\n{lines}\n]}}\n".encode())
        if path := outputs.get("html"):
            write_atomic(path, report.as_html(found, verdict, known).encode(errors="replace"))
    finally:  # Only once the files are written, since the terminal may be gone.
        show(report.as_text(rows, verdict, known))
    return {"equivalent": 0, "different": 1, "error": 3}[verdict] if finished else INTERRUPTED


def mark(row: Row, known: str | None) -> Row:
    """With no file given, nothing counts as known, but a cause that we ship is still named."""
    marked = read_known(known).mark(row)
    if marked.status in ("new", "known") and not marked.cause:
        shipped = read_known("default").mark(row)
        if shipped.status == "known":
            marked.cause, marked.remark = shipped.cause, shipped.remark
    return marked
