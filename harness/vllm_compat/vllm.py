"""`VllmRunner`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness.core.trace import Logprobs, Trace
from harness.vllm_compat.base import model_named
from harness.vllm_compat.prompts import Input
from harness.vllm_compat.proxy import Made
from harness.vllm_compat.shapes import Logprob, Output, OutputWithPrompt, SampleLogprobs
from harness.vllm_compat.vllm_driver import VllmDriver

SAMPLING = "vllm:SamplingParams"


class VllmRunner(VllmDriver):
    """vLLM in a worker process. Runners with the same arguments share one start, on caches that are reset.

    Further keywords of a method go to the method of `LLM` that it calls, as `lora_request` does.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        tokenizer_name: str | Path | None = None,
        dtype: Any = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        tensor_parallel_size: int = 1,
        distributed_executor_backend: str | None = None,
        enforce_eager: bool | None = None,
        model_name: str | Path | None = None,
        default_torch_num_threads: int | None = None,
        **engine_args: Any,
    ) -> None:
        """`default_torch_num_threads` changes nothing: it guards against a hang in the test's own process."""
        name = model_named(model, model_name)
        tokenizer = name if tokenizer_name is None else str(tokenizer_name)
        named = {
            "tokenizer": None if tokenizer == name else tokenizer,
            "max_model_len": max_model_len,
            "max_num_seqs": max_num_seqs,
            "tensor_parallel_size": None if tensor_parallel_size == 1 else tensor_parallel_size,
            "distributed_executor_backend": distributed_executor_backend,
            "enforce_eager": enforce_eager,
        }
        super().__init__(name, dtype, {key: v for key, v in named.items() if v is not None} | engine_args)

    def get_llm(self) -> Any:
        return self.llm

    def get_inputs(
        self, prompts: Sequence[Any], images: Any = None, videos: Any = None, audios: Any = None
    ) -> list[Input]:
        """A prompt is text, token ids, embeddings, or a dictionary as vLLM takes it."""
        return self._inputs(prompts, images, videos, audios)

    def generate(
        self,
        prompts: Sequence[Any],
        sampling_params: Any,
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
        return_logprobs: bool = False,
        **kwargs: Any,
    ) -> Any:
        """For each prompt, its samples as ids and as texts, each with the prompt in front."""
        inputs = self.get_inputs(prompts, images, videos, audios)
        results = self._outputs("generate", inputs, sampling_params, **kwargs)
        samples = [
            (
                [[*(result.prompt_token_ids or ()), *one.token_ids] for one in result.outputs],
                [(result.prompt or "") + one.text for one in result.outputs],
            )
            for result in results
        ]
        if not return_logprobs:
            return samples
        parts = ([result.prompt_logprobs, *(one.logprobs for one in result.outputs)] for result in results)
        return samples, [[row for part in some for row in _own_rows(part) or ()] for some in parts]

    def generate_w_logprobs(
        self,
        prompts: Sequence[Any],
        sampling_params: Any,
        images: Any = None,
        audios: Any = None,
        videos: Any = None,
        include_prompt_token_ids: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        """`(token_ids, text, logprobs)` of each prompt's last sample. What is asked of the prompt follows."""
        inputs = self.get_inputs(prompts, images, videos, audios)
        results = self._outputs("generate", inputs, sampling_params, **kwargs)
        return [_output(one, include_prompt_token_ids, one.prompt_logprobs is not None) for one in results]

    @staticmethod
    def _final_steps_generate_w_logprobs(
        req_outputs: Sequence[Any], include_prompt_token_ids: bool = False
    ) -> list[Any]:
        """vLLM's tests call this on what `llm.chat` gives."""
        return [_output(result, include_prompt_token_ids, True) for result in req_outputs]

    def generate_greedy(
        self,
        prompts: Sequence[Any],
        max_tokens: int,
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
        **kwargs: Any,
    ) -> list[tuple[list[int], str]]:
        """Each prompt with its output, as ids and as text."""
        inputs = self.get_inputs(prompts, images, videos, audios)
        if self._needs_llm(inputs, bool(kwargs)):
            greedy = Made(SAMPLING, temperature=0.0, max_tokens=max_tokens)
            return [(ids[0], texts[0]) for ids, texts in self.generate(inputs, greedy, **kwargs)]
        starts = [prompt if isinstance(prompt, str) else "" for prompt in prompts]
        traces = zip(starts, self._run(inputs, max_tokens=max_tokens), strict=True)
        return [(trace.prompt_ids + trace.output_ids, start + (trace.text or "")) for start, trace in traces]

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
        **kwargs: Any,
    ) -> list[Any]:
        """`(token_ids, text, logprobs)` for each prompt, and the prompt's logprobs too if asked for."""
        inputs = self.get_inputs(prompts, images, videos, audios)
        asked = {
            "max_tokens": max_tokens,
            "stop": [stop] if isinstance(stop, str) else list(stop or ()),
            "stop_token_ids": list(stop_token_ids or ()),
            "skip_special_tokens": skip_special_tokens,
        }
        # Only vLLM knows the rank of a prompt's token that is not among the best.
        if self._needs_llm(inputs, bool(kwargs), prefers=num_prompt_logprobs is not None):
            asked |= {"logprobs": num_logprobs, "prompt_logprobs": num_prompt_logprobs}
            greedy = Made(
                SAMPLING, temperature=0.0, spaces_between_special_tokens=skip_special_tokens, **asked
            )
            return self.generate_w_logprobs(inputs, greedy, **kwargs)
        traces = self._run(
            inputs, num_logprobs=num_logprobs or 0, num_prompt_logprobs=num_prompt_logprobs, **asked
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

    def generate_prompt_perplexity(
        self, prompts: Sequence[str], mask: Sequence[str] | None = None
    ) -> list[float]:
        """`mask` has the beginning of each prompt that is left out, with the token that follows it."""
        encode = self.llm.get_tokenizer().encode if mask else None
        starts = [len(encode(prefix)) + 1 for prefix in mask] if encode and mask else [1] * len(prompts)
        perplexities = []
        for start, output in zip(starts, self.generate_greedy_logprobs(prompts, 1, None, 0), strict=True):
            values = [entry.logprob for row in output.prompt_logprobs[start:] for entry in row.values()]
            perplexities.append(math.exp(-math.fsum(values) / len(values)))
        return perplexities

    def generate_beam_search(
        self,
        prompts: Sequence[Any],
        beam_width: int,
        max_tokens: int,
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
        **kwargs: Any,
    ) -> list[tuple[list[list[int]], list[str]]]:
        """For each prompt, its beams as ids and as texts, best first."""
        search = Made("vllm.sampling_params:BeamSearchParams", beam_width=beam_width, max_tokens=max_tokens)
        inputs = self.get_inputs(prompts, images, videos, audios)
        results = self._outputs("beam_search", inputs, search, **kwargs)
        return [([beam.tokens for beam in r.sequences], [beam.text for beam in r.sequences]) for r in results]

    def embed(
        self,
        prompts: Sequence[Any],
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
        **kwargs: Any,
    ) -> list[list[float]]:
        inputs = self.get_inputs(prompts, images, videos, audios)
        return [result.outputs.embedding for result in self._outputs("embed", inputs, **kwargs)]

    def classify(self, prompts: Any, **kwargs: Any) -> list[list[float]]:
        return [result.outputs.probs for result in self._outputs("classify", prompts, **kwargs)]

    def score(self, text_1: Any, text_2: Any, **kwargs: Any) -> list[float]:
        return [result.outputs.score for result in self._outputs("score", text_1, text_2, **kwargs)]

    def encode(self, prompts: Any, pooling_task: str = "embed", **kwargs: Any) -> list[Any]:
        """A tensor for each prompt, from any of vLLM's pooling tasks."""
        results = self._outputs("encode", prompts, pooling_task=pooling_task, **kwargs)
        return [result.outputs.data for result in results]

    def token_embed(self, prompts: Any, **kwargs: Any) -> list[Any]:
        return self.encode(prompts, "token_embed", **kwargs)

    def token_classify(self, prompts: Any, **kwargs: Any) -> list[Any]:
        return self.encode(prompts, "token_classify", **kwargs)

    reward = token_classify

    def apply_model(self, func: Callable[[Any], Any]) -> list[Any]:
        """Call `func` with the model on each rank, in the worker. No later test gets this engine."""
        return self._apply_model(func)

    def collective_rpc(self, *args: Any, **kwargs: Any) -> list[Any]:
        return self.llm.collective_rpc(*args, **kwargs)

    def _output(self, trace: Trace, num_logprobs: int | None, num_prompt_logprobs: int | None) -> Any:
        rows = None if num_logprobs is None else self._rows(trace.logprobs)
        output = Output(trace.output_ids, trace.text or "", rows)
        in_prompt = [row or None for row in self._rows(trace.prompt_logprobs or Logprobs())]
        return output if num_prompt_logprobs is None else OutputWithPrompt(*output, in_prompt)

    def _rows(self, logprobs: Logprobs) -> SampleLogprobs:
        text = self._candidate_family.checkpoint.token_text
        ranked = (enumerate(row.items(), start=1) for row in logprobs.rows())
        return [{token: Logprob(value, rank, text(token)) for rank, (token, value) in row} for row in ranked]


def _output(result: Any, with_prompt_ids: bool, with_prompt_logprobs: bool) -> tuple[Any, ...]:
    last = result.outputs[-1]
    output = Output(list(last.token_ids), last.text, _own_rows(last.logprobs))
    rest = [_own_rows(result.prompt_logprobs)] if with_prompt_logprobs else []
    if with_prompt_ids:
        return (*output, result.prompt_token_ids, *rest)
    return OutputWithPrompt(*output, *rest) if rest else output


def _own_rows(rows: Any) -> list[Any] | None:
    if rows is None:
        return None
    return [row and {t: Logprob(e.logprob, e.rank, e.decoded_token) for t, e in row.items()} for row in rows]
