"""Checks one model type, and shares many out among processes."""

from __future__ import annotations

import json
import multiprocessing
import os
import re
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from typing import Any

import psutil

from harness.core.errors import EngineError, InputError
from harness.core.options import Options
from harness.core.result import Result
from harness.engines.hf.engine import TINY, HfEngine
from harness.engines.local.capacity import GIB
from harness.known.entries import row_of
from harness.known.files import read_known
from harness.known.survey import Row, Surveyed
from harness.report.stored import read_result
from harness.report.terminal import ReadableResult
from harness.running.check import run_check
from harness.runtime.devices import visible_gpus
from harness.runtime.pool import shared_pool
from harness.runtime.scratch import spool
from harness.runtime.share import take_share, usable_cores

LONG_PROMPT = (
    "The keeper climbed the tower at dusk, wound the clock, trimmed the wick and wrote in the log that the "
    "wind had gone round to the north-west. What next?"
)
"""It crosses the windows and thresholds of a tiny checkpoint."""
FACTORS = [0.25, 0.5]
PICTURES = [f"{name} x{factor}" for name in ("stop_sign", "cherry_blossom") for factor in FACTORS]
"""A row's mean error is held against that of earlier surveys, so its cases must stay the same."""
CASES: dict[str, dict[str, Any]] = {
    "text": {"prompts": ["Hello there", LONG_PROMPT], "max_tokens": 16},
    "vision": {"size_factors": FACTORS, "only": PICTURES, "max_tokens": 12},
    "pooling": {"suite": "edge"},
}
_NO_FLOAT32 = re.compile(r"(?i)(requires|only supports?) .{0,20}(bf16|bfloat16)|no float32 kernels")
DEFAULTS = {"explain": True, "no_cache": True, "timeout": 300.0}
BYTES_A_JOB = 4 * GIB
TYPES_A_JOB = 4
"""Each job imports the engines for itself, which takes as long as this many checks."""


def survey_type(listed: Row, with_variants: bool, options: Mapping[str, Any]) -> list[Surveyed]:
    """The rows of one type from the catalogue. Whatever goes wrong is a row's reason."""
    if listed.reason:
        return [Surveyed(listed)]
    found = [_check(listed, options)]
    if with_variants and listed.kind == "text" and found[0].row.verdict != "error":
        try:
            names = HfEngine().call(TINY, "variants", _timeout(options), model_type=listed.model_type)
        except EngineError as error:
            return [*found, _failed(replace(listed, variant="all"), "Its variants could not be found", error)]
        found += [_check(replace(listed, variant=name), options) for name in names]
    return found


def _check(listed: Row, options: Mapping[str, Any]) -> Surveyed:
    began, variant = time.monotonic(), listed.variant
    name = "-".join(filter(None, ["tiny", listed.model_type, variant]))
    with spool() as scratch:
        folder = str(scratch / name)
        try:
            arguments = {"model_type": listed.model_type, "variant": variant, "folder": folder}
            HfEngine().call(TINY, "write", _timeout(options), **arguments)
        except EngineError as error:
            return _failed(listed, "Its tiny checkpoint could not be written", error)
        try:
            task = {"task": variant} if listed.kind == "pooling" else {}
            # The survey sets its rows against what is known by itself.
            asked = {**CASES[listed.kind], **task, **DEFAULTS, **options, "known": None}
            result = _in_any_dtype(Options(folder, **asked))
            control = _control(listed, result, Options(folder, **asked), str(scratch / "supplied"))
        except (InputError, EngineError) as error:
            return _failed(listed, "It could not be checked", error)
        finally:
            shared_pool().stop_idle()
    # The folder is gone, so each command begins by writing it again.
    flag = f" --variant {variant}" if variant else ""
    writes = f"vllm-parity tiny type:{listed.model_type} {name}{flag}"
    text = json.dumps(result.to_json()).replace(json.dumps(folder)[1:-1], name)
    result = read_result(json.loads(text.replace("vllm-parity check ", f"{writes} && vllm-parity check ")))
    row = row_of(result, listed.model_type)
    row = replace(row, variant=variant, kind=listed.kind, architecture=listed.architecture, control=control)
    row = replace(row, versions=listed.versions | row.versions, device=row.device or listed.device)
    return Surveyed(replace(row, seconds=round(time.monotonic() - began, 1)), ReadableResult(**vars(result)))


