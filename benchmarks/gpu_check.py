"""What the first person with a GPU runs: the core tests, some faults and some healthy runs, in one file.

python -m benchmarks.gpu_check [--short] [--out FILE]

The file is written again after each step, so a run that is cut short still has something to send.
"""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import harness
from benchmarks.faults import FAULTS, Fault, where_found
from benchmarks.healthy import fresh_cases
from benchmarks.models import model_path
from harness import doctor
from harness.core.system.files import write_json
from harness.report.saving import check_writable
from harness.runtime.devices import has_nvidia_gpu

IN_CHECKPOINT = ("one weight matrix x 1.01", "window off by one", "a vision bias lost")
"""Faults that a compiled model has too. The others are hooks, which run only in eager mode."""
IN_ENGINE = (
    "an MLP x 1.1 behind an image",
    "embeddings x 1.02",
    "prompt's last token lost",
    "one token short",
)
HEALTHY = (
    ("tiny llama", "float32"),
    ("SmolLM2", "bfloat16"),
    ("tiny qwen2-vl", "float16"),
    ("tiny mixtral", "float32"),
)
RUNS_EACH = 3
MODES = {"eager": True, "compiled": False}

Step = tuple[str, Callable[[], dict[str, Any]]]


def steps(short: bool, folder: Path) -> Iterator[Step]:
    yield "core tests", partial(core_tests, folder, "whisper or tiny_vision" if short else "")
    some = slice(1 if short else None)
    faults = {fault.name: fault for fault in FAULTS}
    for mode, eager in MODES.items():
        for name in (*IN_CHECKPOINT[some], *(IN_ENGINE[some] if eager else ())):
            yield f"fault: {name}, {mode}", partial(run_fault, faults[name], folder, eager)
        for name, dtype in HEALTHY[some]:
            for run in range(1 if short else RUNS_EACH):
                check = partial(run_healthy, name, dtype, folder, eager, random.Random(f"{name} {run}"))
                yield f"healthy: {name}, {dtype}, {mode}, run {run + 1}", check


def core_tests(folder: Path, only: str) -> dict[str, Any]:
    results = folder / "core.json"
    marks = "core_model and not extended" if only else "core_model"
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, "-k", only, f"--parity-json={results}"]
    done = subprocess.run(
        command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, check=False
    )
    checks = json.loads(results.read_bytes())["results"] if results.exists() else []
    return {
        "passed": not done.returncode,
        "output": done.stdout + done.stderr,
        "results": [*map(brief, checks)],
    }


def run_fault(fault: Fault, folder: Path, eager: bool) -> dict[str, Any]:
    arguments = {} if fault.patch else {"engine_args": {"enforce_eager": eager}}
    result = fault.check(folder, explain=fault.stage == "model", **arguments)
    is_caught = result.stage == fault.stage and where_found(result) in (fault.where, None)
    return outcome(result, is_caught, eager)


def run_healthy(name: str, dtype: str, folder: Path, eager: bool, choose: random.Random) -> dict[str, Any]:
    options = {"dtype": dtype, "engine_args": {"enforce_eager": eager}, **fresh_cases(name, choose)}
    result = harness.check(model_path(name, folder), **options)
    return outcome(result, bool(result), eager)


def outcome(result: Any, is_right: bool, eager: bool) -> dict[str, Any]:
    """A step that was meant to be compiled, and was not, has not passed."""
    in_mode = bool(result.candidate) and result.candidate.settings.get("compiled") is not eager
    return {"passed": is_right and in_mode, "output": str(result), "results": [brief(result.to_json())]}


def brief(result: dict[str, Any]) -> dict[str, Any]:
    """The set-ups and figures, without each token's logprobs."""
    cases = [
        {key: case[key] for key in ("name", "mean_error", "worst_error", "noise")} for case in result["cases"]
    ]
    return {**result, "cases": cases, "findings": result["findings"][:3], "tokens": {}, "pictures": {}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="one step of each kind; it also runs on a CPU")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), metavar="FILE")
    arguments = parser.parse_args()
    try:
        if not (has_nvidia_gpu() or arguments.short):
            parser.error("no NVIDIA GPU is visible. See `vllm-parity doctor`, or try the CPU with --short")
        check_writable(arguments.out, "--out")
    except (harness.InputError, harness.EngineError) as error:
        parser.error(str(error))
    report: dict[str, Any] = {"on_gpu": has_nvidia_gpu(), "short": arguments.short, "finished": False}
    report |= {"machine": doctor.report(), "steps": []}
    write_json(arguments.out, report)
    with tempfile.TemporaryDirectory() as folder:
        for name, step in steps(arguments.short, Path(folder)):
            began = time.monotonic()
            try:
                found = step()
            except Exception:
                found = {"passed": False, "output": traceback.format_exc()}
            seconds = round(time.monotonic() - began)
            report["steps"].append({"name": name, "seconds": seconds, **found})
            write_json(arguments.out, report)
            print(f"{'ok    ' if found['passed'] else 'FAILED'} {name} ({seconds} s)", flush=True)
    write_json(arguments.out, {**report, "finished": True})
    failed = sum(not step["passed"] for step in report["steps"])
    print(f"{failed} of {len(report['steps'])} steps failed. Either way, please send us {arguments.out}.")
    print("It names this machine's devices, packages and folders, so read it first if those are private.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
