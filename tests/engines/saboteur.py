"""Loaded into a real vLLM as its worker extension. A word in a prompt then makes the engine fail.

SABOTAGE gives such a word to every prompt of a model type, as in `gpt2=CRASH`.
"""

import os
import signal
from pathlib import Path

import torch
from vllm.v1.engine.llm_engine import LLMEngine

add_request, step = LLMEngine.add_request, LLMEngine.step
prompts = []


def adding(engine, name, prompt, *rest):
    prompts.append(prompt.get("prompt", ""))
    return add_request(engine, name, prompt, *rest)


def stepping(engine):
    by_type = dict(pair.split("=") for pair in os.environ.get("SABOTAGE", "").split())
    text = " ".join([*prompts, by_type.get(engine.model_config.hf_config.model_type, "")])
    if "CRASH" in text:
        os.kill(os.getpid(), signal.SIGSEGV)
    if "GLUTTON" in text:
        torch.empty(1 << 58, dtype=torch.uint8)
    if "STARVE" in text:
        engine.engine_core.engine_core.scheduler.max_num_scheduled_tokens = 0
    if "FREEZE:" in text:
        marker = Path(text.rpartition("FREEZE:")[2].partition(";")[0])
        if not marker.exists():
            marker.with_suffix(".new").write_text(str(os.getpid()))
            marker.with_suffix(".new").rename(marker)
            os.kill(os.getpid(), signal.SIGSTOP)
    return step(engine)


LLMEngine.add_request, LLMEngine.step = adding, stepping


class Extension:
    pass
