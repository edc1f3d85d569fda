"""Transformers as an engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from harness.core.errors import InputError
from harness.core.extras import require_extra
from harness.core.job import Job
from harness.core.tasks import PoolingModel
from harness.engines.base import Capability, Footprint, Session, Side
from harness.engines.cache import CachedSession, can_cache
from harness.engines.capacity import Capacity
from harness.engines.local import LocalEngine
from harness.engines.pool import Memory


class HfEngine(LocalEngine):
    backend, title = "hf", "Transformers"
    capabilities = LocalEngine.capabilities | {
        Capability.EXACT_SCORES,
        Capability.REPEATABLE,
        Capability.NOISE,
    }

    def accept(self, side: Side, jobs: Sequence[Job]) -> Side:
        if _pools(side) and self.where is None and PoolingModel(side.checkpoint).library_class:
            require_extra("pooling", f"The reference for {side.checkpoint.name}")
        if not _pools(side) and any(job.request.pooling for job in jobs):
            raise InputError("An HfRunner cannot be a side in a check of a pooling model. Give hf instead.")
        if side.weights and side.checkpoint.adapters and self.where is None:
            require_extra("lora", "An adapter")
        return super().accept(side, jobs)

    @contextmanager
    def start(self, side: Side) -> Iterator[Session]:
        with self.lease(side) as session:
            yield CachedSession(session) if side.cached and can_cache(side) else session

    def placement(self, footprint: Footprint, devices: Sequence[Memory]) -> dict[str, Any]:
        return {"gpus": list(footprint), "own_process": True}

    def load_arguments(self, side: Side, capacity: Capacity) -> dict[str, Any]:
        return {
            **super().load_arguments(side, capacity),
            "hub_name": side.checkpoint.name if side.checkpoint.revision else "",
            "context": side.checkpoint.context,
            "processor_args": side.processor_args,
            "text_skips_processor": side.family.text_skips_processor,
            "loader": side.family.reference_loader,
            "trust_remote_code": side.trust_remote_code,
            **({"module": "harness.workers.hf_pooling", "task": side.task} if _pools(side) else {}),
        }


def _pools(side: Side) -> bool:
    return side.task not in ("auto", "generate")
