"""Keeps engines between tests, and stops those that are in another's way."""

from __future__ import annotations

import atexit
import json
import math
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import psutil

from harness.runtime.devices import gpu_memory, has_nvidia_gpu
from harness.runtime.environments import Environment
from harness.runtime.kept import Kept
from harness.runtime.process import Launcher, OwnLauncher, Worker, worker_variables
from harness.runtime.scratch import scratch_folder
from harness.runtime.warm import WarmLauncher

IDLE_ENGINES = 4
LAUNCHERS = 5
SECONDS_TO_FREE_A_GPU = 15
SET_BY_IMPORTS = ("TORCHINDUCTOR_CACHE_DIR", "KMP_", "CUDA_MODULE_LOADING", "QT_QPA_")
"""Variables that appear when a test's own process imports torch, and are no wish for another engine."""

Footprint = dict[int, int]
"""The bytes that an engine needs on each of this machine's GPUs, by number. With no GPU, 0 is the RAM."""


class Memory(NamedTuple):
    free: int
    total: int


class Tenant(Protocol):
    """What the pool needs to know of a session."""

    loading: bool
    patched: bool

    @property
    def worker(self) -> Worker | Kept | None: ...

    @property
    def footprint(self) -> Footprint: ...

    @property
    def is_current(self) -> bool: ...

    def stop(self) -> None: ...


_T = TypeVar("_T", bound=Tenant)


class Pool:
    def __init__(self) -> None:
        self._idle: list[tuple[str, Any]] = []
        self._leased: list[Tenant] = []
        self._launchers: dict[str, Launcher] = {}
        self._inherited: list[Any] = []
        self._kind: type[OwnLauncher | WarmLauncher] = OwnLauncher

    @contextmanager
    def keeping_warm(self, wanted: bool) -> Iterator[None]:
        """Fork engines from launchers that outlive this process. Each block sees that they are current."""
        if not wanted or self._kind is WarmLauncher:
            yield
            return
        self._kind = WarmLauncher
        try:
            yield
        finally:
            self._kind = OwnLauncher
            for key in [key for key, one in self._launchers.items() if isinstance(one, WarmLauncher)]:
                self._launchers.pop(key).close()

    @contextmanager
    def lease(self, key: str, environment: Environment, fresh: _T) -> Iterator[_T]:
        """An idle engine with the same key whose inputs are unchanged, or else `fresh`. It is not shared."""
        key += _surroundings(environment)
        engine = next((idle for idle_key, idle in self._idle if idle_key == key), fresh)
        if engine is not fresh:
            self._idle.remove((key, engine))
            if not (engine.worker and engine.worker.alive and engine.is_current):
                engine.stop()
                engine = fresh
        self._leased.append(engine)
        try:
            yield engine
        finally:
            self._leased = [other for other in self._leased if other is not engine]
            if engine.patched or engine.worker is None or engine.loading:
                engine.stop()
            else:
                self._idle.append((key, engine))
            while len(self._idle) > IDLE_ENGINES:
                self._idle.pop(0)[1].stop()

    def launcher(self, backend: str, environment: Environment) -> Launcher:
        key = self._kind.__name__ + backend + _surroundings(environment)
        launcher = self._launchers.pop(key, None)
        if launcher and not (launcher.alive and launcher.is_current):
            launcher.close()
            launcher = None
        self._launchers[key] = launcher or self._kind(backend, environment)
        while len(self._launchers) > LAUNCHERS:
            self._launchers.pop(next(iter(self._launchers))).close()
        return self._launchers[key]

    def memory(self) -> list[Memory]:
        """Of each GPU, or else of the RAM."""
        if gpus := gpu_memory():
            return [Memory(*gpu) for gpu in gpus]
        ram = psutil.virtual_memory()
        return [Memory(ram.available, ram.total)]

    def unpromised(self) -> list[Memory]:
        """The same, less what the engines that are loading will take."""
        promised = _sum([engine.footprint for engine in self._leased if engine.loading])
        return [Memory(free - promised[at], total) for at, (free, total) in enumerate(self.memory())]

    def has_room(self, needed: Footprint) -> bool:
        return all(device.free >= needed.get(at, -math.inf) for at, device in enumerate(self.unpromised()))

    def fit_together(self, footprints: Sequence[Footprint]) -> bool:
        needed = _sum(footprints)
        return all(needed[at] < 0.8 * device.total for at, device in enumerate(self.memory()))

    def make_room(self, needed: Footprint) -> None:
        """Stop engines, idle ones first, until what is needed is seen to be free or none is left to stop."""
        for engine in [*(idle for _, idle in self._idle), *self._leased]:
            if self.has_room(needed):
                return
            if engine.worker is None or engine.patched or not (shared := engine.footprint.keys() & needed):
                continue
            before, held, was_loaded = self.memory(), engine.footprint, not engine.loading
            engine.stop()
            # A GPU's driver takes a moment to give a dead process's memory back.
            deadline = time.monotonic() + (SECONDS_TO_FREE_A_GPU if was_loaded and has_nvidia_gpu() else 0)
            expected = {at: min(needed[at], before[at].free + held[at] // 8) for at in shared}
            while time.monotonic() < deadline and any(self.memory()[at].free < expected[at] for at in shared):
                time.sleep(0.1)

    def stop_idle(self) -> None:
        while self._idle:
            self._idle.pop()[1].stop()

    def leave(self, python: Path) -> None:
        """Stop the idle engines and the launchers that run under this Python."""
        mark = json.dumps(str(python))
        for key, engine in [one for one in self._idle if mark in one[0]]:
            self._idle.remove((key, engine))
            engine.stop()
        for key in [key for key in self._launchers if mark in key]:
            self._launchers.pop(key).close()

    def disown(self) -> None:
        """In a forked child. The parent's engines are not the child's to use, change or stop."""
        self._inherited = [self._inherited, self._idle, self._launchers]  # Dropped, they would warn.
        self._idle, self._leased, self._launchers = [], [], {}

    def close(self) -> None:
        self.stop_idle()
        for engine in self._leased:
            engine.stop()
        while self._launchers:
            self._launchers.popitem()[1].close()


def _sum(footprints: Sequence[Footprint]) -> Counter[int]:
    return sum(map(Counter, footprints), Counter())


def _surroundings(environment: Environment) -> str:
    """vLLM reads its environment variables once, so a test that sets one needs a process of its own."""
    variables = worker_variables(environment)
    telling = {name: value for name, value in variables.items() if not name.startswith(SET_BY_IMPORTS)}
    # OpenCV, which Transformers imports, adds a folder of its own.
    libraries = telling.get("LD_LIBRARY_PATH", "").split(":")
    telling["LD_LIBRARY_PATH"] = ":".join(path for path in libraries if path and "/cv2/" not in path)
    return json.dumps([str(environment.python), os.getcwd(), telling], sort_keys=True)


@cache
def shared_pool() -> Pool:
    scratch_folder()  # First, so that it is removed after the workers that write to it have ended.
    pool = Pool()
    atexit.register(pool.close)
    # vLLM's tests fork. A child could not stop an idle engine of ours to make room on a GPU.
    os.register_at_fork(
        before=lambda: pool.stop_idle() if has_nvidia_gpu() else None, after_in_child=pool.disown
    )
    return pool
