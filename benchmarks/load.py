"""`--suite load` on engines with no fault in them, each run with other traffic.

python -m benchmarks.load [--seed N] [--runs N] [--match TEXT] [--save DIR | --rejudge DIR]

Each model runs in each set-up. The first run has its whole context, and the others 1,100 tokens.
"""

from __future__ import annotations

import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click

import harness
from benchmarks.detection import row
from benchmarks.evidence import Store
from benchmarks.load_faults import NGRAM, mend_drafts
from benchmarks.models import model_path

MODELS = ("llama", "qwen3", "mistral", "gemma2", "phi3", "olmo2", "gpt2", "qwen3-moe", "mixtral", "llava")
SET_UPS: dict[str, tuple[str, dict[str, Any]]] = {
    "float32": ("float32", {}),
    "float32, 64 tokens a step": ("float32", {"max_num_batched_tokens": 64, "max_num_seqs": 48}),
    "float32, drafts": ("float32", {"speculative_config": NGRAM}),
    "bfloat16": ("bfloat16", {}),
}
SHORT = 1100


def results(model: str, set_up: str, seeds: range, store: Store) -> list[Any]:
    dtype, arguments = SET_UPS[set_up]
    found = []
    for some, limit in ((seeds[:1], {}), (seeds[1:], {"max_model_len": SHORT})):
        with ExitStack() as stack:
            options: dict[str, Any] = {"dtype": dtype, "engine_args": arguments | limit}
            if "speculative_config" in arguments and some and not store.rejudges:
                engine = stack.enter_context(harness.VllmRunner(model, dtype=dtype, **arguments, **limit))
                engine.apply_model(mend_drafts)
                options = {"candidate": engine}
            for seed in some:
                check = partial(_check, model, {"suite": "load", "seed": seed, "no_cache": True, **options})
                found.append(store.result(f"load {Path(model).name} {set_up} {seed}", check))
    return found


def _check(model: str, options: dict[str, Any], run: Any) -> Any:
    return run(model, **options)


@click.command(help=__doc__)
@click.option("--seed", default=1)
@click.option("--runs", default=5)
@click.option("--match", default="")
@click.option("--save", type=Path)
@click.option("--rejudge", type=Path)
def main(seed: int, runs: int, match: str, save: Path | None, rejudge: Path | None) -> None:
    store, totals = Store(save or rejudge, rejudges=bool(rejudge)), Counter[str]()
    row("model", "set-up", "verdicts", "preemptions", "accepted drafts", "seconds")
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, set_up) in enumerate((name, set_up) for name in MODELS for set_up in SET_UPS):
            if not re.search(match, f"{name} {set_up}"):
                continue
            began, first = time.monotonic(), 10_000 * seed + 100 * number
            found = results(
                model_path(f"tiny {name}", Path(folder)), set_up, range(first, first + runs), store
            )
            totals.update(verdicts := Counter(result.verdict for result in found))
            counts = [
                sum(getattr(result.coverage, count) or 0 for result in found if result.coverage)
                for count in ("preemptions", "accepted_drafts")
            ]
            row(name, set_up, dict(verdicts), *counts, round(time.monotonic() - began))
            print(
                *(result for result in found if not result), sep="\n", end="\n" * (not all(found)), flush=True
            )
    print(f"In all: {dict(totals)}")
    sys.exit(bool(totals["different"]))


if __name__ == "__main__":
    main()
