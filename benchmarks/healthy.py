"""Checks of engines with no fault in them, each on prompts and images that no other run has had."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.evidence import Store
from benchmarks.faults import ONE_TILE
from benchmarks.models import model_path
from harness.cases.assets import IMAGE_ASSETS, PAGE, PHOTOS

DTYPES = ("float32", "bfloat16", "float16")
_DENSE = "llama qwen2 qwen3 mistral phi3 olmo2 granite llava qwen2-vl"
_FURTHER = "gemma3_text phi gpt2 gpt_neox opt starcoder2 glm4 falcon cohere nemotron_h idefics3 qwen3_vl"
_EXPERTS = "qwen2_moe olmoe granitemoeshared deepseek_v2:rope_yarn deepseek_v3:rope_yarn"
RUNS = {
    "SmolLM2": (4, 4, 2),
    "GPT-2": (3, 3, 0),
    "Pythia": (0, 2, 2),
    "SmolVLM": (2, 1, 0),
    "tiny gemma2": (25, 30, 0),
    **{f"tiny {name}": (20, 25, 15) for name in _DENSE.split()},
    **{f"tiny {name}": (0, 23, 0) for name in _FURTHER.split()},
    **{f"tiny {name}": (30, 30, 10) for name in ("mixtral", "qwen3-moe")},
    "tiny gpt-oss": (30, 30, 0),
    **{f"tiny {name}": (0, 30, 5) for name in _EXPERTS.split()},
    **{f"tiny {name}": (0, 20, 0) for name in ("qwen3_next", "granitemoehybrid")},
    "tiny glm4_moe": (0, 30, 0),  # In float16 it is not healthy: see glm4-moe-float16, a known difference.
}
"""In each dtype. vLLM refuses some in float16, and larger ones take minutes in it on a CPU."""
VISION = ("SmolVLM", "tiny llava", "tiny qwen2-vl", "tiny idefics3", "tiny qwen3_vl")
FORMS = (
    "Explain {} to {}.", "Write a story about {} for {}.", "List five facts on {} that would surprise {}.",
    "Draft a long letter about {} to {}.", "Give the history of {}, as told to {}.",
    "What are the risks of {}, and what would you advise {}?", "Write a song about {} for {}.",
)  # fmt: skip
TOPICS = (
    "volcanoes", "beekeeping", "compound interest", "chess openings", "glaciers", "sourdough", "jazz",
    "binary search", "vaccines", "the Silk Road", "submarines", "knitting", "black holes", "inflation",
    "bridges", "octopuses", "radio", "marathons", "tea", "wind farms", "origami", "earthquakes", "maps",
)  # fmt: skip
READERS = ("a child", "a judge", "a sailor", "my aunt", "a nurse", "a poet", "an engineer", "a tourist")


def fresh_cases(name: str, choose: random.Random) -> dict[str, Any]:
    """The number and the length of the cases vary, since a rule slips at the extremes."""

    def prompt() -> str:
        return choose.choice(FORMS).format(choose.choice(TOPICS), choose.choice(READERS))

    if name not in VISION:
        count = choose.choice([2, 3, 4, 8])
        if name.startswith("tiny"):
            [count] = choose.choices([count, 1, 24, 200], [90, 5, 4.5, 0.5])
            tokens = choose.choice([32, 32, 32, max(2, -(-48 // count))])
            return {"prompts": [prompt() for _ in range(count)], "max_tokens": tokens}
        return {"prompts": [prompt() for _ in range(count)]}
    images = []
    for _ in range(choose.choice([2, 3] if name == "SmolVLM" else [2, 4, 6])):
        image = choose.choice([*IMAGE_ASSETS, PAGE, *PHOTOS]).pil_image
        left, top, right, bottom = (choose.randrange(side // 3) for side in image.size * 2)
        images.append(image.crop((left, top, image.width - right, image.height - bottom)))
    text = f"Describe this image in detail for {choose.choice(READERS)}."
    return {"prompts": [text], "images": images, "processor_args": ONE_TILE if name == "SmolVLM" else {}}


def healthy_results(
    dtypes: list[str], match: str, seed: int, models: Path, store: Store
) -> Iterator[tuple[str, str, list[Any]]]:
    for name, counts in RUNS.items():
        for dtype, runs in zip(DTYPES, counts, strict=True):
            if runs and dtype in dtypes and re.search(match, name):
                choose, results = random.Random(f"{seed} {name} {dtype}"), []
                for run in range(runs):
                    options = {"dtype": dtype, "no_cache": True, **fresh_cases(name, choose)}
                    check = partial(_check, name, models, options)
                    results.append(store.result(f"healthy {name} {dtype} {seed} {run}", check))
                yield name, dtype, results


def _check(name: str, models: Path, options: dict[str, Any], run: Any) -> Any:
    return run(model_path(name, models), **options)
