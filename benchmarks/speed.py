"""Times the standard sweep in each way of running it, a re-check, and how a check grows with its cases.

python -m benchmarks.speed [--rounds N] [GROUP ...]
"""

from __future__ import annotations

import json
import os
import re
import select
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click
import psutil

from benchmarks.own_vllm import own_plugin, own_vllm, scale_attention
from benchmarks.speed_scripts import MODEL, SIZE, SWEEP, TOKENS
from harness.runtime.process import ALLOCATOR, backend_module, usable_cores

PYTHON = [sys.executable, "-m"]
COMMAND = [*PYTHON, "harness"]
SCRIPT = [*PYTHON, "benchmarks.speed_scripts"]
FACTORS = [factor for factors in SWEEP for factor in factors]
CHECK = [*COMMAND, "check", MODEL, "--dtype=float32", f"--max-tokens={TOKENS}"]
CHECK += [f"--processor-arg=size={json.dumps(SIZE)}"]
PYTEST = [*PYTHON, "pytest", "-q", "benchmarks/speed_tests.py", "-k"]
# What the engine needs on any machine without a network to report to, for those who start it themselves.
PLAIN = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(usable_cores()),
}
# The floor gets every setting that makes our own vLLM faster.
TUNED = {**PLAIN, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCH_COMPILE_DISABLE": "1"}
TUNED["GLIBC_TUNABLES"] = ALLOCATOR
RATIOS = [
    ("check", "floor"),
    *(("tiny, warm", name) for name in ("tiny floor, imported", "tiny floor, preloaded")),
    *product(
        ("plugin mended, warm", "plugin broken, warm"), ("plugin floor, edited", "plugin floor, imported")
    ),
    ("tiny, cold", "tiny, warm"),
    ("edited, cold", "edited, warm"),
    ("check, warm and cached", "floor, imported"),
    *(("baseline", name) for name in ("check", "check, cached", "check, warm and cached", "fixture")),
    ("700 cases", "70 cases"),
    ("check, ten times", "check"),
]


class Run(NamedTuple):
    seconds: float
    own_megabytes: float = 0
    engine_megabytes: float = 0
    """The peak of the largest process that it started. A warm launcher's engines are not among those."""
    core_seconds: float = 0
    """How long the machine's cores were busy in all. It is the run's own only on a quiet machine."""
    output: str = ""


Runs = Iterator[tuple[str, Run]]


def busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def measure(
    command: list[str], cache: Path, variables: dict[str, str] | None = None, code: int | None = 0
) -> Run:
    """With no `code`, any verdict will do."""
    variables = {**os.environ, **(variables or {}), "VLLM_PARITY_CACHE": str(cache)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Or pytest compiles its plugins anew at every start.
    began, busy, peaks = time.monotonic(), busy_seconds(), {}
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, env=variables, stdout=log, stderr=subprocess.STDOUT)
        with open(os.pidfd_open(process.pid)) as ended:
            # Linux keeps the peak, so it can be read seldom. Frequent reading slows an engine by a twentieth.
            while not select.select([ended], [], [], 1)[0]:
                with suppress(OSError, psutil.Error):
                    for one in (process, *process.children(recursive=True)):
                        if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{one.pid}/status").read_text()):
                            peaks[one.pid] = int(found[1]) * 1024 / 1e6
        seconds, busy = time.monotonic() - began, busy_seconds() - busy
        log.seek(0)
        output = log.read()
    if process.wait() not in ((0, 1) if code is None else (code,)):
        sys.exit(f"{command} did not exit with {code}:\n{output[-3000:]}")
    return Run(seconds, peaks.pop(process.pid, 0), max(peaks.values(), default=0), busy, output)


def size_factors(times: int) -> str:
    """Each further copy is at slightly other sizes, so that no cache can stand in for it."""
    factors = [factor * (1 - copy / 200) for copy in range(times) for factor in FACTORS]
    return "--size-factors=" + ",".join(f"{factor:g}" for factor in factors)


def tiny(family: str, folder: Path) -> str:
    measure([*COMMAND, "tiny", family, str(folder / family)], folder)
    return str(folder / family)


def warm(command: list[str], cache: Path, variables: dict[str, str] | None = None, code: int = 0) -> Run:
    run = measure([*command, "--keep-warm"], cache, variables, code)
    if "Importing" in run.output:
        sys.exit(f"{command} was not warm:\n{run.output}")
    return run


def alone(script: list[str], cache: Path, variables: dict[str, str] | None = None) -> list[Run]:
    """vLLM by itself: whole, less its import, and less its start too."""
    whole = measure([*SCRIPT, *script], cache, {**TUNED, **(variables or {})})
    parts = json.loads(re.findall(r"^floor: (.*)", whole.output, re.MULTILINE)[0])
    return [whole, Run(parts["start"] + parts["generation"]), Run(parts["generation"])]


def recheck(folder: Path) -> Runs:
    """A tiny Llama that has been checked once, beside vLLM alone on the same requests."""
    model, cache = tiny("llama", folder), folder / "cache"
    check, floor = [*COMMAND, "check", model], ["tiny-floor", model, str(folder / "requests.json")]
    measure([*SCRIPT, "tiny-requests", *floor[1:]], cache)
    alone(floor, cache)  # vLLM notes on disk what it learns of a model's class.
    yield "tiny floor, imported", alone(floor, cache)[1]
    # A launcher also imports much that vLLM leaves until it starts. Here vLLM alone is given all of that.
    yield "tiny floor, preloaded", alone([*floor, backend_module("vllm")], cache)[1]
    measure([*check, "--keep-warm"], cache)
    yield "tiny, cold", measure(check, cache)
    yield "tiny, warm", warm(check, cache)
    variables = {"PYTHONPATH": str(plugin := folder / "plugin")}
    own_plugin(plugin, "1")
    measure([*check, "--keep-warm"], cache, variables)
    own_plugin(plugin, "1.05")
    yield "plugin broken, warm", warm(check, cache, variables, code=1)
    own_plugin(plugin, "1.0")
    yield "plugin mended, warm", warm(check, cache, variables)
    own_plugin(plugin, "1.00")
    yield "plugin floor, edited", alone(floor, cache, variables)[1]
    yield "plugin floor, imported", alone(floor, cache, variables)[1]


def checkout(folder: Path) -> Runs:
    """The same after an edit to vLLM's own file, which must be caught."""
    check, source = [*COMMAND, "check", tiny("llama", folder)], own_vllm(folder / "checkout")
    variables, cache = {"PYTHONPATH": str(folder / "checkout")}, folder / "cache"
    measure([*check, "--keep-warm"], cache, variables)
    # Two edits, so that the second run finds nothing of the first in the reference cache or in vLLM's own.
    scale_attention(source, 1.05)
    yield "edited, cold", measure(check, cache, variables, code=1)
    scale_attention(source, 0.95)
    yield "edited, warm", warm(check, cache, variables, code=1)


def sweep(folder: Path) -> Runs:
    check, cache = [*CHECK, size_factors(1)], folder / "cache"
    yield from zip(("floor", "floor, imported", "floor, started"), alone(["floor"], cache), strict=True)
    yield "check", measure(check, cache)
    yield "check, cached", measure(check, cache)
    measure([*COMMAND, "check", tiny("llama", folder), "--keep-warm"], cache)
    yield "check, warm and cached", warm(check, cache)


def baseline(folder: Path) -> Runs:
    yield "baseline", measure([*SCRIPT, "baseline"], folder, PLAIN)


def survey(folder: Path) -> Runs:
    yield "text survey", measure([*COMMAND, "survey", "--kind=text", "--known=default"], folder, code=None)


def growth(folder: Path) -> Runs:
    """On a tiny LLaVA, so that our own share is as large as it gets."""
    check = [*COMMAND, "check", tiny("llava", folder), "--max-tokens=8"]
    yield "70 cases", measure([*check, size_factors(5)], folder / "few")
    yield "700 cases", measure([*check, size_factors(50)], folder / "many")


def ten_times(folder: Path) -> Runs:
    yield "check, ten times", measure([*CHECK, size_factors(10)], folder)


def in_pytest(folder: Path) -> Runs:
    yield "fixture", measure([*PYTEST, "test_fixture"], folder)
    yield "fixture, cached", measure([*PYTEST, "test_fixture"], folder)
    yield "runners", measure([*PYTEST, "test_runners"], folder)


GROUPS: dict[str, Callable[[Path], Runs]] = {
    "recheck": recheck,
    "checkout": checkout,
    "sweep": sweep,
    "baseline": baseline,
    "survey": survey,
    "growth": growth,
    "ten-times": ten_times,
    "pytest": in_pytest,
}


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(list(GROUPS)))
@click.option("--rounds", default=3, type=click.IntRange(1), help="The table gives medians over these.")
def main(groups: tuple[str, ...], rounds: int) -> None:
    found: dict[str, list[Run]] = defaultdict(list)
    for group in (groups or ("recheck", "sweep", "survey")) * rounds:
        with tempfile.TemporaryDirectory() as folder:  # Warm launchers end when their cache folder goes.
            for name, run in GROUPS[group](Path(folder)):
                found[name].append(run)
                print(f"{name}: {run.seconds:.1f} s", file=sys.stderr, flush=True)
    print("| run | seconds | own memory, MB | largest engine, MB | core-seconds |\n" + "| --- " * 5 + "|")
    for name, runs in found.items():
        seconds, *rest = (median(run[at] for run in runs) for at in range(4))
        # A row that is part of another run has only its time.
        print(f"| {name} | {seconds:.1f} | {' | '.join(f'{one:.0f}' if one else '' for one in rest)} |")
    print("\nEach round's own ratio, since a machine's speed drifts: the median, and the range.")
    for over, under in (pair for pair in RATIOS if set(pair) <= found.keys()):
        ratios = [one.seconds / other.seconds for one, other in zip(found[over], found[under], strict=True)]
        print(f"{over} / {under}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
