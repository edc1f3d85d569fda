"""What the two runners share: their options, their prompts and their lifetime."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from harness.core.errors import EngineError, InputError
from harness.core.job import Job, rounds
from harness.core.options import Options, overridden
from harness.core.request import Request
from harness.core.trace import Trace
from harness.engines.base import Engine, Session, Side
from harness.engines.lent import LentEngine
from harness.engines.registry import find_engine
from harness.engines.sides import default_dtype, find_families, make_side, require_live
from harness.families import Family
from harness.runtime.scratch import scratch_folder, spool
from harness.vllm_compat.prompts import Input, as_inputs, as_request
from harness.vllm_compat.proxy import engine_error
from harness.vllm_compat.pytest_run import pytest_options


class Runner:
    def __init__(self, model: str, **options: Any) -> None:
        self.model_name = model
        self._stack = ExitStack()
        # A runner that is used with no `with` gives its engine back when it is dropped.
        self._close = weakref.finalize(self, self._stack.close)
        self._options = Options(model, **overridden(options, pytest_options))
        self._session: Session | None = None

    def _find_families(self, needs_weights: bool = True) -> None:
        self._family, self._candidate_family = find_families(self._options, needs_weights)

    @property
    def _engine(self) -> Engine | None:
        """What a check takes when it is given this runner as a side."""
        return LentEngine(self._session) if self._session else None

    def _live(self, engine: Any) -> Engine:
        return require_live(find_engine(engine, scratch_folder()))

    def _side(self, engine: Any, family: Family, options: Options | None = None) -> Side:
        dtype = default_dtype(self._options, self._candidate_family)
        return make_side(self._live(engine), family, dtype, options or self._options)

    def _start(self, side: Side) -> Session:
        return self._stack.enter_context(side.engine.start(side))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._session = None
        self._close()

    def _inputs(self, prompts: Sequence[Any], images: Any, videos: Any, audios: Any) -> list[Input]:
        if not self._close.alive:
            raise InputError("This runner is closed. Use it inside its `with` block.")
        return as_inputs(prompts, images, videos, audios, self._options.raw_images)

    def _run(self, inputs: Sequence[Input], **fields: Any) -> list[Trace]:
        """Run the prompts as requests, which is what any engine takes."""
        with spool() as folder:
            traces = self._generate([self._request(one, folder, fields) for one in inputs])
        for number, trace in enumerate(traces):
            if not trace.ran:
                why = f"Prompt {number} could not be run: {trace.why}"
                raise engine_error(why, ["builtins:ValueError"] if trace.refused else [])
        return traces

    def _generate(self, requests: list[Request]) -> list[Trace]:
        engine = self._session
        assert engine is not None
        jobs = [Job(number, f"prompt {number}", request) for number, request in enumerate(requests)]
        engine.side.engine.accept(engine.side, jobs)
        engine.prepare(jobs)
        traces = {job.index: trace for some in rounds(jobs) for job, trace in engine.generate(some, None)}
        if engine.incidents:
            failed = [f"Prompt {n} broke the engine." for n, t in traces.items() if t.outcome == "failed"]
            raise EngineError(" ".join([*failed, engine.incidents.pop()]))
        return [traces[job.index] for job in jobs]

    def _request(self, one: Input, folder: Path, fields: dict[str, Any]) -> Request:
        request = as_request(one, self._family, folder, self._options.raw_images, **fields)
        return replace(request, decoder_prompt=self._decoder_prompt(request.decoder_prompt))

    def _decoder_prompt(self, given: Any) -> Any:
        return self._family.decoder_prompt() if given is None else given


def model_named(model: str | Path | None, model_name: str | Path | None) -> str:
    """vLLM's runners call their first argument `model_name`."""
    if (model is None) == (model_name is None):
        raise InputError("A runner takes one model. Give it first, or as `model` or `model_name`.")
    return str(model_name if model is None else model)
