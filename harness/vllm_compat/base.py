"""What the two runners share: their options, their prompts and their lifetime."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from harness.checking.sides import default_dtype, find_families, make_side, require_live
from harness.core.errors import EngineError, InputError
from harness.core.job import Job, rounds
from harness.core.options import Options, overridden
from harness.core.trace import Request, Trace
from harness.engines.base import Engine, Session, Side
from harness.engines.lent import LentEngine
from harness.engines.registry import find_engine
from harness.engines.scratch import scratch_folder, spool
from harness.families import Family
from harness.media import MEDIA

pytest_options: dict[str, Any] = {}
"""The `--parity-...` options of the pytest run that is under way. They win over a test's own arguments."""


class Runner:
    def __init__(self, model: str | Path, **options: Any) -> None:
        self._stack = ExitStack()
        # A runner that is used with no `with` gives its engine back when it is dropped.
        self._close = weakref.finalize(self, self._stack.close)
        self._options = Options(str(model), **overridden(options, pytest_options))
        self._family, self._candidate_family = find_families(self._options)
        self._session: Session | None = None

    @property
    def _engine(self) -> Engine | None:
        """What a check takes when it is given this runner as a side."""
        return LentEngine(self._session) if self._session else None

    def _side(self, engine: Any, family: Family) -> Side:
        dtype = default_dtype(self._options, self._candidate_family)
        return make_side(require_live(find_engine(engine, scratch_folder())), family, dtype, self._options)

    def _start(self, side: Side) -> Session:
        return self._stack.enter_context(side.engine.start(side))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._session = None
        self._close()

    def _run(self, prompts: Sequence[Any], given: tuple[Any, Any, Any], **fields: Any) -> list[Trace]:
        media = dict(zip(("image", "video", "audio"), given, strict=True))
        if not self._close.alive:
            raise InputError("This runner is closed. Use it inside its `with` block.")
        if isinstance(prompts, str):
            raise InputError("The prompts are one string. Give a list of them.")
        if media.pop("video", None) is not None:
            raise InputError("Video is not supported. Give images or audio.")
        for name, items in media.items():
            if items is not None and len(items) != len(prompts):
                raise InputError(
                    f"There are {len(prompts)} prompts and {len(items)} entries of {name}. Give one each."
                )
        with spool() as folder:
            requests = [
                self._request(
                    prompt, {name: items[at] for name, items in media.items() if items}, folder, fields
                )
                for at, prompt in enumerate(prompts)
            ]
            traces = self._generate(requests)
        for number, trace in enumerate(traces):
            if not trace.ran:
                why = trace.refusal or trace.failure or trace.skipped
                raise EngineError(f"Prompt {number} could not be run: {why}")
        return traces

    def _generate(self, requests: list[Request]) -> list[Trace]:
        engine = self._session
        assert engine is not None
        jobs = [Job(number, f"prompt {number}", request) for number, request in enumerate(requests)]
        engine.side.engine.accept(engine.side, jobs)
        engine.prepare(jobs)
        traces = {job.index: trace for some in rounds(jobs) for job, trace in engine.generate(some, None)}
        if engine.incidents:
            failed = [
                f"Prompt {number} broke the engine." for number, trace in traces.items() if trace.failure
            ]
            raise EngineError(" ".join([*failed, engine.incidents.pop()]))
        return [traces[job.index] for job in jobs]

    def _request(self, prompt: Any, media: dict[str, Any], folder: Path, fields: dict[str, Any]) -> Request:
        """From any form in which vLLM takes a prompt."""
        decoder_prompt = None
        if isinstance(prompt, Mapping) and "encoder_prompt" in prompt:
            _refuse_processor_args(prompt)
            prompt, decoder_prompt = prompt["encoder_prompt"], _content(prompt.get("decoder_prompt"))
        if isinstance(prompt, Mapping):
            _refuse_processor_args(prompt)
            media = {**(prompt.get("multi_modal_data") or {}), **media}
        if unknown := media.keys() - MEDIA.keys():
            raise InputError(
                f"A prompt has {', '.join(unknown)}, which is not supported. Give images or audio."
            )
        content = _content(prompt)
        for name, items in media.items():
            stored = [MEDIA[name].store(item, folder, self._options.raw_images) for item in _listed(items)]
            fields = {**fields, MEDIA[name].field: list(map(str, stored))}
        request = Request(decoder_prompt=self._decoder_prompt(decoder_prompt), **fields)
        if isinstance(content, list):
            return replace(request, prompt_ids=content)
        if request.audio and content and self._family.checkpoint.config.get("is_encoder_decoder"):
            # The encoder takes only the audio, so the text is what the decoder starts from.
            return replace(request, prompt="", decoder_prompt=decoder_prompt or content)
        return replace(request, prompt=content)

    def _decoder_prompt(self, given: Any) -> Any:
        return self._family.decoder_prompt() if given is None else given


def _content(prompt: Any) -> Any:
    if isinstance(prompt, Mapping):
        return list(prompt["prompt_token_ids"]) if "prompt_token_ids" in prompt else prompt["prompt"]
    return prompt


def _listed(items: Any) -> list[Any]:
    return [] if items is None else items if isinstance(items, list) else [items]


def _refuse_processor_args(prompt: Mapping[str, Any]) -> None:
    if prompt.get("mm_processor_kwargs"):
        raise InputError("A prompt has its own mm_processor_kwargs. Give them to the runner instead.")
