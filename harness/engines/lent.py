"""An engine that a test has already started, as one side of a check."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from harness.core.job import Job
from harness.engines.base import Capability, Engine, Preset, Session, Side


class LentEngine(Engine):
    def __init__(self, session: Session) -> None:
        self._session, self._side = session, session.side
        # It runs in one dtype, and noise is measured across two.
        self.capabilities = self._side.engine.capabilities - {Capability.NOISE}

    @property
    def preset(self) -> Preset:
        side = self._side
        name, commit, patched = side.checkpoint.name, side.checkpoint.revision, self._session.patched
        mode = side.engine_args.get("logprobs_mode", "")
        preset = Preset(name, commit, side.dtype, side.processor_args, patched=patched, logprobs_mode=mode)
        return replace(preset, engine_args=side.engine_args)

    def accept(self, side: Side, jobs: Sequence[Job]) -> Side:
        return replace(self._side.engine.accept(self._side, jobs), engine=self)

    def start(self, side: Side) -> AbstractContextManager[Session]:
        """Other engine arguments, such as `--explain` tries, take an engine of their own."""
        if side.engine_args == self._side.engine_args:
            return nullcontext(self._session)
        return self._side.engine.start(replace(side, engine=self._side.engine))
