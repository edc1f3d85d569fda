"""What a local engine is to load, and how much context and memory that takes."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field
from typing import Any, Literal

from harness.checkpoint import Checkpoint
from harness.engines.environments import Environment
from harness.errors import InputError
from harness.families import Family
from harness.trace import Request

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
SMALLEST_CONTEXT = 4096
GIB = 1 << 30


@dataclass(frozen=True)
class Capacity:
    """The least values are roomy, so that most tests can share one start."""

    context: int = SMALLEST_CONTEXT
    images: int = 4
    logprobs: int = 20
    kv_factor: int = 1

    def covering(self, requests: Iterable[Request]) -> Capacity:
        """An image's tokens are known only once it is processed. The engine asks for more if need be."""
        found = [astuple(self)]
        for request in requests:
            text = json.dumps([request.messages, request.prompt, request.answer], ensure_ascii=False)
            # No token is shorter than a byte.
            prompt = max(
                len(text.encode(errors="replace")), len(request.prompt_ids or ()), request.length or 0
            )
            logprobs = max(request.num_logprobs, request.num_prompt_logprobs or 0)
            found.append((round_up(prompt + request.max_tokens), len(request.images), logprobs, 1))
        return Capacity(*map(max, zip(*found, strict=True)))


def round_up(tokens: int) -> int:
    return (tokens // SMALLEST_CONTEXT + 1) * SMALLEST_CONTEXT


@dataclass(frozen=True)
class Plan:
    kind: Literal["hf", "vllm"]
    environment: Environment
    family: Family
    dtype: str
    engine_args: dict[str, Any] = field(default_factory=dict)
    processor_args: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    weights: bool = True

    @property
    def checkpoint(self) -> Checkpoint:
        return self.family.checkpoint

    @property
    def devices(self) -> int | None:
        """How many GPUs it spreads over. Transformers takes all that it needs."""
        sizes = (self.engine_args.get(f"{way}_parallel_size", 1) for way in ("tensor", "pipeline"))
        return next(sizes) * next(sizes) if self.kind == "vllm" else None

    def key(self) -> str:
        """Equal for plans that one engine can serve."""
        place = [
            self.kind,
            str(self.environment.python),
            str(self.checkpoint.folder),
            self.checkpoint.identity,
        ]
        try:
            return json.dumps([place, self.load_arguments(Capacity(), 1)], sort_keys=True)
        except TypeError as error:
            raise InputError(f"Engine and processor arguments must be plain JSON data: {error}.") from None

    def memory(self, capacity: Capacity | None = None) -> int:
        """An estimate in bytes, with room for activations."""
        if not self.weights:
            return 0
        widening = DTYPE_BYTES[self.dtype] / DTYPE_BYTES[self.checkpoint.dtype]
        weights = self.checkpoint.weight_bytes * (1 if self.checkpoint.quantised else widening)
        cache = self._kv_bytes(capacity or Capacity()) if self.kind == "vllm" else 0
        return int(1.15 * weights) + cache + GIB

    def load_arguments(self, capacity: Capacity, total_memory: int) -> dict[str, Any]:
        common = {"folder": str(self.checkpoint.folder), "dtype": self.dtype, "weights": self.weights}
        if self.kind == "hf":
            return {
                **common,
                "context": self.checkpoint.context,
                "processor_args": self.processor_args,
                "text_skips_processor": self.family.text_skips_processor,
                "loader": self.family.reference_loader,
                "trust_remote_code": self.trust_remote_code,
            }
        arguments = {
            "trust_remote_code": self.trust_remote_code,
            **self.family.engine_args,
            **self.engine_args,
        }
        if self.processor_args:
            arguments["mm_processor_kwargs"] = {
                **self.processor_args,
                **arguments.get("mm_processor_kwargs", {}),
            }
        sized: dict[str, Any] = {"max_model_len": self._context(capacity), "max_logprobs": capacity.logprobs}
        if self.checkpoint.takes_images:
            sized["limit_mm_per_prompt"] = {"image": self.family.max_images or capacity.images, "video": 0}
        sizing = {
            "arguments": sized,
            "can_grow": "max_model_len" in arguments or self._context(capacity) != self.checkpoint.context,
            "kv_bytes": self._kv_bytes(capacity),
            "share": round(min(0.9, max(0.02, self.memory(capacity) / total_memory)), 3),
        }
        return {**common, "sizing": sizing, "arguments": arguments, "normalisation": self._normalisation()}

    def _context(self, capacity: Capacity) -> int:
        given = self.engine_args.get("max_model_len")
        if isinstance(given, int) and given > 0:
            return given
        return min(capacity.context, self.checkpoint.context or capacity.context)

    def _kv_bytes(self, capacity: Capacity) -> int:
        """The longest case must fit. Beyond that, room for a batch is worth up to a GiB."""
        token = self.checkpoint.kv_values * DTYPE_BYTES[self.dtype]
        return capacity.kv_factor * ((self._context(capacity) + 512) * token + min(6144 * token, GIB))

    def _normalisation(self) -> dict[str, Any] | None:
        config = {**self.checkpoint.image_processor_config, **self.processor_args}
        if "image_mean" not in config or "image_std" not in config:
            return None
        scale = config.get("rescale_factor", 1 / 255)
        return {"mean": config["image_mean"], "std": config["image_std"], "scale": scale}
