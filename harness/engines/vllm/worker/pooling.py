"""vLLM running a pooling model, through `LLM.encode` and `LLM.score`."""

from __future__ import annotations

import json
import traceback
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any
from unittest import mock

import numpy as np
import vllm
from vllm.config import PoolerConfig

from harness.core.request import Request
from harness.core.trace import Pooled, Trace
from harness.engines.vllm.worker import api, backend, blocks, old
from harness.engines.vllm.worker import model as vllm_model
from harness.engines.worker.focus import Focus
from harness.engines.worker.pooling_activations import PoolingRecorder, structure_of
from harness.runtime.worker import pickles

_OF_TOKENIZING = ("truncate_prompt_tokens", "truncation_side")
_OF_POOLING = ("use_activation", "dimensions")


class Backend(backend.Backend):
    def __init__(self, *given: Any, arguments: dict[str, Any], is_encoder: bool, **options: Any) -> None:
        arguments = pickles.unpacked(arguments)
        if isinstance(arguments.get("pooler_config"), dict):
            arguments = {**arguments, "pooler_config": PoolerConfig(**arguments["pooler_config"])}
        self.is_encoder = is_encoder
        super().__init__(*given, arguments=arguments, **options)

    def describe(self) -> dict[str, Any]:
        described, config = super().describe(), api.model_config(self.llm)
        described["settings"] |= {
            "pooling": getattr(config.pooler_config, "seq_pooling_type", None),
            "max_model_len": config.max_model_len,
        }
        return described

    def generate(  # type: ignore[override]
        self,
        requests: list[Request],
        spool: str | None,
        schedule: str = "batch",
        cold: bool = True,
        **how: Any,
    ) -> Iterator[Any]:
        if not all(request.pools for request in requests):
            yield from super().generate(requests, spool, schedule, cold, **how)
            return
        if old.IN_USE:
            raise ValueError(f"vLLM {vllm.__version__} is too old for a check of a pooling model")
        if cold:
            self._reset(requests)
        calls: dict[str, dict[int, Request]] = {}
        for index, request in enumerate(requests):
            # `score` takes one set of parameters for all of its pairs, and `encode` one for each input.
            own = None if request.pooling.document is None else request.pooling.given(*_OF_POOLING)
            key = json.dumps([request.pooling.task, _tokenizing(request), own])
            calls.setdefault(key, {})[index] = request
        splits = schedule == "split" and api.engine_facts(self.llm).splits_prefills
        lowered = (api.scheduler(self.llm), "max_num_scheduled_tokens", backend.SPLIT_BUDGET)
        with mock.patch.object(*lowered) if splits else nullcontext():
            for together in calls.values():
                yield from zip(together, self._traces(list(together.values())), strict=True)

    def capture(self, requests: list[Request], spool: str, focus: str = "", **_: Any) -> dict[str, Any]:  # type: ignore[override]
        """The activations of the first request, alone."""
        self._reset(requests)
        api.on_workers(self.llm, _begin_capture, self.is_encoder, focus)
        try:
            [trace] = self._traces(requests[:1])
        finally:
            found = api.on_workers(self.llm, _end_capture, spool)[0]
        return {**found, "trace": trace}

    def blocks(self, requests: list[Request], folder: str, **_: Any) -> Iterator[Any]:  # type: ignore[override]
        self._reset(requests)
        try:
            if api.on_workers(self.llm, blocks.begin, folder, None, False, self.is_encoder)[0]:
                yield {"at": 0, "name": "", "trace": self._traces(requests[:1])[0]}
        finally:
            api.on_workers(self.llm, blocks.end)

    def _traces(self, requests: list[Request]) -> list[Trace]:
        """One input that vLLM turns down fails its whole call, so the call is then halved."""
        try:
            outputs = self._call(requests)
        except Exception as error:
            if any(frame.name == "step" for frame in traceback.extract_tb(error.__traceback__)):
                raise  # The engine broke, which is no refusal.
            if len(requests) == 1:
                return [self._not_run(error, requests[0].pooling.truncate_prompt_tokens or 0)]
            half = len(requests) // 2
            return [*self._traces(requests[:half]), *self._traces(requests[half:])]
        return [_trace(output) for output in outputs]

    def _call(self, requests: list[Request]) -> list[Any]:
        first = requests[0]
        common = {"use_tqdm": False, "tokenization_kwargs": _tokenizing(first) or None}
        parameters = [vllm.PoolingParams(**request.pooling.given(*_OF_POOLING)) for request in requests]
        texts = [(request.pooling.prefix or "") + (request.prompt or "") for request in requests]
        if first.pooling.document is not None:
            documents = [request.pooling.document for request in requests]
            return self.llm.score(texts, documents, pooling_params=parameters[0], **common)
        prompts = [
            {"prompt_token_ids": request.prompt_ids} if request.prompt_ids else text
            for request, text in zip(requests, texts, strict=True)
        ]
        task = first.pooling.task.replace("-", "_")
        return self.llm.encode(prompts, parameters, pooling_task=task, **common)


def _tokenizing(request: Request) -> dict[str, Any]:
    special = {} if request.add_special_tokens is None else {"add_special_tokens": request.add_special_tokens}
    return request.pooling.given(*_OF_TOKENIZING) | special


def _trace(output: Any) -> Trace:
    if error := getattr(output, "error", None):
        return Trace.failed(f"vLLM ended the request with {error}")
    result = output.outputs
    values = np.array(result.score) if hasattr(result, "score") else result.data.float().cpu().numpy()
    return Trace(list(output.prompt_token_ids), pooled=Pooled.of(values))


def _begin_capture(worker: Any, is_encoder: bool, focus: str) -> None:
    model = vllm_model.model_of(worker)
    if vllm_model.frozen_modules(model):
        raise ValueError("hooks see nothing inside a compiled model. Give it enforce_eager=true")
    if focus:
        worker.parity_capture = Focus(model, focus, structure_of(model, is_encoder))
        return
    worker.parity_capture = PoolingRecorder(model, is_encoder)
    worker.parity_capture.watch_vllm(model)


def _end_capture(worker: Any, spool: str) -> dict[str, Any]:
    return worker.__dict__.pop("parity_capture").finish(spool)
