"""Transformers as an engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from harness.checkpoints.adapters import refuse_conditional
from harness.checkpoints.tasks import PoolingModel
from harness.core.errors import EngineError, InputError, needs_trust
from harness.core.job import Job
from harness.core.system.extras import EXTRAS, require_extra
from harness.engines.base import Capability, Session, Side
from harness.engines.hf.cache import CachedSession, can_cache
from harness.engines.local.capacity import GIB, Capacity
from harness.engines.local.engine import LocalEngine, LocalSession, value_of
from harness.engines.local.foreseen import is_in_doubt, refuse_foreseen
from harness.media.frames import is_frames
from harness.runtime.environments import contents_of
from harness.runtime.pool import Footprint, Memory
from harness.runtime.scratch import spool

STREAMED_LAYERS = 3
"""A head may be as large as this many layers."""
TINY = "engines.hf.worker.tiny"
"""The module whose functions write tiny checkpoints."""


class HfEngine(LocalEngine):
    backend, title = "hf", "Transformers"
    capabilities = LocalEngine.capabilities | {
        Capability.EXACT_SCORES,
        Capability.REPEATABLE,
        Capability.NOISE,
    }

    def accept(self, side: Side, jobs: Sequence[Job]) -> Side:
        if not _pools(side) and any(job.request.pools for job in jobs):
            raise InputError("An HfRunner cannot be a side in a check of a pooling model. Give hf instead.")
        if _pools(side) and not side.trust_remote_code and PoolingModel(side.checkpoint).brings_modules:
            raise needs_trust(side.checkpoint.name)
        for adapter in side.checkpoint.adapters if side.weights else ():
            refuse_conditional(adapter)
        self._require_extras(side, jobs)
        return super().accept(side, jobs)

    def refuse_unsupported(self, side: Side) -> None:
        """Transformers is asked only about what its source leaves in doubt, and loads no weights for that."""
        if self.where and self.environment:  # This builds a version's, which the plan could not yet read.
            self._require_extras(side, ())
        contents = refuse_foreseen(self, side)
        if contents and is_in_doubt(side, contents) and (words := self._objection(side)):
            raise InputError(words.replace(str(side.checkpoint.folder), side.checkpoint.name))

    def _objection(self, side: Side) -> str:
        with suppress(EngineError):  # It then says what is wrong when it starts.
            return self.call(
                "engines.hf.worker.objections",
                "objection",
                side.timeout,
                folder=str(side.checkpoint.folder),
                trust_remote_code=side.trust_remote_code,
                processor_args=side.processor_args,
                generates=side.weights and not _pools(side),
            )
        return ""

    def _require_extras(self, side: Side, jobs: Sequence[Job]) -> None:
        needed = {}
        if _pools(side) and PoolingModel(side.checkpoint).library_class:
            needed["pooling"] = f"The reference for {side.checkpoint.name}"
        if side.weights and side.checkpoint.adapters:
            needed["lora"] = "An adapter"
        if not all(is_frames(video) for job in jobs for video in job.request.videos):
            needed["video"] = "Video"
        contents = contents_of(self.backend, self.where) if needed and self.where else None
        for name, purpose in needed.items():
            if self.where is None:
                require_extra(name, purpose)
            elif contents:
                extra = EXTRAS[name]
                version = (
                    contents.versions.get(extra.package, "") if extra.module in contents.folders else None
                )
                extra.require(purpose, version, contents.python)

    def new_session(self, side: Side) -> LocalSession:
        return HfSession(self, side)

    @contextmanager
    def start(self, side: Side) -> Iterator[Session]:
        with self.lease(side) as session:
            if not (side.cached and can_cache(side)):
                yield session
                return
            with spool() as pending:
                cached = CachedSession(session, pending)
                try:
                    yield cached
                finally:
                    cached.commit()

    def memory(self, side: Side, capacity: Capacity) -> int:
        whole = super().memory(side, capacity)
        return min(whole, GIB + STREAMED_LAYERS * whole // side.checkpoint.layers) if side.streamed else whole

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
            **({"streamed": True} if side.streamed else {}),
            **({"module": "harness.engines.hf.worker.pooling", "task": side.task} if _pools(side) else {}),
        }


class HfSession(LocalSession):
    def look_ahead(self, jobs: Sequence[Job]) -> None:
        distinct = {job.request.key(): job for job in jobs if job.request.files and not job.request.pools}
        if distinct and self.worker and not self.patched:
            with suppress(EngineError):  # It starts again for the real work, and then says what is wrong.
                value_of(self._stream("look_ahead", requests=self._requests([*distinct.values()])))


def _pools(side: Side) -> bool:
    return side.task not in ("auto", "generate")
