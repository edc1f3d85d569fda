"""Runs commands in their order, several at a time, until a budget of time is spent."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SECONDS_TO_END = 20


@dataclass
class Task:
    name: str
    command: list[str]
    log: Path
    alone: bool = False
    """It waits until nothing else runs, and nothing starts beside it."""
    state: str = "not run"
    """Then `running`, and at last `passed`, `failed` or `cut short`."""
    seconds: float = 0


def run(tasks: Sequence[Task], at_once: int, seconds: float) -> Iterator[Task]:
    """Yields each as it ends. `PLACE` gives a command a number below `at_once` that no running one has."""
    waiting, deadline = list(tasks), time.monotonic() + seconds
    running: dict[int, tuple[Task, subprocess.Popen[bytes], float]] = {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            has_room = len(running) < at_once and not any(task.alone for task, *_ in running.values())
            if has_room and (task := next((one for one in waiting if not (one.alone and running)), None)):
                place = min(set(range(at_once)) - running.keys())
                waiting.remove(task)
                running[place] = task, _start(task, place), time.monotonic()
                continue
            time.sleep(0.05)
            for place, (task, process, began) in list(running.items()):
                task.seconds = time.monotonic() - began
                if (code := process.poll()) is not None:
                    task.state = "failed" if code else "passed"
                    del running[place]
                    yield task
    finally:
        _end([process for _, process, _ in running.values()])
        for task, *_ in running.values():
            task.state = "cut short"
    yield from (task for task, *_ in running.values())


def _start(task: Task, place: int) -> subprocess.Popen[bytes]:
    task.state, variables = "running", os.environ | {"PLACE": str(place)}
    with task.log.open("wb") as log:
        return subprocess.Popen(task.command, env=variables, stdout=log, stderr=log, start_new_session=True)


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    """With what they started. They get a while to clear up."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        deadline = time.monotonic() + SECONDS_TO_END
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
