"""Draws rollouts from a plain vLLM, as an RL trainer would, with nothing of the product in between.

python -m benchmarks.draw_rollouts MODEL DTYPE LOGPROBS_MODE FOLDER [COUNT [TOKENS]]

It writes a file for each of `SETTINGS`.
"""

from __future__ import annotations

import json
import os
import random
import sys
from pathlib import Path

from benchmarks.healthy import FORMS, READERS, TOPICS
from benchmarks.speed import PLAIN

SETTINGS = {"plain": {}, "cool": {"temperature": 0.7}, "cut": {"temperature": 0.7, "top_p": 0.9, "top_k": 50}}


def draw(model: str, dtype: str, mode: str, folder: Path, count: int = 16, tokens: int = 32) -> None:
    variables = {**PLAIN, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCH_COMPILE_DISABLE": "1"}
    os.environ.update({name: value for name, value in variables.items() if name not in os.environ})
    import vllm

    small = {"max_model_len": 2048, "kv_cache_memory_bytes": 1 << 28, "gpu_memory_utilization": 0.05}
    llm = vllm.LLM(
        model, dtype=dtype, logprobs_mode=mode, enforce_eager=True, generation_config="vllm", **small
    )
    choose = random.Random(0)
    for name, setting in SETTINGS.items():
        asked = [
            choose.choice(FORMS).format(choose.choice(TOPICS), choose.choice(READERS)) for _ in range(count)
        ]
        parameters = vllm.SamplingParams(max_tokens=tokens, logprobs=0, **setting)
        outputs = llm.chat(
            [[{"role": "user", "content": text}] for text in asked], parameters, use_tqdm=False
        )
        with (folder / f"{name}.jsonl").open("w") as file:
            for output in outputs:
                [drawn] = output.outputs
                logprobs = [
                    row[token].logprob for row, token in zip(drawn.logprobs, drawn.token_ids, strict=True)
                ]
                ids = {
                    "prompt_token_ids": output.prompt_token_ids,
                    "completion_token_ids": list(drawn.token_ids),
                }
                print(json.dumps({**ids, "logprobs": logprobs, **setting}), file=file)


if __name__ == "__main__":
    draw(*sys.argv[1:4], Path(sys.argv[4]), *map(int, sys.argv[5:]))