def _control(listed: Row, result: Result, options: Options, folder: str) -> Row | None:
    """Memory that nothing wrote gives an error of any size. What is left without it has one size."""
    unloaded = read_known("default").unloaded(listed)
    if not unloaded or result.verdict != "different":
        return None
    shared_pool().stop_idle()
    try:
        HfEngine().call(TINY, "supply", options.timeout, name=unloaded, source=options.model, folder=folder)
        return row_of(_in_any_dtype(replace(options, candidate_model=folder)), listed.model_type)
    except (InputError, EngineError) as error:
        return Row(listed.model_type, verdict="error", reason=str(error))


def _in_any_dtype(options: Options) -> Result:
    """In bfloat16 if vLLM has no float32 for the type, and the user named no dtype."""
    result = run_check(options)
    if options.dtype != "auto" or not any(map(_NO_FLOAT32.search, result.errors)):
        return result
    tokens = options.max_tokens and 2 * options.max_tokens  # 16 bits need more positions.
    again = run_check(replace(options, dtype="bfloat16", max_tokens=tokens))
    if again.figures or not again.errors:
        return again
    # Alone, the first error would advise a dtype that does not run either.
    first = result.errors[0].partition("\n")[0].rstrip(".")
    return replace(
        result, errors=[f"{first}. In bfloat16 it fails too: {again.errors[0]}", *result.errors[1:]]
    )


def _timeout(options: Mapping[str, Any]) -> float:
    return float({**DEFAULTS, **options}["timeout"])


def _failed(listed: Row, what: str, error: Exception) -> Surveyed:
    return Surveyed(replace(listed, reason=f"{what}: {getattr(error, 'cause', error)}"))


def default_jobs(types: int) -> int:
    room = psutil.virtual_memory().available // BYTES_A_JOB
    return max(1, min(len(visible_gpus()) or usable_cores(), room, types // TYPES_A_JOB))


def survey(
    catalogue: Sequence[Row], with_variants: bool, options: Mapping[str, Any], jobs: int
) -> Iterator[list[Surveyed]]:
    """Each type's rows, as it finishes."""
    yield from ([Surveyed(row)] for row in catalogue if row.reason)
    waiting = [row for row in reversed(catalogue) if not row.reason]
    if jobs == 1:
        yield from (_quietly(row, with_variants, options) for row in reversed(waiting))
        return
    shared_pool().close()
    running: dict[Future[list[Surveyed]], tuple[int, Row]] = {}
    # A pool for each process, since a process that is killed breaks its whole pool.
    pools = [_new_job(place, jobs) for place in range(jobs)]
    try:
        while waiting or running:
            for place in sorted({*range(jobs)} - {place for place, _ in running.values()})[: len(waiting)]:
                row = waiting.pop()
                running[pools[place].submit(_quietly, row, with_variants, options)] = place, row
            for done in wait(running, return_when=FIRST_COMPLETED).done:
                place, row = running.pop(done)
                if isinstance(done.exception(), BrokenProcessPool):
                    pools[place] = _new_job(place, jobs)
                    yield [Surveyed(replace(row, reason="The process that checked it was killed."))]
                else:
                    yield done.result()
    finally:
        for child in multiprocessing.active_children() if running else ():
            child.terminate()
        for pool in pools:
            pool.shutdown()


def _quietly(listed: Row, with_variants: bool, options: Mapping[str, Any]) -> list[Surveyed]:
    """The survey shows its own progress, in place of each check's."""
    try:
        with redirect_stderr(StringIO()), shared_pool().keeping_warm(options.get("keep_warm", False)):
            return survey_type(listed, with_variants, options)
    except Exception as error:
        return [_failed(listed, f"vllm-parity itself failed on it, with {type(error).__name__}", error)]


def _new_job(place: int, jobs: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin_job, (place, jobs))


def _begin_job(place: int, jobs: int) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    take_share(place, jobs)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The survey ends its jobs itself.
    threading.Thread(target=end_with_parent, daemon=True).start()
