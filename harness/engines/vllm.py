"""vLLM as an engine, sized from the cases so that it starts with no flags."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from harness.core.errors import InputError
from harness.core.job import Job
from harness.engines.base import Capability, Side
from harness.engines.capacity import DTYPE_BYTES, GIB, Capacity
from harness.engines.local import LocalEngine


class VllmEngine(LocalEngine):
    backend, title = "vllm", "vLLM"
    capabilities = LocalEngine.capabilities | {
        Capability.ENGINE_ARGS,
        Capability.APPLY_MODEL,
        Capability.CONSTRAINTS,
    }

    def accept(self, side: Side, jobs: Sequence[Job]) -> Side:
        if forced := next((job for job in jobs if "tool_choice" in job.request.sampling), None):
            raise InputError(
                f"{forced.name} forces a call with 'tool_choice', which only a vLLM server's tool parser "
                "applies. Give a server's URL as --candidate, or set it to auto."
            )
        return super().accept(side, jobs)

    def devices(self, side: Side) -> int:
        given = side.engine_args
        return given.get("tensor_parallel_size", 1) * given.get("pipeline_parallel_size", 1)

    def memory(self, side: Side, capacity: Capacity) -> int:
        return super().memory(side, capacity) + (_kv_bytes(side, capacity) if side.weights else 0)

    def load_arguments(self, side: Side, capacity: Capacity, total_memory: int = 1) -> dict[str, Any]:
        arguments = {
            "trust_remote_code": side.trust_remote_code,
            **side.family.engine_args,
            **side.engine_args,
        }
        if side.processor_args:
            arguments["mm_processor_kwargs"] = side.processor_args | arguments.get("mm_processor_kwargs", {})
        context = _context(side, capacity)
        sized: dict[str, Any] = {"max_model_len": context, "max_logprobs": capacity.logprobs}
        if side.checkpoint.takes_images:
            sized["limit_mm_per_prompt"] = {"image": side.family.max_images or capacity.images, "video": 0}
        sizing = {
            "arguments": sized,
            "can_grow": "max_model_len" in arguments or context != side.checkpoint.context,
            "kv_bytes": _kv_bytes(side, capacity),
            "share": round(min(0.9, max(0.02, self.memory(side, capacity) / total_memory)), 3),
        }
        common = super().load_arguments(side, capacity)
        return {**common, "sizing": sizing, "arguments": arguments, "normalisation": _normalisation(side)}


def _context(side: Side, capacity: Capacity) -> int:
    given = side.engine_args.get("max_model_len")
    if isinstance(given, int) and given > 0:
        return given
    return min(capacity.context, side.checkpoint.context or capacity.context)


def _kv_bytes(side: Side, capacity: Capacity) -> int:
    """The longest case must fit. Beyond that, room for a batch is worth up to a GiB."""
    token = side.checkpoint.kv_values * DTYPE_BYTES[side.dtype]
    return capacity.kv_factor * ((_context(side, capacity) + 512) * token + min(6144 * token, GIB))


def _normalisation(side: Side) -> dict[str, Any] | None:
    config = {**side.checkpoint.image_processor_config, **side.processor_args}
    if "image_mean" not in config or "image_std" not in config:
        return None
    scale = config.get("rescale_factor", 1 / 255)
    return {"mean": config["image_mean"], "std": config["image_std"], "scale": scale}
