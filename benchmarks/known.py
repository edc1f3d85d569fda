"""Runs the entries of a known file on some engines, and records in the file what each showed there.

python -m benchmarks.known [FILE] [--candidate vllm@PYTHON] [--match TEXT] [--minutes N]

It goes on where it left off, and takes one entry of each cause first. The file is saved in format 2.
"""

from __future__ import annotations

import json
import math
import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import harness
from benchmarks.models import model_path
from harness.core.errors import InputError
from harness.core.serial import plain
from harness.core.system.files import write_atomic
from harness.known.entries import Cause, Entry, Known
from harness.known.files import SHIPPED, migrated, read_known
from harness.known.history import History, Outcome, Run
from harness.known.survey import Row
from harness.known.symptoms import leader
from harness.report.survey import place
from harness.report.terminal import one_line
from harness.runtime.pool import shared_pool
from harness.survey.catalogue import catalogue
from harness.survey.run import survey

CHECKS: dict[str, tuple[str, dict[str, Any]]] = {
    "empty-document": ("reranker", {"suite": "edge", "only": ["empty", "capitals"]}),
    "video-text-positions": ("tiny qwen2-vl", {"frame_counts": [8], "size_factors": [0.1], "max_tokens": 8}),
}
"""The model and options that show a cause which has no rows."""
NOTE = 240


def judged(entry: Entry, row: Row) -> tuple[Outcome, str]:
    """What a survey's row says of an entry."""
    dtype = f" in {row.dtype}" if row.dtype not in ("", entry.dtype or "float32") else ""
    if row.verdict == "equivalent":
        if not entry.would_show_in(row):
            return "could not run", f"It ran{dtype} with too much rounding to show it."
        own = " vLLM ran Transformers' code." if row.implementation == "transformers" else ""
        return "gone", f"The sides agree{dtype}.{own}"
    if not replace(entry, history=replace(entry.history, only_as_seen=False)).objection(row):
        return "seen", ""
    if row.verdict == "error":
        return "could not run", one_line(row.reason or "")[:NOTE]
    size = f", by {row.mean_error:.3g}" if row.mean_error else ""
    end = f" It had been {end}." if (end := entry.history.end(row)) else ""
    return "changed", f"The sides differ{dtype} at {place(row)}{size}.{end}"


def run_entry(entry: Entry, here: Row, options: Mapping[str, Any]) -> tuple[Outcome, str]:
    listed = replace(here, model_type=entry.model_type, variant=entry.variant, kind=entry.kind or "text")
    # In float32 a check finds the place by itself, in far fewer runs than --explain takes.
    for explain in (False, True):
        [[found]] = survey([listed], False, {**options, "explain": explain}, 1)
        if found.row.location or found.row.stage != "model" or judged(entry, found.row)[0] == "seen":
            break
    print(json.dumps(plain(found.row)), flush=True)
    return judged(entry, found.row)


def run_cause(name: str, cause: Cause, options: Mapping[str, Any]) -> tuple[Outcome, str]:
    if name not in CHECKS:
        return "not run", "No check is written for it."
    with tempfile.TemporaryDirectory() as folder:
        model, asked = CHECKS[name]
        result = harness.check(model_path(model, Path(folder)), no_cache=True, **asked, **options)
        shared_pool().stop_idle()
    if result.verdict != "different":
        return (
            ("gone", "The sides agree.") if result else ("could not run", one_line(result.errors[0])[:NOTE])
        )
    leading = [finding for finding in result.findings if leader(finding, result) is finding]
    if all(cause.remark in [remark.code for remark in finding.remarks] for finding in leading):
        return "seen", ""
    return "changed", f"The sides differ at {result.stage}."


def in_order(known: Known) -> list[tuple[str, Entry | Cause]]:
    """By name: one of each cause, then default configs, which the nightly runs, and then the variants."""
    counts, ranked = Counter[str | None](), []
    for entry in sorted(known.architectures, key=lambda entry: bool(entry.variant)):
        if entry.verdict != "equivalent" and entry.status != "left out":
            ranked.append((counts[entry.cause] > 0, entry))
            counts[entry.cause] += 1
    entries = [(f"{entry.cause}: {entry.name}", entry) for _, entry in sorted(ranked, key=lambda one: one[0])]
    return [*((name, cause) for name, cause in known.causes.items() if cause.remark), *entries]


def as_text(data: dict[str, Any]) -> str:
    """A line for each entry and each part of an account, so that a change is easy to review."""

    def cause(name: str, value: dict[str, Any]) -> str:
        line = f"{json.dumps(name)}: {json.dumps(value)}"
        return re.sub(r'(?<!\\)"(section|what|types|published|check|accepted)": ', r"\n  \g<0>", line)

    parts = ['{"format": 2']
    for key in ("causes", "unlisted"):
        parts.append(f'"{key}": {{\n' + ",\n".join(cause(*one) for one in data.get(key, {}).items()) + "\n}")
    parts.append('"architectures": [\n' + ",\n".join(map(json.dumps, data["architectures"])) + "\n]}\n")
    return ",\n".join(parts).replace(" \n", "\n")


@click.command(help=__doc__)
@click.argument("file", type=Path, default=SHIPPED)
@click.option("--candidate")
@click.option("--reference")
@click.option("--timeout", type=float, help="Seconds that an engine may go without progress.")
@click.option(
    "--match", default="", help="Only those in whose `cause: type (variant)` this pattern is found."
)
@click.option("--minutes", type=float, default=math.inf, help="After this long, record the rest as not run.")
@click.option("--again", is_flag=True, help="Also those that have been run with these versions.")
def main(file: Path, match: str, minutes: float, again: bool, **given: Any) -> None:
    options, end = {key: value for key, value in given.items() if value}, time.monotonic() + 60 * minutes
    try:
        known, [here] = read_known(file), catalogue(["llama"], None, options)
    except InputError as error:
        raise click.UsageError(str(error)) from None
    data = migrated(json.loads(file.read_bytes()))
    stored = dict(zip(map(id, known.architectures), data["architectures"], strict=True))
    stands_in = os.environ.get("GPU_STAND_IN") == "1"
    if stands_in:  # Each step pads to this many tokens, which Triton's interpreter is slow to do.
        options["engine_args"] = {"max_num_batched_tokens": 2048}
    here = replace(here, architecture="", device="gpu" if stands_in else here.device)
    blank = Run(here.versions, "stand-in" if stands_in else here.device or "cpu", "not run")
    for name, one in in_order(known):
        others = [
            run for run in one.history.runs if (run.versions, run.device) != (blank.versions, blank.device)
        ]
        is_done = any(run.outcome != "not run" for run in one.history.runs if run not in others)
        is_late = time.monotonic() > end
        if not re.search(match, name) or (is_done and (is_late or not again)):
            continue
        history: History = replace(one.history, runs=others)
        if one.device not in (None, here.device):
            outcome, note = "could not run", f"It needs vLLM's code for a {one.device.upper()}."
        elif is_late:
            outcome, note = "not run", "The time given ran out."
        elif isinstance(one, Cause):
            outcome, note = run_cause(name, one, options)
        else:
            outcome, note = run_entry(replace(one, history=history), here, options)
        kept = data["causes"][name] if isinstance(one, Cause) else stored[id(one)]
        kept.setdefault("history", {})["runs"] = plain([*others, replace(blank, outcome=outcome, note=note)])
        write_atomic(file, as_text(data).encode())
        click.echo(f"{name}: {outcome}. {note}", err=True)


if __name__ == "__main__":
    main()
