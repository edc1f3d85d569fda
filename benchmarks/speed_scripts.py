"""The standard sweep without vllm-parity: vLLM alone, and a baseline that works as vLLM's harness does.

python -m benchmarks.speed_scripts floor|baseline
python -m benchmarks.speed_scripts tiny-requests|tiny-floor MODEL FILE
"""

from __future__ import annotations

import gc
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import IMAGE_ASSETS, check_logprobs_close, rescale_image_size
from harness.runtime.worker.serve import import_engine

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZE = {"longest_edge": 512}
SWEEP = [[1.0], [1.0, 1.0, 1.0], [0.25, 0.5, 1.0]]
PROMPT = "<|im_start|>User:<image>Describe this image in detail.<end_of_utterance>\nAssistant:"
TOKENS, TOP = 64, 5
LEAN = {"dtype": "float32", "enforce_eager": True, "max_model_len": 1024, "gpu_memory_utilization": 0.1}


def start_vllm() -> Any:
    from vllm import LLM

    images = {"limit_mm_per_prompt": {"image": 1}, "mm_processor_kwargs": {"size": SIZE}}
    return LLM(MODEL, kv_cache_memory_bytes=1 << 28, skip_mm_profiling=True, **images, **LEAN)


def run_vllm(llm: Any, images: list[Any]) -> list[Any]:
    from vllm import SamplingParams

    prompts = [{"prompt": PROMPT, "multi_modal_data": {"image": image}} for image in images]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=TOKENS, logprobs=TOP))
    return [(list(o.outputs[0].token_ids), o.outputs[0].text, o.outputs[0].logprobs) for o in outputs]


def load_transformers() -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_grad_enabled(False)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    return model, AutoProcessor.from_pretrained(MODEL, size=SIZE)


def floor() -> None:
    """vLLM alone, in this process, on the sweep's requests as one batch. Nothing is compared."""
    images = [rescale_image_size(a.pil_image, f) for a in IMAGE_ASSETS for factors in SWEEP for f in factors]
    outputs = timed("vllm.entrypoints.llm", start_vllm, lambda llm: run_vllm(llm, images))
    assert [len(tokens) for tokens, _, _ in outputs] == [TOKENS] * len(images)


def timed(module: str, start: Callable[[], Any], run: Callable[[Any], list[Any]]) -> list[Any]:
    import_engine(module)
    imported = time.monotonic()
    llm = start()
    started = time.monotonic()
    outputs = run(llm)
    times = {"start": started - imported, "generation": time.monotonic() - started}
    print(f"floor: {json.dumps(times)}", flush=True)
    return outputs


def tiny_requests(model: str, file: str) -> None:
    """Write the prompts of a default check, each with the length of its output."""
    from harness.core.options import Options
    from harness.running.check import run_check

    found: list[Any] = []
    run_check(Options(model=model, keep_warm=True), found.append)
    traces = [seen.pair.candidate for seen in found[0].observations]
    Path(file).write_text(json.dumps([[trace.prompt_ids, len(trace.output_ids)] for trace in traces]))


def tiny_floor(model: str, file: str, module: str = "vllm.entrypoints.llm") -> None:
    """vLLM alone, on those requests as one batch. The clock starts once `module` is imported."""
    requests = json.loads(Path(file).read_text())

    def start() -> Any:
        from vllm import LLM

        return LLM(model, kv_cache_memory_bytes=1 << 24, **LEAN)

    def run(llm: Any) -> list[Any]:
        from vllm import SamplingParams

        how = [SamplingParams(temperature=0, max_tokens=count, logprobs=TOP) for _, count in requests]
        return llm.generate([{"prompt_token_ids": ids} for ids, _ in requests], how)

    outputs = timed(module, start, run)
    assert [len(one.outputs[0].token_ids) for one in outputs] == [count for _, count in requests]


def baseline() -> None:
    """For each test, a fresh multi-process vLLM, then a fresh Transformers that generates case by case."""
    for factors in SWEEP:
        batches = [[rescale_image_size(asset.pil_image, f) for f in factors] for asset in IMAGE_ASSETS]
        llm = start_vllm()
        theirs = [output for images in batches for output in run_vllm(llm, images)]
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
        model, processor = load_transformers()
        ours = [generate(model, processor, image) for images in batches for image in images]
        check_logprobs_close(
            outputs_0_lst=ours, outputs_1_lst=theirs, name_0="hf", name_1="vllm", warn_on_mismatch=False
        )


def generate(model: Any, processor: Any, image: Any) -> tuple[list[int], str, list[dict[int, float]]]:
    inputs = processor(text=PROMPT, images=[image], return_tensors="pt")
    output = model.generate(
        **inputs, do_sample=False, max_new_tokens=TOKENS, output_logits=True, return_dict_in_generate=True
    )
    tops = [logits[0].log_softmax(-1).topk(TOP) for logits in output.logits]
    rows = [dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)) for top in tops]
    return output.sequences[0, -len(rows) :].tolist(), "", rows


if __name__ == "__main__":
    scripts = {"floor": floor, "baseline": baseline, "tiny-requests": tiny_requests, "tiny-floor": tiny_floor}
    scripts[sys.argv[1]](*sys.argv[2:])
