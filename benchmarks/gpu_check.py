"""What the first person with a GPU runs. It checks each feature, and writes one file to send to us.

python -m benchmarks.gpu_check [--minutes N] [--jobs N] [--match TEXT] [--short] [--out FILE]

The file is written again after each step. Exits with 1 if a step failed, and otherwise with 3 if one did not
fit into the time.
"""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import click

import harness
from benchmarks import side_by_side
from benchmarks.gpu_steps import LARGE, steps
from benchmarks.side_by_side import Task
from harness import doctor
from harness.core.system.files import write_json
from harness.core.system.signals import end_as_ctrl_c
from harness.report.saving import check_writable
from harness.runtime.devices import has_nvidia_gpu, visible_gpus
from harness.runtime.share import take_share, usable_cores

CORES_EACH, BYTES_EACH = 3, 8 << 30
ROOM_FOR_LARGE = 70 << 30
"""On a smaller GPU, the large model runs with nothing beside it."""


def run_step(name: str, folder: Path, short: bool, jobs: int) -> int:
    """In a process of its own. Each part is saved as it ends, so a step that is cut short keeps those."""
    take_share(int(os.environ["PLACE"]), jobs)
    parts: list[dict[str, Any]] = []
    began = time.monotonic()
    with closing(steps(short)[name](folder)) as coming:  # type: ignore[type-var]
        for part in coming:
            parts.append({**part, "ended_after": round(time.monotonic() - began)})
            write_json(folder / "parts.json", parts)
    return int(not (parts and all(part["passed"] for part in parts)))


def entry(task: Task) -> dict[str, Any]:
    """A step with a part that failed has failed, however it ended."""
    saved = task.log.with_name("parts.json")
    parts = json.loads(saved.read_bytes()) if saved.exists() else []
    state = task.state if all(part["passed"] for part in parts) else "failed"
    log = task.log.read_text(errors="replace")[-4000:] if task.log.exists() and state != "passed" else ""
    return {"name": task.name, "state": state, "seconds": round(task.seconds), "parts": parts, "log": log}


def run_all(tasks: list[Task], jobs: int, seconds: float, out: Path, about: dict[str, Any]) -> int:
    def save() -> Counter[str]:
        entries = [*map(entry, tasks)]
        write_json(out, {**about, "steps": entries})
        return Counter(one["state"] for one in entries)

    save()
    try:
        with closing(side_by_side.run(tasks, jobs, seconds)) as ending:  # type: ignore[type-var]
            for task in ending:
                print(f"{entry(task)['state']:10} {task.name} ({task.seconds:.0f} s)", flush=True)
                save()
    finally:
        states = save()
    for task in (task for task in tasks if task.state == "not run"):
        print(f"{task.state:10} {task.name}")
    print(f"Of {len(tasks)} steps: {', '.join(f'{count} {state}' for state, count in states.items())}.")
    return 1 if states["failed"] else 0 if states["passed"] == len(tasks) else 3


@click.command(help=__doc__)
@click.option("--minutes", type=click.FloatRange(0, min_open=True), default=60, show_default=True)
@click.option("--jobs", type=click.IntRange(1), help="Steps at a time. Default: by the cores and the GPUs.")
@click.option("--match", default="", help="A regular expression for the names of steps.")
@click.option("--short", is_flag=True, help="One check of each kind. It also runs on a CPU.")
@click.option("--out", type=Path, default="gpu-check.json")
@click.option("--step", type=(str, Path), hidden=True)
def main(
    minutes: float, jobs: int | None, match: str, short: bool, out: Path, step: tuple[str, Path] | None
) -> None:
    click.get_current_context().with_resource(end_as_ctrl_c())
    if step:
        sys.exit(run_step(*step, short, jobs or 1))
    try:
        if not (names := [name for name in steps(short) if re.search(match, name)]):
            raise click.UsageError(f"--match fits none of the steps: {'; '.join(steps(short))}.")
        if not (has_nvidia_gpu() or short):
            raise click.UsageError("No NVIDIA GPU is visible. See `vllm-parity doctor`, or try --short.")
        check_writable(out, "--out")
    except (harness.InputError, harness.EngineError, re.error) as error:
        raise click.UsageError(str(error)) from error
    sizes = [gpu.total for gpu in visible_gpus()]
    jobs = jobs or max(1, min(usable_cores() // CORES_EACH, sum(sizes) // BYTES_EACH))
    command = [sys.executable, "-m", "benchmarks.gpu_check", f"--jobs={jobs}", *["--short"] * short]
    about = {
        "on_gpu": bool(sizes),
        "short": short,
        "minutes": minutes,
        "jobs": jobs,
        "machine": doctor.report(),
    }
    with tempfile.TemporaryDirectory() as scratch:
        tasks = []
        for number, name in enumerate(names):
            (folder := Path(scratch, str(number))).mkdir()
            alone = name == LARGE and min(sizes) < ROOM_FOR_LARGE
            tasks.append(Task(name, [*command, "--step", name, str(folder)], folder / "log", alone))
        code = run_all(tasks, jobs, 60 * minutes, out, about)
    print(f"Please send us {out}, whatever it says.")
    print("It names this machine's devices, packages and folders, so read it first if those are private.")
    sys.exit(code)


if __name__ == "__main__":
    main()
