"""`VllmRunner`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness.checking.sides import default_candidate
from harness.core.errors import InputError
from harness.core.trace import Logprobs, Trace
from harness.engines.base import Capability
from harness.vllm_compat.base import Runner
from harness.vllm_compat.shapes import Logprob, Output, OutputWithPrompt, SampleLogprobs


class VllmRunner(Runner):
    """vLLM in a worker process. Runners with the same arguments share one start, on caches that are reset."""

    def __init__(
        self,
        model: str | Path,
        *,
        tokenizer_name: str | Path | None = None,
        dtype: Any = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        tensor_parallel_size: int = 1,
        distributed_executor_backend: str | None = None,
        enforce_eager: bool | None = None,
        **engine_args: Any,
    ) -> None:
        named = {
            "tokenizer": tokenizer_name and str(tokenizer_name),
            "max_model_len": max_model_len,
            "max_num_seqs": max_num_seqs,
            "tensor_parallel_size": None if tensor_parallel_size == 1 else tensor_parallel_size,
            "distributed_executor_backend": distributed_executor_backend,
            "enforce_eager": enforce_eager,
        }
        super().__init__(
            model,
            dtype=dtype,
            trust_remote_code=engine_args.pop("trust_remote_code", False),
            processor_args=engine_args.pop("mm_processor_kwargs", None),
            engine_args={
                **{name: value for name, value in named.items() if value is not None},
                **engine_args,
            },
        )
        family = self._candidate_family
        try:
            self._session = self._start(
                self._side(self._options.candidate or default_candidate(family, []), family)
            )
            self._session.setup()
        except BaseException:
            self._close()
            raise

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
        return [
            (
                trace.prompt_ids + trace.output_ids,
                (prompt if isinstance(prompt, str) else "") + (trace.text or ""),
            )
            for prompt, trace in zip(prompts, traces, strict=True)
        ]

    def generate_greedy_logprobs(
        self,
        prompts: Sequence[Any],
        max_tokens: int,
        num_logprobs: int | None,
        num_prompt_logprobs: int | None = None,
        images: Any = None,
        audios: Any = None,
        videos: Any = None,
        stop_token_ids: Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        skip_special_tokens: bool = True,
    ) -> list[Any]:
        """`(token_ids, text, logprobs)` for each prompt, and the prompt's logprobs too if asked for."""
        traces = self._run(
            prompts,
            (images, videos, audios),
            max_tokens=max_tokens,
            num_logprobs=num_logprobs or 0,
            num_prompt_logprobs=num_prompt_logprobs,
            stop=[stop] if isinstance(stop, str) else list(stop or ()),
            stop_token_ids=list(stop_token_ids or ()),
            skip_special_tokens=skip_special_tokens,
        )
        return [self._output(trace, num_logprobs, num_prompt_logprobs) for trace in traces]

    def generate_encoder_decoder_greedy_logprobs(
        self,
        prompts: Sequence[Any],
        max_tokens: int,
        num_logprobs: int | None,
        num_prompt_logprobs: int | None = None,
        skip_special_tokens: bool = True,
    ) -> list[Any]:
        """A decoder prompt of None starts from the family's own, which holds any forced first token."""
        return self.generate_greedy_logprobs(
            prompts, max_tokens, num_logprobs, num_prompt_logprobs, skip_special_tokens=skip_special_tokens
        )

    def apply_model(self, func: Callable[[Any], Any]) -> list[Any]:
        """Call `func` with the model on each rank, in the worker. No later test gets this engine."""
        if not (self._session and self._session.side.can(Capability.APPLY_MODEL)):
            raise InputError(
                "apply_model needs an open runner with a local vLLM. Leave out --parity-candidate."
            )
        return self._session.apply_model(func)

    def _output(self, trace: Trace, num_logprobs: int | None, num_prompt_logprobs: int | None) -> Any:
        output = Output(
            trace.output_ids, trace.text or "", None if num_logprobs is None else self._rows(trace.logprobs)
        )
        if num_prompt_logprobs is None:
            return output
        return OutputWithPrompt(
            *output, [row or None for row in self._rows(trace.prompt_logprobs or Logprobs())]
        )

    def _rows(self, logprobs: Logprobs) -> SampleLogprobs:
        text = self._candidate_family.checkpoint.token_text
        return [
            {
                token: Logprob(value, rank, text(token))
                for rank, (token, value) in enumerate(row.items(), start=1)
            }
            for row in logprobs.rows()
        ]
