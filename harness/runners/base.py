"""What the two runners share: their options, their prompts and their lifetime."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from PIL import Image

from harness.cases.job import Job, rounds
from harness.cases.media import normalise, prepare_audio, store_image
from harness.engines.base import Engine
from harness.engines.scratch import spool
from harness.errors import EngineError, InputError
from harness.run.opener import Opener
from harness.run.options import Options, overridden
from harness.trace import Request, Trace

pytest_options: dict[str, Any] = {}
"""The `--parity-...` options of the pytest run that is under way. They win over a test's own arguments."""


class Runner:
    def __init__(self, model: str | Path, **options: Any) -> None:
        self._stack = ExitStack()
        # A runner that is used with no `with` gives its engine back when it is dropped.
        self._close = weakref.finalize(self, self._stack.close)
        self._opener = Opener(Options(str(model), **overridden(options, pytest_options)), self._stack)
        self._engine: Engine | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._engine = None
        self._close()

    def _run(self, prompts: Sequence[Any], media: dict[str, Any], **fields: Any) -> list[Trace]:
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
                raise EngineError(f"Prompt {number} could not be run: {trace.refusal or trace.failure}")
        return traces

    def _generate(self, requests: list[Request]) -> list[Trace]:
        engine = self._engine
        assert engine is not None
        jobs = [Job(number, f"prompt {number}", request) for number, request in enumerate(requests)]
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
        if unknown := media.keys() - {"image", "audio"}:
            raise InputError(
                f"A prompt has {', '.join(unknown)}, which is not supported. Give images or audio."
            )
        content = _content(prompt)
        request = Request(
            decoder_prompt=self._decoder_prompt(decoder_prompt),
            images=[str(store_image(image, folder)) for image in self._images(media.get("image"))],
            audio=[str(prepare_audio(clip, folder)) for clip in _listed(media.get("audio"))],
            **fields,
        )
        if isinstance(content, list):
            return replace(request, prompt_ids=content)
        if request.audio and content and self._opener.family.checkpoint.config.get("is_encoder_decoder"):
            # The encoder takes only the audio, so the text is what the decoder starts from.
            return replace(request, prompt="", decoder_prompt=decoder_prompt or content)
        return replace(request, prompt=content)

    def _decoder_prompt(self, given: Any) -> Any:
        return self._opener.family.decoder_prompt() if given is None else given

    def _images(self, images: Any) -> Iterator[Image.Image]:
        for image in _listed(images):
            if not isinstance(image, Image.Image):
                raise InputError(f"An image is a {type(image).__name__}. Give Pillow images.")
            yield image if self._opener.options.raw_images else normalise(image)


def _content(prompt: Any) -> Any:
    if isinstance(prompt, Mapping):
        return list(prompt["prompt_token_ids"]) if "prompt_token_ids" in prompt else prompt["prompt"]
    return prompt


def _listed(items: Any) -> list[Any]:
    return [] if items is None else items if isinstance(items, list) else [items]


def _refuse_processor_args(prompt: Mapping[str, Any]) -> None:
    if prompt.get("mm_processor_kwargs"):
        raise InputError("A prompt has its own mm_processor_kwargs. Give them to the runner instead.")
