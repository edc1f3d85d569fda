"""How often a check that samples catches a broken sampler, and how often it raises a false alarm.

python -m benchmarks.sampling [--part faults|healthy] [--seed N]
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
from benchmarks.detection import row
from benchmarks.healthy import FORMS, READERS, TOPICS
from benchmarks.models import model_path
from benchmarks.patches import change_sampling

DTYPES = ("float32", "bfloat16")
IGNORED = {"temperature": (0.7, 1.0), "top_p": (0.9, 1.0), "top_k": (10, 0), "repetition_penalty": (1.1, 1.0)}
"""For each setting, the value that is asked for and the one that the broken vLLM uses."""
RUNS = {"SmolLM2": 4, "tiny llama": 18, "tiny qwen3": 15, "tiny gemma2": 20}
"""In each dtype. Those on tiny Gemma 2 have processed logprobs."""
CHOICES: dict[str, list[Any]] = {
    "temperature": [0.05, 0.2, 0.6, 0.7, 1.0, 1.0, 1.5],
    "top_p": [None, None, 0.3, 0.8, 0.95],
    "top_k": [None, None, None, 2, 20, 50],
    "min_p": [None, None, None, 0.05],
    "repetition_penalty": [None, None, None, 1.05, 1.3],
    "presence_penalty": [None, None, None, 0.5],
    "seed": [None, None, 42],
}


def write_cases(path: Path, choose: random.Random, count: int, settings: dict[str, Any]) -> Path:
    prompts = (
        choose.choice(FORMS).format(choose.choice(TOPICS), choose.choice(READERS)) for _ in range(count)
    )
    path.write_text("\n".join(json.dumps({"prompt": prompt, **settings}) for prompt in prompts))
    return path


def run_faults(folder: Path, seed: int) -> Iterator[str]:
    row("ignored", "dtype", "stage", "finding")
    row(*["---"] * 4)
    model = model_path("SmolLM2", folder)
    for dtype in DTYPES:
        with harness.VllmRunner(model, dtype=dtype) as engine:
            engine.apply_model(change_sampling(**{name: used for name, (_, used) in IGNORED.items()}))
            for name, (asked, _) in IGNORED.items():
                cases = write_cases(
                    folder / "cases.jsonl", random.Random(seed), 12, {"temperature": 1.0, name: asked}
                )
                result = harness.check(model, candidate=engine, cases=cases, seed=seed, no_cache=True)
                row(
                    f"{name} {asked}",
                    dtype,
                    result.stage,
                    result.findings[0].message if result.findings else "-",
                )
                if result.stage != "sampling":
                    yield f"An ignored {name} was not caught in {dtype}: {result}"


def run_healthy(folder: Path, seed: int) -> Iterator[str]:
    row("model", "dtype", "verdicts")
    row(*["---"] * 3)
    for name, runs in RUNS.items():
        for dtype in DTYPES:
            choose, verdicts = random.Random(f"{seed} {name} {dtype}"), Counter[str]()
            mode = {"logprobs_mode": "processed_logprobs"} if name == "tiny gemma2" else {}
            for _ in range(runs):
                settings = {key: choose.choice(values) for key, values in CHOICES.items()}
                count = choose.choice([4, 8] if name == "SmolLM2" else [2, 4, 12, 12, 40])
                cases = write_cases(folder / "cases.jsonl", choose, count, settings)
                result = harness.check(
                    model_path(name, folder), cases=cases, dtype=dtype, engine_args=mode, no_cache=True
                )
                verdicts[result.verdict] += 1
                if result.verdict == "different" or not result.figures:
                    yield f"{name} with {settings}: {result}"
            row(name, dtype, dict(verdicts))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["faults", "healthy"])
    parser.add_argument("--seed", type=int, default=1)
    arguments, shortfalls = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        for part, run in (("faults", run_faults), ("healthy", run_healthy)):
            for shortfall in run(Path(folder), arguments.seed) if arguments.part in (None, part) else ():
                print(shortfall, file=sys.stderr, flush=True)
                shortfalls += 1
    return int(bool(shortfalls))


if __name__ == "__main__":
    sys.exit(main())
