"""Faults in how an adapter is served, and the adapters that show them."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import harness
from benchmarks import edits as e
from benchmarks import patches as p
from benchmarks.faults import FIRST, LLAMA, Fault
from benchmarks.models import model_path

EVERY_PROJECTION = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTER_CONFIG = "adapter_config.json"


def write_adapter(
    base: str, folder: Path, seed: int = 0, size: float = 0.02, merged: Path | None = None, **config: Any
) -> str:
    """A LoRA as PEFT saves it, with random weights in place of trained ones. A `size` of 0 is untrained."""
    import peft
    import torch
    import transformers

    torch.manual_seed(seed)
    has_images = hasattr(transformers.AutoConfig.from_pretrained(base), "vision_config")
    kind = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    settings = {"r": 8, "lora_alpha": 16, "target_modules": EVERY_PROJECTION, **config}
    model = peft.get_peft_model(kind.from_pretrained(base, dtype=torch.float32), peft.LoraConfig(**settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn_like(weight)
    model.save_pretrained(folder)
    if merged:
        shutil.copytree(base, merged)
        model.merge_and_unload().save_pretrained(merged)
    return str(folder)


@dataclass(frozen=True)
class AdapterFault(Fault):
    """Its `edit` changes the candidate's copy of the first adapter."""

    adapters: list[dict[str, Any]] = field(default_factory=lambda: [{}])

    def check(self, models: Path, dtype: str = "float32", run: Any = harness.check, **options: Any) -> Any:
        model, options = model_path(self.model, models), {"dtype": dtype, **options, **self.options}
        with tempfile.TemporaryDirectory() as folder:
            adapters = [
                write_adapter(model, Path(folder, f"a{seed}"), seed, **config)
                for seed, config in enumerate(self.adapters)
            ]
            # With fewer slots no batch mixes adapters, and vLLM's fault with its last slot would stand in for
            # the one that was placed.
            slots = {"max_loras": len(adapters) + 1}
            if self.edit:
                self.edit(broken := shutil.copytree(adapters[0], Path(folder, "broken")))
                return run(model, adapters=adapters, candidate_model=broken, engine_args=slots, **options)
            arguments = {"enforce_eager": True, "enable_lora": True, **slots}
            with harness.VllmRunner(model, dtype=dtype, **arguments) as engine:
                return self.patched(engine, partial(run, model, adapters=adapters, **options))


def _helper(method: str, around: Any) -> p.Patch:
    return p.wrap(f"vllm.lora.peft_helper:PEFTHelper.{method}", around)


shared_prefix_cache = p.wrap("vllm.v1.core.kv_cache_utils._gen_lora_extra_hash_keys", lambda *_: [])


def _first_adapter_for_all(original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    prompts, tokens, requests = original(batch, *args, **kwargs)
    first = min(requests, key=lambda request: request.lora_path).lora_int_id if requests else 0
    return tuple(n and first for n in prompts), tuple(n and first for n in tokens), requests


def _skip(layer: str) -> p.Patch:
    return p.wrap(f"vllm.lora.layers:{layer}.set_lora", lambda *_, **__: None)


LORA_FAULTS: list[Fault] = [
    AdapterFault(
        "rsLoRA's scale ignored",
        LLAMA,
        FIRST,
        _helper("_scaling", lambda _original, _helper, rank, alpha: alpha / rank),
        adapters=[{"use_rslora": True}],
    ),
    AdapterFault(
        "alpha pattern ignored",
        LLAMA,
        "decoder 2 mlp",
        edit=e.set_config(ADAPTER_CONFIG, alpha_pattern={}),
        adapters=[{"alpha_pattern": {"layers.2.mlp.down_proj": 48}}],
    ),
    AdapterFault(
        "rank pattern left out of the scale",
        LLAMA,
        "decoder 1 attention",
        _helper("get_rank_and_scaling", lambda original, self, name: (original(self, name)[0], 2.0)),
        adapters=[{"rank_pattern": {"layers.1.self_attn.v_proj": 16}}],
    ),
    AdapterFault("an adapter's stale prefix cache", LLAMA, "model", shared_prefix_cache),
    AdapterFault(
        "one adapter for a whole batch",
        LLAMA,
        FIRST,
        p.by_runner(
            p.wrap("vllm.v1.worker.gpu_input_batch:InputBatch.make_lora_inputs", _first_adapter_for_all),
            p.wrap("vllm.v1.worker.gpu.lora_utils:LoraState.make_lora_inputs", _first_adapter_for_all),
        ),
        adapters=[{}, {}],
    ),
    AdapterFault(
        "the embeddings' adapter dropped",
        LLAMA,
        "embedding",
        _skip("VocabParallelEmbeddingWithLoRA"),
        adapters=[{"target_modules": ["embed_tokens", "q_proj"]}],
    ),
    AdapterFault(
        "the head's adapter dropped",
        LLAMA,
        "head",
        _skip("LogitsProcessorWithLoRA"),
        adapters=[{"target_modules": ["lm_head", "q_proj"]}],
    ),
]
