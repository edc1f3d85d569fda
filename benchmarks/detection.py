"""How many faults the verdict catches and places, and how often it raises a false alarm.

python -m benchmarks.detection [--part faults|load|healthy] [--dtype DTYPE] [--match TEXT] [--seed N]
                               [--save DIR | --rejudge DIR] [--repro]

--repro also shrinks each fault that a local vLLM shows, and gives the medians of what is left.
--save keeps each run's evidence. --rejudge gives that to today's judge, in seconds and with no engine. It
covers the stage and the verdict. Locations need engines, and so does a change to how pixels are compared.
"""

from __future__ import annotations

import argparse
import math
import re
import statistics
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import harness
from benchmarks.block_faults import BLOCK_FAULTS
from benchmarks.evidence import Store
from benchmarks.faults import FAULTS, Fault, where_found
from benchmarks.healthy import healthy_results
from benchmarks.hidden_faults import HIDDEN_FAULTS
from benchmarks.load_faults import LOAD_FAULTS
from benchmarks.lora_faults import LORA_FAULTS
from benchmarks.pooling_faults import POOLING_FAULTS
from benchmarks.server_faults import SERVER_FAULTS
from benchmarks.triggers import fewest_tokens
from benchmarks.video_faults import VIDEO_FAULTS

EVERY_FAULT = (*FAULTS, *HIDDEN_FAULTS, *LORA_FAULTS, *POOLING_FAULTS, *VIDEO_FAULTS, *BLOCK_FAULTS)
OTHER_RULES = ("top 5", "worst 0.06", "mean 0.1")
CLEAR_OF_NOISE = 1.5
CASE_CLEAR_OF_NOISE = 3


def other_rules(result: Any) -> dict[str, bool]:
    """Whether each rule would report a difference, on the very logprobs that our verdict saw."""
    if result.pooling:  # Those rules are about logprobs.
        return dict.fromkeys(OTHER_RULES, False)
    figures = result.figures
    found = [
        top_5_fails(result),
        bool(figures and figures.worst > 0.06),
        bool(figures and figures.mean > 0.1),
    ]
    return dict(zip(OTHER_RULES, found, strict=True))


def top_5_fails(result: Any) -> bool:
    """Until the outputs part, the reference's best tokens are those that it would have generated."""
    sides: list[list[Any]] = [[], []]
    for case in (case for case in result.cases if case.token_ids):
        ours, theirs = (
            [dict(list(row.items())[:5]) for row in top.rows()]
            for top in (case.reference_top, case.candidate_top)
        )
        sides[0].append(([next(iter(row)) for row in ours], "", ours))
        sides[1].append((case.token_ids, "", theirs))
    try:
        with warnings.catch_warnings(action="ignore"):
            harness.check_logprobs_close(
                outputs_0_lst=sides[0], outputs_1_lst=sides[1], name_0="hf", name_1="vllm"
            )
    except AssertionError:
        return True
    return False


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_faults(
    faults: list[Fault], dtype: str, models: Path, store: Store, shrinks: bool = False
) -> Iterator[str]:
    """Prints a table, and yields what falls short of the project's claims."""
    print(f"\n## Faults in {dtype}\n")
    row(
        "fault",
        "model",
        "expected",
        "found",
        "placed at",
        "mean error",
        "over noise",
        "worst case",
        *OTHER_RULES,
    )
    row(*["---"] * 11)
    counts: Counter[str] = Counter()
    shrunk: list[tuple[Fault, Any]] = []
    for fault in faults:
        explain = dtype == "float32" and fault.stage != fault.where and not store.rejudges
        check = partial(fault.check, models, dtype, explain=explain)
        if is_shrunk := shrinks and fault not in (*SERVER_FAULTS, *POOLING_FAULTS):
            check = partial(check, repro=models / "shown.py")
        result = store.result(f"fault {fault.name} {fault.model} {dtype}", check)
        shrunk += [(fault, result)] * (is_shrunk and result.verdict == "different")
        if result.figures is None or (result.verdict == "error" and dtype == "float32"):
            yield f"{fault.name} in {dtype}: {result}"
            continue
        ratio = result.figures.mean / (result.allowance.noise or float("nan"))
        others, place = other_rules(result), where_found(result)
        caught = result.stage == fault.stage
        by_case = max((case.mean_error or 0) / (case.noise or math.inf) for case in result.cases)
        is_clear = (ratio >= CLEAR_OF_NOISE or by_case >= CASE_CLEAR_OF_NOISE) and result.verdict != "error"
        required = dtype == "float32" or fault.stage != "model" or is_clear or "x 1.01" in fault.name
        counts.update([name for name, failed in others.items() if failed])
        counts.update(
            {
                "caught at the right stage": caught,
                "no verdict": result.verdict == "error",
                "required": required,
                "required and caught": required and caught,
            }
        )
        if required and not caught:
            yield f"{fault.name} in {dtype} was not caught at stage {fault.stage}: {result}"
        if explain or (place and fault.stage == "model" and fault.where != "model"):
            counts["placed" if place == fault.where else "placed wrongly" if place else "unsure"] += 1
            if place not in (fault.where, None):
                yield f"{fault.name} was placed at {place}: {result}"
        passed = "missed" if required else "below the noise"
        found = result.stage or ("no verdict" if result.verdict == "error" else passed)
        marks = ("caught" if failed else "-" for failed in others.values())
        row(
            fault.name,
            fault.model,
            fault.where,
            found,
            place or "-",
            f"{result.figures.mean:.2g}",
            f"{ratio:.3g}",
            f"{by_case:.3g}",
            *marks,
        )
    print(f"\nOf {len(faults)}: {dict(counts)}")
    yield from reductions(shrunk) if shrunk else ()


