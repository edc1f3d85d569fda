"""vLLM as an engine, sized from the cases so that it starts with no flags."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from harness.checkpoints.adapters import largest_rank
from harness.core.errors import EngineError, InputError
from harness.core.job import Job
from harness.engines.base import Capability, Side
from harness.engines.context_limit import refuse_too_long
from harness.engines.local.capacity import DTYPE_BYTES, GIB, Capacity
from harness.engines.local.engine import LocalEngine
from harness.engines.local.foreseen import refuse_foreseen
from harness.engines.vllm import tasks
from harness.runtime.devices import has_nvidia_gpu
from harness.runtime.pool import Footprint, Memory

REGISTRY = "engines.vllm.worker.registry"
SECONDS_TO_IMPORT = 600
SAMPLER_COPIES = 4
GRAPH_BYTES = GIB
LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)
"""Those that vLLM takes as its largest, from its default on."""


class VllmEngine(LocalEngine):
    backend, title = "vllm", "vLLM"
    capabilities = LocalEngine.capabilities | {
        Capability.ENGINE_ARGS,
        Capability.APPLY_MODEL,
        Capability.BLOCKS,
        Capability.CONSTRAINTS,
        Capability.TRAFFIC,
    }

    def accept(self, side: Side, jobs: Sequence[Job]) -> Side:
        if forced := next((job for job in jobs if "tool_choice" in job.request.sampling), None):
            raise InputError(
                f"{forced.name} forces a call with 'tool_choice', which only a vLLM server's tool parser "
                "applies. Give a server's URL as --candidate, or set it to auto."
            )
        is_own_code = side.engine_args.get("model_impl", "auto") in ("auto", "vllm")
        if side.family.vllm_lacks_video and is_own_code and any(job.request.videos for job in jobs):
            raise InputError(
                f"vLLM takes no video for {side.checkpoint.name}, only images. Check it with --image, or "
                "name a model such as Qwen2-VL or LLaVA-OneVision."
            )
        refuse_too_long(side, jobs)
        return super().accept(side, jobs)

    def refuse_unsupported(self, side: Side) -> None:
        """vLLM decides, with its plugins and its Transformers back end. What it lists needs no asking."""
        if self.where and self.environment:  # The plan could not look into one that was not built yet.
            refuse_foreseen(self, side)
        if _is_listed(self.environment.python, side.checkpoint.config.get("architectures") or []):
            return
        arguments = {
            "model": str(side.checkpoint.folder),
            **self.load_arguments(side, Capacity())["arguments"],
        }
        with suppress(EngineError):  # It then says what is wrong when it starts.
            if words := self.call(REGISTRY, "why_unsupported", SECONDS_TO_IMPORT, arguments=arguments):
                raise InputError(f"{side.checkpoint.name} cannot be checked: {words}")

    def architectures(self) -> set[str]:
        return set(self.call(REGISTRY, "architectures", SECONDS_TO_IMPORT))

    def ranks(self, side: Side) -> int:
        given = side.engine_args
        return given.get("tensor_parallel_size", 1) * given.get("pipeline_parallel_size", 1)

    def footprint(self, side: Side, capacity: Capacity, devices: Sequence[Memory]) -> Footprint:
        """The ranks share out the weights. Each has a cache and working space of its own."""
        if not side.weights:
            return {}
        ranks = self.ranks(side)
        each = self.memory(side, capacity) // ranks + _kv_bytes(side, capacity)
        if not has_nvidia_gpu():
            return {0: ranks * each}
        each += _working_bytes(side)
        # Told to take a share of the GPU, it fills that with its cache.
        share = side.engine_args.get("gpu_memory_utilization")
        return {at: int(share * d.total) if share else each for at, d in enumerate(devices[:ranks])}

    def placement(self, footprint: Footprint, devices: Sequence[Memory]) -> dict[str, Any]:
        share = max((needed / devices[at].total for at, needed in footprint.items()), default=0)
        return {"share": round(min(0.9, max(0.02, share)), 3)}

    def sized_arguments(self, side: Side, capacity: Capacity) -> dict[str, Any]:
        loading = self.load_arguments(side, capacity)
        return {k: v for k, v in loading["sizing"]["arguments"].items() if k not in loading["arguments"]}

    def load_arguments(self, side: Side, capacity: Capacity) -> dict[str, Any]:
        arguments = {
            "trust_remote_code": side.trust_remote_code,
            **side.family.engine_args,
            **side.family.format_args(side.engine_args),
            **side.engine_args,
        }
        if side.processor_args:
            arguments["mm_processor_kwargs"] = side.processor_args | arguments.get("mm_processor_kwargs", {})
        context = _context(side, capacity)
        sized: dict[str, Any] = {"max_model_len": context, "max_logprobs": capacity.logprobs}
        if _has_default_context(side, capacity):
            del sized["max_model_len"]
        if side.checkpoint.takes_images:
            sized["limit_mm_per_prompt"] = {
                "image": side.family.max_images or capacity.images,
                "video": capacity.videos,
            }
        if side.checkpoint.state_values:
            # vLLM wants a state for each sequence that it might run, which is 1,024 on a large GPU.
            sized["max_num_seqs"] = capacity.sequences
        sized |= _lora_arguments(side)
        sizing = {
            "arguments": sized,
            "can_grow": arguments.get("max_model_len", context) != side.checkpoint.context,
            "kv_bytes": _kv_bytes(side, capacity),
            "lacks_float32_on_gpu": side.checkpoint.lacks_float32_on_gpu,
        }
        common = super().load_arguments(side, capacity)
        own: dict[str, Any] = {
            "sizing": sizing,
            "arguments": arguments,
            "normalisation": _normalisation(side),
        }
        own |= {"without_plugin": side.without_plugin} if side.without_plugin else {}
        return tasks.for_task(side, common | own)


def _is_listed(python: Path, architectures: Sequence[str]) -> bool:
    """By the text of vLLM's registry, as importing it takes many seconds. False if that is not found."""
    files = python.parent.parent.glob("lib/python*/site-packages/vllm/model_executor/models/registry.py")
    return any(f'"{name}": (' in file.read_text(errors="replace") for file in files for name in architectures)


