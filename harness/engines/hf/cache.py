"""Keeps what Transformers computed as a reference, so that a second run need not load it."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.checkpoints.stamps import first_change
from harness.core.capture import Capture
from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.result import Setup
from harness.core.system.files import cache_folder, digest, private_folder, write_atomic
from harness.core.trace import Target
from harness.engines.base import Session, Side, Traces
from harness.engines.bundle import Damaged, portable, read_bundle, restore, write_bundle
from harness.engines.hf.manifests import Manifest
from harness.engines.local.capacity import Capacity
from harness.engines.local.engine import LocalSession
from harness.engines.local.inputs import Inputs, side_stamps
from harness.runtime.devices import all_gpus
from harness.runtime.pool import SET_BY_IMPORTS, Footprint
from harness.runtime.process import launcher_variables
from harness.runtime.warm import is_handed_on

DEFAULT_GIGABYTES = 2.0
ABOUT_PLACE = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "TMPDIR", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
"""Variables that differ between the processes of one run, and say only where the reference runs."""


class CachedSession(Session):
    """Asks `live` only for what is not on disk. A cache that cannot be read or written is passed over."""

    def __init__(self, live: LocalSession, pending: Path) -> None:
        """New entries wait in the folder `pending` until `commit`."""
        super().__init__(live.side)
        self._live, self.incidents = live, live.incidents
        self._folder = cache_folder() / "references"
        self._limit = _size_limit()
        self._pending, self._pending_bytes = pending, 0
        self._used = Inputs(self.side)
        """What the entries that it reads rest on."""

    def changed_input(self) -> str | None:
        return self._live.changed_input() or self._used.changed(self.side)

    def commit(self) -> None:
        """Keep the new entries, if nothing that they rest on has changed during the run."""
        if (entries := list(self._pending.iterdir())) and self._may_store():
            with suppress(OSError):
                for entry in entries:
                    write_atomic(self._folder / entry.name, entry.read_bytes())
            self._trim()

    @property
    def footprint(self) -> Footprint:
        return self._live.footprint

    def prepare(self, jobs: Sequence[Job]) -> None:
        if self._unseen(jobs):
            self._live.prepare(jobs)

    def look_ahead(self, jobs: Sequence[Job]) -> None:
        self._live.look_ahead(self._unseen(jobs))

    def _unseen(self, jobs: Sequence[Job]) -> list[Job]:
        """Whether the tokens will be the same is not known yet. For a case that was seen, it is likely."""
        return [job for job in jobs if not self._path("seen", job.request.key()).exists()]

    def setup(self) -> Setup:
        path = self._path("setup", [adapter.name for adapter in self.side.checkpoint.adapters])
        with suppress(OSError, Damaged):
            return replace(Setup(**self._read(path, None)), model=self.side.checkpoint.name)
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

    def blocks(self, jobs: Sequence[Job], **how: Any) -> list[dict[str, Any]]:
        return self._live.blocks(jobs, **how)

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
                trace = restore(self._read(paths[job.index], spool), spool)
            except (OSError, Damaged):
                missing.append(job)
                continue
            with suppress(OSError):
                paths[job.index].touch()
            yield job, trace
        if not missing:
            return
        computed = []
        for job, trace in compute(missing):
            computed.append((job, trace))
            yield job, trace
        # Only now has the worker told all that it read for them.
        for job, trace in computed:
            if trace.ran:
                self._write(paths[job.index], portable(trace), trace.pixels or [])
            self._write(self._path("seen", job.request.key()), None)

    @cached_property
    def _variables(self) -> dict[str, str]:
        return launcher_variables(self._live.engine.backend, self._live.engine.environment)

    @cached_property
    def _manifest(self) -> Manifest:
        engine, checkpoint = self._live.engine, self.side.checkpoint
        arguments = {**engine.load_arguments(self.side, Capacity()), "folder": checkpoint.identity}
        arguments["adapters"] = [adapter.identity for adapter in checkpoint.adapters]
        imports = [os.path.abspath(path) for path in self._variables["PYTHONPATH"].split(os.pathsep)[1:]]
        gpus = [gpu.name for gpu in all_gpus()]
        place = [str(engine.environment.python), __file__, imports, platform.machine(), gpus]
        key = digest(json.dumps([arguments, place], sort_keys=True).encode())
        private_folder(self._folder)
        found = Manifest.find(self._folder, key, checkpoint.folder, self._variables)
        self._used.read = found.stamps
        return found

    def _may_store(self) -> bool:
        """Once the manifest lists all that the worker has read. One that crashed could not tell."""
        inputs = self._live.inputs
        if (
            self.incidents
            or first_change(inputs.given | side_stamps(self.side))
            or not private_folder(self._folder)
        ):
            return False
        # The key has the checkpoint's files by their content, wherever they lie.
        read = {path: known for path, known in inputs.read.items() if path not in self.side.checkpoint.stamps}
        names = {n for n in inputs.variables if not (is_handed_on(n) or n.startswith(SET_BY_IMPORTS))}
        with suppress(OSError, ValueError, KeyError):
            return self._manifest.save(read, names.difference(ABOUT_PLACE), self._variables)
        return False

    def _path(self, *key: Any) -> Path:
        whole = [self._manifest.path.name, self.side.checkpoint.clock(), key]
        return self._folder / f"{digest(json.dumps(whole, sort_keys=True).encode())}.zip"

    def _read(self, path: Path, spool: Path | None) -> Any:
        return read_bundle(new if (new := self._pending / path.name).exists() else path, spool)

    def _write(self, path: Path, document: Any, files: Sequence[str] = ()) -> None:
        if self._pending_bytes < self._limit:
            with suppress(OSError):
                write_bundle(self._pending / path.name, document, files, compress=False)
                self._pending_bytes += (self._pending / path.name).stat().st_size

    def _trim(self) -> None:
        """Drop what was used longest ago."""
        entries = []
        for path in self._folder.glob("[!.]*.*"):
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


def _size_limit() -> float:
    given = os.environ.get("VLLM_PARITY_CACHE_GB") or DEFAULT_GIGABYTES
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise InputError(f"VLLM_PARITY_CACHE_GB is {given!r}. Set it to a number of gigabytes, such as 2.")
