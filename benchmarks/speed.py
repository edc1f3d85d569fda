"""Times the standard sweep in each way of running it, and how a check grows with its cases.

python -m benchmarks.speed [--rounds N] [NAME ...]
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
from pathlib import Path
from statistics import median

import click

from benchmarks.speed_scripts import MODEL, SIZE, SWEEP, TOKENS
from harness.engines.process import usable_cores

PYTHON = [sys.executable, "-m"]
FACTORS = [factor for factors in SWEEP for factor in factors]
CHECK = [*PYTHON, "harness", "check", MODEL, "--dtype=float32", f"--max-tokens={TOKENS}"]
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


def sweep(times: int) -> list[str]:
    """Each further copy is at slightly other sizes, so that no cache can stand in for it."""
    factors = [factor * (1 - copy / 100) for copy in range(times) for factor in FACTORS]
    return [*CHECK, "--size-factors=" + ",".join(f"{factor:g}" for factor in factors)]


# Each name has its command, its variables, and the cache that it uses, which is empty at first.
RUNS = {
    "baseline": ([*PYTHON, "benchmarks.speed_scripts", "baseline"], PLAIN, "none"),
    "bare": (
        [*PYTHON, "benchmarks.speed_scripts", "bare"],
        {**PLAIN, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
        "none",
    ),
    "check": (sweep(1), {}, "check"),
    "check-again": (sweep(1), {}, "check"),
    "fixture": ([*PYTEST, "test_fixture"], {}, "fixture"),
    "fixture-again": ([*PYTEST, "test_fixture"], {}, "fixture"),
    "runners": ([*PYTEST, "test_runners"], {}, "runners"),
    "check-ten-times": (sweep(10), {}, "ten"),
}


def measure(command: list[str], variables: dict[str, str]) -> tuple[float, float]:
    """Seconds, and the peak megabytes of the command's own process, without its workers."""
    variables = {**os.environ, **variables}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Or pytest compiles its plugins anew at every start.
    began, peak = time.monotonic(), 0.0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=subprocess.STDOUT)
        with open(os.pidfd_open(process.pid)) as ended:
            # Linux keeps the peak, so it can be read seldom. Frequent reading slows an engine by a twentieth.
            while not select.select([ended], [], [], 0.5)[0]:
                if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    peak = int(found[1]) * 1024 / 1e6
        if process.wait():
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-3000:]}")
    return time.monotonic() - began, peak


def ratio(over: list[float] | None, under: list[float] | None) -> str:
    """The median and range of each round's own ratio, since a machine's speed drifts."""
    if not (over and under):
        return ""
    ratios = [one / other for one, other in zip(over, under, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(RUNS)))
@click.option("--rounds", default=1, type=click.IntRange(1), help="The table gives medians over these.")
def main(names: tuple[str, ...], rounds: int) -> None:
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in names or RUNS}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as caches:
            for name, runs in found.items():
                command, variables, cache = RUNS[name]
                runs.append(measure(command, {**variables, "VLLM_PARITY_CACHE": str(Path(caches, cache))}))
                print(f"{name}: {runs[-1][0]:.1f} s, {runs[-1][1]:.0f} MB", file=sys.stderr, flush=True)
    seconds = {name: [took for took, _ in runs] for name, runs in found.items()}
    print("| run | seconds | baseline over it | it over bare | own memory, MB |\n" + "| --- " * 5 + "|")
    for name, took in seconds.items():
        ratios = ratio(seconds.get("baseline"), took), ratio(took, seconds.get("bare"))
        memory = median(peak for _, peak in found[name])
        print(f"| {name} | {median(took):.0f} | {ratios[0]} | {ratios[1]} | {memory:.0f} |")


if __name__ == "__main__":
    main()
