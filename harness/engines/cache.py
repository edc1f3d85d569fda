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

from harness.core.capture import Capture
from harness.core.errors import EngineError, InputError
from harness.core.files import cache_folder, digest
from harness.core.job import Job
from harness.core.result import Setup
from harness.core.trace import Target
from harness.engines.base import Footprint, Session, Side, Traces
from harness.engines.bundle import Damaged, portable, read_bundle, restore, write_bundle
from harness.engines.capacity import Capacity
from harness.engines.local import LocalSession
from harness.engines.process import worker_command, worker_variables

DEFAULT_GIGABYTES = 2.0


class CachedSession(Session):
    """Asks `live` only for what is not on disk. A cache that cannot be read or written is passed over."""

    def __init__(self, live: LocalSession) -> None:
        super().__init__(live.side)
        self._live, self.incidents = live, live.incidents
        self._folder = cache_folder() / "references"
        self._limit = _size_limit()
        self._unchecked = self._limit
        """Bytes written since the cache was last measured, which takes a look at each of its files."""

    @property
    def footprint(self) -> Footprint:
        return self._live.footprint

    def prepare(self, jobs: Sequence[Job]) -> None:
        # Whether the tokens will be the same is not known yet. If these cases were seen, it is likely.
        seen = [self._path("seen", job.request.key()) for job in jobs]
        if not all(path.exists() for path in seen):
            self._live.prepare(jobs)

    def setup(self) -> Setup:
        path = self._path("setup", [adapter.name for adapter in self.side.checkpoint.adapters])
        with suppress(OSError, Damaged):
            return replace(Setup(**read_bundle(path, None)), model=self.side.checkpoint.name)
        setup = self._live.setup()
        self._write(path, asdict(setup))
        return setup

    def generate(self, jobs: Sequence[Job], spool: Path | None) -> Traces:
        paths = {job.index: self._path("generate", job.request.key(), bool(spool)) for job in jobs}
        return self._through(jobs, paths, spool, lambda missing: self._live.generate(missing, spool))

    def score(
        self, jobs: Sequence[Job], targets: Sequence[Target], spool: Path | None, perturbed: bool = False
    ) -> Traces:
        target_of = {job.index: target for job, target in zip(jobs, targets, strict=True)}
        paths = {
            job.index: self._path(
                "score", job.request.key(), asdict(target_of[job.index]), bool(spool), perturbed
            )
            for job in jobs
        }

        def compute(missing: list[Job]) -> Traces:
            return self._live.score(missing, [target_of[job.index] for job in missing], spool, perturbed)

        return self._through(jobs, paths, spool, compute)

    def capture(
        self, jobs: Sequence[Job], target: Target | None, spool: Path, perturbed: bool = False
    ) -> Capture:
        return self._live.capture(jobs, target, spool, perturbed)

    def inspect(self, jobs: Sequence[Job], target: Target | None, spool: Path, **how: Any) -> Capture:
        return self._live.inspect(jobs, target, spool, **how)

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
        if self._unchecked >= self._limit / 100:
            self._trim()

    @cached_property
    def _identity(self) -> list[Any]:
        engine = self._live.engine
        arguments = {**engine.load_arguments(self.side, Capacity()), "folder": self.side.checkpoint.identity}
        arguments["adapters"] = [adapter.identity for adapter in self.side.checkpoint.adapters]
        # Another environment may lack what finds the cache folder.
        variables = worker_variables(engine.environment) | {"VLLM_PARITY_CACHE": str(cache_folder())}
        command = tuple(worker_command(engine.environment, "fingerprint"))
        on_gpu = variables.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        return [arguments, _fingerprint(command, json.dumps(variables)), on_gpu]

    def _path(self, *key: Any) -> Path:
        whole = [self._identity, self.side.checkpoint.clock(), key]
        return self._folder / f"{digest(json.dumps(whole, sort_keys=True).encode())}.zip"

    def _write(self, path: Path, document: Any, files: Sequence[str] = ()) -> None:
        with suppress(OSError):
            write_bundle(path, document, files, compress=False)
            self._unchecked += path.stat().st_size

    def _trim(self) -> None:
        """Drop what was used longest ago."""
        entries, self._unchecked = [], 0
        for path in self._folder.glob("*.zip"):
            with suppress(OSError):
                stat = path.stat()
                entries.append((stat.st_mtime, stat.st_size, str(path)))
        total = 0
        for _, size, name in sorted(entries, reverse=True):
            total += size
            if total > self._limit:
                with suppress(OSError):
                    Path(name).unlink()


def can_cache(side: Side) -> bool:
    """Not if code from another repository runs, since that can change with no sign in the checkpoint."""
    checkpoint = side.checkpoint
    maps = [checkpoint.read(path.name).get("auto_map") for path in checkpoint.folder.glob("*config.json")]
    return not (side.trust_remote_code and "--" in json.dumps(maps))


@cache
def _fingerprint(command: tuple[str, ...], variables: str) -> str:
    done = subprocess.run(command, env=json.loads(variables), capture_output=True, text=True, check=False)
    if done.returncode:
        raise EngineError(f"{command[0]} cannot run a worker: {done.stderr[-500:]}")
    return done.stdout


def forget_fingerprints() -> None:
    _fingerprint.cache_clear()


def _size_limit() -> float:
    given = os.environ.get("VLLM_PARITY_CACHE_GB") or DEFAULT_GIGABYTES
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise InputError(f"VLLM_PARITY_CACHE_GB is {given!r}. Set it to a number of gigabytes, such as 2.")
