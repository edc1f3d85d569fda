"""The files that a check reads, and waiting for one of them to change."""

from __future__ import annotations

import json
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import watchfiles

from harness.cases.files.case_files import media_files
from harness.cases.files.selection import Selection
from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.model_files import loadable_files
from harness.checkpoints.stamps import Stamps, named_paths, stamp
from harness.core.errors import EngineError, InputError
from harness.core.options import Options
from harness.engines.local.engine import LocalEngine
from harness.engines.registry import engine_named
from harness.engines.server.serve_option import deployment_of
from harness.kinds.rollouts.files import read_rollouts
from harness.runtime.process import worker_command, worker_variables

QUIET_SECONDS = 1.0
"""A checkpoint is written as several files. And Python takes two edits within one second for the same."""
SECONDS_BETWEEN_LOOKS = 5
"""For a network file system, which does not tell of another machine's writes."""


class Watched:
    def __init__(self, options: Options, outputs: Sequence[Path]) -> None:
        self._options, self._outputs = options, outputs
        self._find()

    def look(self) -> Stamps:
        """Less what this command writes, which would set off check after check."""
        ours = {stamp(str(path)) for path in (*self._outputs, "/dev/stdout", "/dev/stderr")}
        found = {path: stamp(path) for path in self._walk() if not path.endswith("/")}
        return {path: value for path, value in found.items() if value and value not in ours}

    def wait(self, before: Stamps) -> list[str]:
        """The files that differ from `before`, once some do and they have stopped changing."""
        self._find()
        changed: set[str] = set()
        while (now := self.look()) == before:
            folders = {path for path in self._walk() if path.endswith("/")}
            with suppress(FileNotFoundError):
                changes = watchfiles.watch(
                    *folders,
                    recursive=False,
                    watch_filter=None,
                    ignore_permission_denied=True,
                    rust_timeout=1000 * SECONDS_BETWEEN_LOOKS,
                    yield_on_timeout=True,
                )
                next(changes)
        while now != before:
            changed |= {path for path, _ in now.items() ^ before.items()}
            time.sleep(QUIET_SECONDS)
            before, now = now, self.look()
        return sorted(changed)

    def _find(self) -> None:
        options = self._options
        self._checkpoints = _paths([options.model, options.candidate_model, *options.adapters])
        with suppress(InputError):
            self._checkpoints += _paths([options.serve and deployment_of(options).model])
        for folder in list(self._checkpoints):
            with suppress(InputError):
                base = Checkpoint("", folder).read("adapter_config.json").get("base_model_name_or_path")
                self._checkpoints += _paths([base])
        named = list(named_paths([options.engine_args, options.candidate_args, options.processor_args]))
        self._checkpoints += [path for path in named if path.is_dir()]
        self._files = [*_paths(options.files), *(path for path in named if not path.is_dir())]
        if pipe := next((p for p in self._files if p.is_fifo() or p == Path("/dev/stdin")), None):
            raise InputError(f"{pipe} is a pipe, which --watch could read only once. Save it as a file.")
        with suppress(InputError):  # The check shows what is wrong with it.
            self._files += media_files(options.cases) if options.cases else []
            self._files += _rollout_images(Path(options.rollouts).expanduser()) if options.rollouts else []
        self._sources = _sources(options)

    def _walk(self) -> Iterator[str]:
        """The files, and with a slash at their end the folders in which a change to them would show."""
        files = [*self._files, *(file for folder in self._checkpoints for file in loadable_files(folder))]
        yield from (str(file) for file in files if file.is_file())
        for path in (*files, *self._checkpoints, *self._sources):
            for place in {path, Path(os.path.realpath(path))}:
                yield next(f"{folder}/" for folder in place.parents if folder.is_dir())
        yield from (f"{folder}/" for folder in self._checkpoints if folder.is_dir())
        for source in self._sources:
            yield from [str(source)] * source.is_file()
            for folder, inner, names in os.walk(source):
                inner[:] = [name for name in inner if name.isidentifier() and name != "__pycache__"]
                yield f"{folder}/"
                yield from (f"{folder}/{n}" for n in names if n.endswith((".py", ".so")) and n[0] != ".")


def _paths(given: Sequence[object]) -> list[Path]:
    """A name on the Hub is among them, as a folder that is not there."""
    return [Path(one).expanduser().absolute() for one in given if one and isinstance(one, str | Path)]


def _rollout_images(path: Path) -> set[Path]:
    rollouts = read_rollouts(path, {}, lambda _: None, Selection(skips=True))
    sources = (image.source for one in rollouts for image in one.images)
    return {source for source in sources if isinstance(source, Path)}


def _sources(options: Options) -> list[Path]:
    commands, found = {}, set()
    for name in ("hf", options.reference, options.candidate or "vllm"):
        if isinstance(engine := engine_named(str(name)), LocalEngine):
            with suppress(EngineError):  # The check says that it is missing, if it needs it.
                commands[tuple(worker_command(engine.environment, "sources"))] = engine.environment
    for command, environment in commands.items():
        done = subprocess.run(command, env=worker_variables(environment), capture_output=True, check=False)
        if done.returncode:
            raise EngineError(
                f"{command[0]} cannot run a worker: {done.stderr.decode(errors='replace')[-500:]}"
            )
        found.update(json.loads(done.stdout.splitlines()[-1]))
    return [*map(Path, found)]
