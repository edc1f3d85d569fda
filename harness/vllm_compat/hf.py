"""`HfRunner`."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.trace import Request, Trace
from harness.engines.capacity import Capacity
from harness.engines.hf import HfEngine
from harness.engines.pool import shared_pool
from harness.vllm_compat.base import Runner
from harness.vllm_compat.shapes import Output


class _Real:
    """One of the backend's objects, so that reading, patching and replacing it all take effect."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self.name = name

    def __get__(self, runner: HfRunner | None, _owner: type) -> Any:
        return self if runner is None else getattr(runner._hand_out(), self.name)

    def __set__(self, runner: HfRunner, value: Any) -> None:
        setattr(runner._hand_out(), self.name, value)


class HfRunner(Runner):
    """Transformers in this process. Each runner loads its own model, and none of its results is cached."""

    model = _Real()
    processor = _Real()
    tokenizer = _Real()
    config = _Real()

    def __init__(
        self,
        model: str | Path,
        dtype: Any = "auto",
        *,
        auto_cls: Any = None,
        model_kwargs: dict[str, Any] | None = None,
        skip_tokenizer_init: bool = False,
        trust_remote_code: bool = False,
        revision: str | None = None,
    ) -> None:
        """`skip_tokenizer_init` changes nothing: the tokenizer is always the processor's own."""
        revision = revision or (model_kwargs or {}).get("revision")
        super().__init__(model, dtype=dtype, revision=revision, trust_remote_code=trust_remote_code)
        self._backend = None
        if self._options.reference != "hf":
            self._session = self._start(self._side(self._options.reference, self._family))
            return
        engine = HfEngine()
        side = self._side(engine, self._family)
        from harness.workers.hf_backend import Backend

        # It runs in the test's own process, whose tensors go to the first GPU.
        footprint = dict(enumerate(engine.footprint(side, Capacity(), shared_pool().memory()).values()))
        shared_pool().make_room(footprint)
        arguments = {**engine.load_arguments(side, Capacity()), "gpus": list(footprint)}
        self._backend = Backend(**arguments, auto_cls=auto_cls, model_kwargs=model_kwargs)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if self._backend is not None:
            import torch

            self._backend = None
            if torch.cuda.is_initialized():
                gc.collect()
                torch.cuda.empty_cache()

    def generate_greedy(
        self,
        prompts: Sequence[Any],
        max_tokens: int,
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
    ) -> list[tuple[list[int], str]]:
        """Each prompt with its output, as ids and as text."""
        traces = self._run(prompts, (images, videos, audios), max_tokens=max_tokens)
        whole = [trace.prompt_ids + trace.output_ids for trace in traces]
        return [(ids, self._decode(ids, skip_special_tokens=True)) for ids in whole]

    def generate_greedy_logprobs_limit(
        self,
        prompts: Sequence[Any],
        max_tokens: int,
        num_logprobs: int | None,
        images: Any = None,
        audios: Any = None,
        videos: Any = None,
        *,
        eos_token_id: int | Sequence[int] | None = None,
        stop_strings: Sequence[str] | None = None,
        tokenizer: Any = None,
        use_cache: bool = True,
    ) -> list[Any]:
        """`(token_ids, text, logprobs)` for each prompt. The text keeps its special tokens.

        `tokenizer` and `use_cache` are taken because tests pass them on to `generate`, and change nothing.
        """
        traces = self._run(
            prompts,
            (images, videos, audios),
            max_tokens=max_tokens,
            num_logprobs=num_logprobs or 0,
            stop=list(stop_strings or ()),
            stop_token_ids=[eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ()),
        )
        return [
            Output(t.output_ids, self._decode(t.output_ids, skip_special_tokens=False), t.logprobs.rows())
            for t in traces
        ]

    def generate_encoder_decoder_greedy_logprobs_limit(
        self, prompts: Sequence[Any], max_tokens: int, num_logprobs: int | None, images: Any = None
    ) -> list[Any]:
        """With no decoder prompt, a first token that the checkpoint forces is part of the output."""
        return self.generate_greedy_logprobs_limit(prompts, max_tokens, num_logprobs, images)

    def _hand_out(self) -> Any:
        if self._backend is None:
            raise InputError(
                "The runner is closed, or --parity-reference has put its model in another process."
            )
        return self._backend

    def _decoder_prompt(self, given: Any) -> Any:
        return super()._decoder_prompt(given) if self._family.takes_audio else given

    def _generate(self, requests: list[Request]) -> list[Trace]:
        if self._backend is None:
            return super()._generate(requests)
        return [trace for _, trace in self._backend.generate(requests, None)]

    def _decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        if self._backend is not None:
            return self.tokenizer.decode(
                ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
            )
        if (tokenizer := self._family.checkpoint.tokenizer) is None:
            raise InputError(
                "The checkpoint has no tokenizer.json to decode with. Leave out --parity-reference."
            )
        return tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
