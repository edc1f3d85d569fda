"""Keeps what Transformers computed as a reference, so that a second run need not load it."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from harness.cases.job import Job
from harness.engines.base import Engine, Traces
from harness.engines.bundle import Damaged, portable, read_bundle, restore, write_bundle
from harness.engines.local import LocalEngine
from harness.engines.plan import Capacity
from harness.engines.process import worker_command, worker_variables
from harness.errors import EngineError, InputError
from harness.files import cache_folder, digest
from harness.result import Setup
from harness.trace import Target

DEFAULT_GIGABYTES = 2.0


class CachedEngine(Engine):
    """Asks `engine` only for what is not on disk. A cache that cannot be read or written is passed over."""

    kind = "hf"

    def __init__(self, engine: LocalEngine) -> None:
        self.engine, self.incidents = engine, engine.incidents
        self._folder = cache_folder() / "references"
        self._limit = _size_limit()

    def prepare(self, jobs: Sequence[Job]) -> None:
        # Whether the tokens will be the same is not known yet. If these cases were seen, it is likely.
        seen = [self._path("seen", job.request.key()) for job in jobs]
        if not all(path.exists() for path in seen):
            self.engine.prepare(jobs)

    def setup(self) -> Setup:
        path = self._path("setup")
        with suppress(OSError, Damaged):
            return replace(Setup(**read_bundle(path, None)), model=self.engine.plan.checkpoint.name)
        setup = self.engine.setup()
        self._write(path, asdict(setup))
        return setup

    def generate(self, jobs: Sequence[Job], spool: Path | None) -> Traces:
        paths = {job.index: self._path("generate", job.request.key(), bool(spool)) for job in jobs}
        return self._through(jobs, paths, spool, lambda missing: self.engine.generate(missing, spool))

    def score(
        self, jobs: Sequence[Job], targets: Sequence[Target], spool: Path | None, shaken: bool = False
    ) -> Traces:
        target_of = {job.index: target for job, target in zip(jobs, targets, strict=True)}
        paths = {
            job.index: self._path(
                "score", job.request.key(), asdict(target_of[job.index]), bool(spool), shaken
            )
            for job in jobs
        }

        def compute(missing: list[Job]) -> Traces:
            return self.engine.score(missing, [target_of[job.index] for job in missing], spool, shaken)

        return self._through(jobs, paths, spool, compute)

    def _through(
        self,
        jobs: Sequence[Job],
        paths: dict[int, Path],
        spool: Path | None,
        compute: Callable[[list[Job]], Traces],
    ) -> Traces:
        missing = []
        for job in jobs:
            try:
                trace = restore(read_bundle(paths[job.index], spool), spool)
            except (OSError, Damaged):
                missing.append(job)
                continue
            with suppress(OSError):
                paths[job.index].touch()
            yield job, trace
        if not missing:
            return
        for job, trace in compute(missing):
            if trace.ran:
                self._write(paths[job.index], portable(trace), trace.pixels or [])
            self._write(self._path("seen", job.request.key()), None)
            yield job, trace
        self._trim()

    @cached_property
    def _identity(self) -> list[Any]:
        plan = self.engine.plan
        arguments = {**plan.load_arguments(Capacity(), 1), "folder": plan.checkpoint.identity}
        variables = worker_variables(plan.environment)
        command = tuple(worker_command(plan.environment, "fingerprint"))
        on_gpu = variables.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        return [arguments, _fingerprint(command, json.dumps(variables)), on_gpu]

    def _path(self, *key: Any) -> Path:
        return self._folder / f"{digest(json.dumps([self._identity, key], sort_keys=True).encode())}.zip"

    def _write(self, path: Path, document: Any, files: Sequence[str] = ()) -> None:
        with suppress(OSError):
            write_bundle(path, document, files, compress=False)

    def _trim(self) -> None:
        """Drop what was used longest ago."""
        entries = []
        for path in self._folder.glob("*.zip"):
            with suppress(OSError):
                entries.append((path.stat().st_mtime, path.stat().st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self._limit:
                with suppress(OSError):
                    path.unlink()


def can_cache(engine: LocalEngine) -> bool:
    """Not if code from another repository runs, since that can change with no sign in the checkpoint."""
    checkpoint = engine.plan.checkpoint
    maps = [checkpoint.read(path.name).get("auto_map") for path in checkpoint.folder.glob("*config.json")]
    return engine.kind == "hf" and not (engine.plan.trust_remote_code and "--" in json.dumps(maps))


@cache
def _fingerprint(command: tuple[str, ...], variables: str) -> str:
    done = subprocess.run(command, env=json.loads(variables), capture_output=True, text=True, check=False)
    if done.returncode:
        raise EngineError(f"{command[0]} cannot run a worker: {done.stderr[-500:]}")
    return done.stdout


def _size_limit() -> float:
    given = os.environ.get("VLLM_PARITY_CACHE_GB") or DEFAULT_GIGABYTES
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise InputError(f"VLLM_PARITY_CACHE_GB is {given!r}. Set it to a number of gigabytes, such as 2.")
