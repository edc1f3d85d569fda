"""The steps of `make gpu-check`, the most telling first. Each yields its parts as they end."""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import harness
from benchmarks.block_faults import BLOCK_FAULTS
from benchmarks.faults import FAULTS, LLAMA, where_found
from benchmarks.healthy import fresh_cases
from benchmarks.load_faults import LOAD_FAULTS
from benchmarks.models import model_path

ROOT = Path(__file__).parent.parent
HEALTHY = (LLAMA, "tiny mixtral", "tiny qwen2-vl", "SmolLM2")
RUNS_EACH = 3
MODES = {"eager": True, "compiled": False}
IN_16_BITS = (
    "layers.3.self_attn.v_proj.weight x 1.01",
    "two experts swapped",
    "an MLP x 1.01 in decode steps",
)
IN_FLOAT32 = ("one weight matrix x 1.01", "window off by one", "a vision bias lost", "one token short")
UNDER_LOAD = "a preempted request resumes wrongly (vllm-gaudi 524)"
LARGE = "8 billion random parameters"

Part = dict[str, Any]
Step = Callable[[Path], Iterator[Part]]


def steps(short: bool) -> dict[str, Step]:
    """`short` has one part of each kind, and no large model."""
    some = slice(1 if short else None)
    found: dict[str, Step] = {"core tests": partial(core_tests, short)}
    for dtype in ("bfloat16", "float32", "float16")[some]:
        for mode, eager in MODES.items():
            runs = [(name, run) for name in HEALTHY for run in range(RUNS_EACH)][some]
            found[f"healthy, {dtype}, {mode}"] = partial(healthy, runs, dtype, eager)
    for dtype, names in (("bfloat16", IN_16_BITS), ("float16", IN_16_BITS), ("float32", IN_FLOAT32))[some]:
        for mode, eager in MODES.items():
            found[f"faults, {dtype}, {mode}"] = partial(faults, names[some], dtype, eager)
    found["text survey"] = partial(survey, ["llama", "--no-variants"] if short else [])
    found["load"] = partial(load, short)
    found |= {} if short else {LARGE: large}
    return found | {"--keep-warm": keep_warm, "--repro": repro}


def core_tests(short: bool, folder: Path) -> Iterator[Part]:
    results = folder / "core.json"
    chosen = ["core_model and not extended", "-k", "whisper or tiny_vision"] if short else ["core_model"]
    part = run_module("pytest", "-q", "-m", *chosen, f"--parity-json={results}")
    checks = json.loads(results.read_bytes())["results"] if results.exists() else []
    yield {**part, "results": [*map(brief, checks)]}


def healthy(runs: Sequence[tuple[str, int]], dtype: str, eager: bool, folder: Path) -> Iterator[Part]:
    for name, run in runs:
        cases = fresh_cases(name, random.Random(f"{name} {run}"))
        options = {"dtype": dtype, "engine_args": {"enforce_eager": eager}, **cases}
        result = harness.check(model_path(name, folder), **options)
        yield outcome(f"{name}, run {run + 1}", result, bool(result) and is_in_mode(result, eager))


def faults(names: Sequence[str], dtype: str, eager: bool, folder: Path) -> Iterator[Part]:
    """A hook runs only in eager mode."""
    by_name = {fault.name: fault for fault in (*FAULTS, *BLOCK_FAULTS)}
    for fault in (by_name[name] for name in names if eager or not by_name[name].patch):
        arguments = {} if fault.patch else {"engine_args": {"enforce_eager": eager}}
        result = fault.check(folder, dtype, **arguments)
        is_caught = result.stage == fault.stage and where_found(result) in (fault.where, None)
        yield outcome(fault.name, result, is_caught and is_in_mode(result, eager))


def survey(only: list[str], folder: Path) -> Iterator[Part]:
    saved = folder / "survey.json"
    part = run_module("harness", "survey", *only, "--kind=text", "--known=default", f"--json={saved}")
    yield {**part, "survey": json.loads(saved.read_bytes()) if saved.exists() else None}


def load(short: bool, folder: Path) -> Iterator[Part]:
    for name, dtype in ((LLAMA, "float32"), ("SmolLM2", "bfloat16"))[: 1 if short else None]:
        result = harness.check(model_path(name, folder), suite="load", dtype=dtype)
        yield outcome(
            f"{name}, {dtype}", result, bool(result and result.coverage and result.coverage.preemptions)
        )
    if not short:
        result = next(fault for fault in LOAD_FAULTS if fault.name == UNDER_LOAD).check(folder)
        yield outcome(UNDER_LOAD, result, result.stage == "model")


def large(folder: Path) -> Iterator[Part]:
    yield run_module("benchmarks.large", str(folder / "large"), "--layers=39")


def keep_warm(folder: Path) -> Iterator[Part]:
    """In a cache of its own, so that it ends no launcher of the user's."""
    command = partial(run_module, "harness", VLLM_PARITY_CACHE=str(folder / "cache"))
    check = partial(command, "check", model_path(LLAMA, folder), "--keep-warm")
    try:
        yield {**check(), "name": "the first check"}
        again = check()
        is_warm = "Importing" not in again["output"]
        yield {**again, "name": "the second, with no import", "passed": again["passed"] and is_warm}
    finally:
        command("warm", "stop")


def repro(folder: Path) -> Iterator[Part]:
    wrong = {"hf_overrides": {"rms_norm_eps": 0.01}}
    result = harness.check(
        model_path(LLAMA, folder), dtype="float32", engine_args=wrong, repro=folder / "shown.py"
    )
    yield outcome("a wrong epsilon", result, bool(result.reduced and result.reduced.script))


def run_module(*words: str, **variables: str) -> Part:
    done = subprocess.run(
        [sys.executable, "-m", *words],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    return {"name": " ".join(words), "passed": not done.returncode, "output": done.stdout + done.stderr}


def is_in_mode(result: Any, eager: bool) -> bool:
    """A check that was meant to be compiled, and was not, has not passed."""
    return bool(result.candidate) and result.candidate.settings.get("compiled") is not eager


def outcome(name: str, result: Any, passed: bool) -> Part:
    return {"name": name, "passed": passed, "output": str(result), "results": [brief(result.to_json())]}


def brief(result: dict[str, Any]) -> dict[str, Any]:
    """The set-ups and figures, without each token's logprobs."""
    cases = [
        {key: case[key] for key in ("name", "mean_error", "worst_error", "noise")} for case in result["cases"]
    ]
    return {**result, "cases": cases, "findings": result["findings"][:3], "tokens": {}, "pictures": {}}
