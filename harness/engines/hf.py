"""Transformers as an engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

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
        }