def reductions(shrunk: list[tuple[Fault, Any]]) -> Iterator[str]:
    """The seconds are those of the whole check."""
    print("\n## What --repro leaves\n")
    row("fault", "requests", "tokens", "over those needed", "trials", "seconds", "script")
    row(*["---"] * 7)
    figures = []
    for fault, result in shrunk:
        if not (left := result.reduced):
            row(fault.name, *["-"] * 4, round(result.seconds), result.notes[-1])
            continue
        tokens = left.prompt_tokens + left.output_tokens
        figures.append(
            (
                left.requests,
                tokens,
                round(tokens / fewest_tokens(fault), 2),
                left.trials,
                round(result.seconds),
            )
        )
        row(fault.name, *figures[-1], "written" if left.script else left.reason)
        if left.model == "the whole model" and where_found(left) not in (where_found(result), None):
            yield f"{fault.name} slid to {where_found(left)}"
    row(f"the median of {len(figures)}", *map(statistics.median, zip(*figures, strict=True)), "")


def run_healthy(dtypes: list[str], match: str, seed: int, models: Path, store: Store) -> Iterator[str]:
    print(f"\n## Healthy comparisons, seed {seed}\n")
    row(
        "model",
        "dtype",
        "runs",
        "false alarms",
        "no verdict",
        "most of mean allowed",
        "most of worst allowed",
        *OTHER_RULES,
    )
    row(*["---"] * 10)
    totals: Counter[str] = Counter()
    for name, dtype, results in healthy_results(dtypes, match, seed, models, store):
        alarms = [result for result in results if result.verdict == "different"]
        undecided = [result for result in results if result.verdict == "error"]
        totals.update({"runs": len(results), "false alarms": len(alarms), "no verdict": len(undecided)})
        yield from (f"{name} did not run: {result}" for result in undecided if not result.figures)
        yield from (f"A false alarm on {name}: {result}" for result in alarms)
        judged = [result for result in results if result.figures]
        mean = max((result.figures.mean / result.allowance.mean for result in judged), default=0)
        worst = max((result.figures.worst / result.allowance.worst for result in judged), default=0)
        others = {rule: sum(other_rules(result)[rule] for result in results) for rule in OTHER_RULES}
        totals.update(others)
        counts = len(results), len(alarms), len(undecided)
        row(name, dtype, *counts, f"{mean:.0%}", f"{worst:.0%}", *others.values())
    print(f"\nIn all: {dict(totals)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["faults", "load", "healthy"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--match", default="", help="a regular expression for the names of faults and models")
    parser.add_argument("--seed", type=int, default=1, help="for the healthy runs' prompts and images")
    parser.add_argument("--repro", action="store_true", help="shrink each fault too")
    evidence = parser.add_mutually_exclusive_group()
    evidence.add_argument("--save", type=Path, metavar="DIR", help="keep each run's evidence here")
    evidence.add_argument("--rejudge", type=Path, metavar="DIR", help="judge what --save kept")
    arguments = parser.parse_args()
    store = Store(arguments.save or arguments.rejudge, rejudges=bool(arguments.rejudge))
    shortfalls: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        if arguments.part in (None, "faults"):
            faults = [f for f in EVERY_FAULT if re.search(arguments.match, f"{f.name} {f.model}")]
            for dtype in [arguments.dtype] if arguments.dtype else ["float32", "bfloat16"]:
                shortfalls += run_faults(faults, dtype, Path(folder), store, arguments.repro)
        if arguments.part in (None, "load"):
            faults = [f for f in (*LOAD_FAULTS, *SERVER_FAULTS) if re.search(arguments.match, f.name)]
            shortfalls += run_faults(
                faults, arguments.dtype or "float32", Path(folder), store, arguments.repro
            )
        if arguments.part in (None, "healthy"):
            dtypes = [arguments.dtype] if arguments.dtype else ["float32", "bfloat16", "float16"]
            shortfalls += run_healthy(dtypes, arguments.match, arguments.seed, Path(folder), store)
    print("", *shortfalls, sep="\n")
    return int(bool(shortfalls))


if __name__ == "__main__":
    sys.exit(main())
