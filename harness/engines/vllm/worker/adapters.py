"""LoRA adapters in vLLM."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from vllm.lora.request import LoRARequest

from harness.core.request import Request
from harness.core.trace import Trace
from harness.runtime.worker.serve import not_run

ONE_AT_A_TIME = (
    "Prompts and answers were scored one at a time. With LoRA on a CPU, vLLM 0.32.0 crashes if a request "
    "for prompt logprobs shares a batch."
)
FIRST_ID = 1001
"""Clear of the ids that a test may have given its own adapters."""

Item = tuple[int, Request, Any]
"""A request with its index, and the tokens that it is to score."""


class Adapters:
    def __init__(self, llm: Any, on_cpu: bool) -> None:
        self._engine = llm.llm_engine
        self._scores_alone = on_cpu and self._engine.vllm_config.lora_config is not None
        self._loaded: dict[str, LoRARequest | Trace] = {}
        self._ids = itertools.count(FIRST_ID)

    def request_for(self, adapter: dict[str, str]) -> LoRARequest | Trace:
        """What selects the adapter in a request, or else the trace of a request that vLLM cannot run.

        It is loaded ahead of its first request, as a server does. Inside a step, a refusal ends the engine.
        """
        if (key := str(adapter)) not in self._loaded:
            number = next(self._ids)
            request = LoRARequest(f"adapter {number}", number, adapter["folder"])
            try:
                self._engine.add_lora(request)
                self._loaded[key] = request
            except Exception as error:
                self._loaded[key] = replace(not_run(error), about_adapter=True)
        return self._loaded[key]

    def keep_only(self, requests: list[Request]) -> None:
        """The engine may have served an earlier check, whose adapters must not take up its slots."""
        for key in self._loaded.keys() - {str(request.adapter_files) for request in requests}:
            if not isinstance(loaded := self._loaded.pop(key), Trace):
                self._engine.remove_lora(loaded.lora_int_id)

    def batches(self, items: list[Item]) -> list[list[Item]]:
        """Those that can run together, with the first request in the first.

        Only the check's own scoring is kept apart. A caller who asks for prompt logprobs gets their batch.
        """
        alone = [item for item in items if self._scores_alone and (item[2] or not item[1].generates)]
        together = [item for item in items if item not in alone]
        return sorted(filter(None, [together, *([item] for item in alone)]), key=lambda batch: batch[0][0])
