"""An engine that a test has already started, as one side of a check."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from harness.core.errors import InputError
from harness.core.job import Job
from harness.engines.base import Capability, Engine, Preset, Session, Side
from harness.families import family_for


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
        own = self._side
        if side.checkpoint.adapters:
            if own.can(Capability.ENGINE_ARGS) and not own.engine_args.get("enable_lora"):
                raise InputError("The runner cannot take an adapter. Open it with enable_lora=True.")
            own = replace(own, family=family_for(replace(own.checkpoint, adapters=side.checkpoint.adapters)))
        return replace(own.engine.accept(own, jobs), engine=self)

    def start(self, side: Side) -> AbstractContextManager[Session]:
        """Other engine arguments, such as `--explain` tries, take an engine of their own."""
        if side.engine_args == self._side.engine_args:
            return self._borrowed(side)
        return self._side.engine.start(replace(side, engine=self._side.engine))

    @contextmanager
    def _borrowed(self, side: Side) -> Iterator[Session]:
        """For the time of the check, the session has the check's adapters."""
        self._session.side = replace(self._side, family=side.family)
        try:
            yield self._session
        finally:
            self._session.side = self._side