def _lora_arguments(side: Side) -> dict[str, Any]:
    if not (adapters := side.checkpoint.adapters):
        return {}
    needed = max(map(largest_rank, adapters))
    rank = next((rank for rank in LORA_RANKS if rank >= needed), LORA_RANKS[-1])
    return {"enable_lora": True, "max_lora_rank": rank}


def _has_default_context(side: Side, capacity: Capacity) -> bool:
    """Where the context changes what it computes, it is left to vLLM, as its users leave it."""
    return capacity.longest <= (side.checkpoint.long_rope_context or -1)


def _context(side: Side, capacity: Capacity) -> int:
    if _has_default_context(side, capacity):
        return _number(side, "max_model_len", side.checkpoint.long_rope_context or 0)
    return _number(side, "max_model_len", min(capacity.context, side.checkpoint.context or capacity.context))


def _number(side: Side, name: str, default: int) -> int:
    """An engine argument that sizes something. If it is no count, vLLM itself says what is wrong with it."""
    given = side.engine_args.get(name)
    return given if isinstance(given, int) and given > 0 else default


def _kv_bytes(side: Side, capacity: Capacity) -> int:
    """The longest case must fit, and each sequence's state. Beyond that, a batch is worth up to a GiB."""
    checkpoint = side.checkpoint
    token = checkpoint.kv_values * DTYPE_BYTES[side.dtype]
    longest = _context(side, capacity) + checkpoint.encoder_tokens + 512
    states = 4 * checkpoint.state_values * _number(side, "max_num_seqs", capacity.sequences)
    return capacity.kv_factor * (longest * token + min(6144 * token, GIB) + states)


def _working_bytes(side: Side) -> int:
    """On a GPU, vLLM starts with a trial of its largest batch. These are a large GPU's default sizes."""
    given, checkpoint = side.engine_args, side.checkpoint
    tokens, sequences = _number(side, "max_num_batched_tokens", 16384), _number(side, "max_num_seqs", 1024)
    activations = tokens * (3 * checkpoint.mlp_width + 4 * checkpoint.width) * DTYPE_BYTES[side.dtype]
    logits = sequences * checkpoint.text_config.get("vocab_size", 1 << 17) * 4 * SAMPLER_COPIES
    return max(activations, logits) + (0 if given.get("enforce_eager") else GRAPH_BYTES)


def _normalisation(side: Side) -> dict[str, Any]:
    """For bytes that vLLM would normalise on its device, where its own module for that cannot be seen."""
    config = side.checkpoint.image_processor_config
    normalises = config.get("do_normalize", True) and "image_mean" in config and "image_std" in config
    mean, std = (config["image_mean"], config["image_std"]) if normalises else ([0.0], [1.0])
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    mean, std = np.asarray(mean).ravel(), np.asarray(std).ravel()
    return {"weight": (scale / std).tolist(), "bias": (-mean / std).tolist()}
