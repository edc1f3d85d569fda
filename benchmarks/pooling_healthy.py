"""Counts false alarms on healthy pooling models: `python -m benchmarks.pooling_healthy`.

Each run has 1 to 12 sentences drawn from the manual, which no rule was fitted to.
"""

from __future__ import annotations

import argparse
import random
import re
import tempfile
from collections import Counter
from pathlib import Path

import harness
from benchmarks.models import model_path

TASKS = {
    "MiniLM": "embed",
    "E5": "token-embed",
    "reranker": "score",
    "NER": "token-classify",
    "tiny bert, task classify": "classify",
    "tiny llama, task embed": "embed",
    "tiny qwen3, task score": "score",
}
SIZES = (1, 1, 2, 4, 12)


def sentences() -> list[str]:
    pages = sorted(Path(__file__).parent.parent.glob("docs/*.md"))
    text = " ".join(" ".join(page.read_text().split()) for page in pages)
    return sorted(set(re.findall(r"(?<=\. )[A-Z][\w ,'-]{10,100}\.", text)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="for each model and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", action="append", choices=TASKS)
    parser.add_argument("--dtype", action="append")
    given, texts = parser.parse_args(), sentences()
    with tempfile.TemporaryDirectory() as folder:
        for name in given.model or TASKS:
            model, task = model_path(name, Path(folder)), TASKS[name]
            for dtype in given.dtype or ("float32", "bfloat16"):
                choose, verdicts, closest = random.Random(f"{given.seed} {name} {dtype}"), Counter[str](), 0.0
                for run in range(given.runs):
                    prompts = choose.sample(texts, SIZES[run % len(SIZES)] + (task == "score"))
                    result = harness.check(model, task=task, dtype=dtype, prompts=prompts)
                    verdicts[result.verdict] += 1
                    if result.figures and result.allowance:
                        closest = max(closest, result.figures.mean / result.allowance.mean)
                    if not result:
                        print(result)
                print(
                    f"{name}, {dtype}: {dict(verdicts)}; at most {closest:.2f} of the allowance", flush=True
                )


if __name__ == "__main__":
    main()
