"""`HfRunner`."""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.request import Request
from harness.core.trace import Trace
from harness.engines.hf.engine import HfEngine
from harness.engines.local.capacity import Capacity
from harness.families import Family
from harness.runtime.pool import shared_pool
from harness.vllm_compat import hf_calls
from harness.vllm_compat.base import Runner, model_named
from harness.vllm_compat.prompts import Input, beyond_request
from harness.vllm_compat.shapes import Output


class _Real:
    """One of the backend's objects, so that reading, patching and replacing it all take effect."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self.name = name

    def __get__(self, runner: HfRunner | None, _owner: type) -> Any:
        if runner is None:
            return self
        if self.name == "model" and not runner._close.alive:
            raise InputError("This runner is closed. Use its model inside its `with` block.")
        return getattr(runner._hand_out(), self.name)

    def __set__(self, runner: HfRunner, value: Any) -> None:
        setattr(runner._hand_out(), self.name, value)


class HfRunner(Runner):
    """Transformers in this process. Each runner loads its own model, and none of its results is cached."""

    model = _Real()
    processor = _Real()
    tokenizer = _Real()
    config = _Real()
    dtype = _Real()

    def __init__(
        self,
        model: str | Path | None = None,
        dtype: Any = "auto",
        *,
        auto_cls: Any = None,
        model_kwargs: dict[str, Any] | None = None,
        skip_tokenizer_init: bool = False,
        trust_remote_code: bool = False,
        revision: str | None = None,
        is_sentence_transformer: bool = False,
        is_cross_encoder: bool = False,
        tokenizer_name: str | Path | None = None,
        processor: Any = None,
        model_name: str | Path | None = None,
        default_torch_num_threads: int | None = None,
    ) -> None:
        """`default_torch_num_threads` changes nothing: it guards against a hang after vLLM has forked."""
        name, revision = model_named(model, model_name), revision or (model_kwargs or {}).get("revision")
        super().__init__(name, dtype=dtype, revision=revision, trust_remote_code=trust_remote_code)
        self._find_families()
        self._backend: Any = None
        self._takes_requests = True
        wrapper = (
            "SentenceTransformer" if is_sentence_transformer else "CrossEncoder" if is_cross_encoder else None
        )
        if self._options.reference != "hf" and not wrapper:
            self._session = self._start(self._side(self._options.reference, self._family))
            return
        engine = HfEngine()
        side = self._side(engine, self._family)
        from harness.engines.hf.worker.backend import Backend
        from harness.families.shared.loading import device
        from harness.vllm_compat.hf_loading import load

        # It runs in the test's own process, whose tensors go to the first GPU.
        self.device = device()
        footprint = dict(enumerate(engine.footprint(side, Capacity(), shared_pool().memory()).values()))
        shared_pool().make_room(footprint)
        has_own_loader = self._family.reference_loader != Family.reference_loader
        is_special = has_own_loader or side.checkpoint.config.get("is_encoder_decoder")
        if not (wrapper or tokenizer_name or processor is not None or (auto_cls and not is_special)):
            arguments = {**engine.load_arguments(side, Capacity()), "gpus": list(footprint)}
            self._backend = Backend(**arguments, auto_cls=auto_cls, model_kwargs=model_kwargs)
            return
        self._takes_requests = False
        self._backend = load(
            name,
            side.checkpoint.folder,
            side.dtype,
            source={"revision": self._options.revision, "trust_remote_code": side.trust_remote_code},
            wrapper=wrapper,
            auto_cls=auto_cls,
            gpus=list(footprint),
            model_kwargs=model_kwargs or {},
            tokenizer_name=str(tokenizer_name) if tokenizer_name else None,
            processor=processor,
            skip_tokenizer_init=skip_tokenizer_init,
        )

    def __exit__(self, *error: object) -> None:
        """Only the model is let go. Tests go on using the tokenizer."""
        super().__exit__(*error)
        if self._backend is not None:
            import torch

            self._backend.model = None
            if torch.cuda.is_initialized():
                gc.collect()
                torch.cuda.empty_cache()

    def get_default_device(self) -> str:
        return self.device

    def wrap_device(self, x: Any, device: str | None = None) -> Any:
        """A tensor, a module, a processor's output or a dictionary of those, on the model's device."""
        if isinstance(x, dict):
            return {key: self.wrap_device(value, device) for key, value in x.items()}
        return x.to(device or self.device) if hasattr(x, "to") else x

    def get_inputs(
        self,
        prompts: Sequence[Any],
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """What the processor makes of each prompt."""
        inputs = self._inputs(prompts, images, videos, audios)
        return [
            hf_calls.processed(self.processor, one, self.dtype, tokenization_kwargs or {}) for one in inputs
        ]

    def get_prompt_embeddings(self, prompts: Sequence[Any]) -> list[Any]:
        table = self.model.get_input_embeddings()
        return [table(self.wrap_device(inputs["input_ids"]))[0] for inputs in self.get_inputs(prompts)]

    def generate(
        self,
        prompts: Sequence[Any],
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
        **kwargs: Any,
    ) -> list[tuple[list[list[int]], list[str]]]:
        """For each prompt, the sequences of the model's `generate`, as ids and as texts."""
        decoder = self.processor if hasattr(self.processor, "batch_decode") else self.tokenizer
        outputs = []
        for inputs in self.get_inputs(prompts, images=images, videos=videos, audios=audios):
            ids = hf_calls.generated(self.model, self.wrap_device(inputs), self.tokenizer, kwargs).tolist()
            texts = decoder.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            outputs.append((ids, texts))
        return outputs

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
        if (inputs := self._for_requests(prompts, images, videos, audios, kwargs)) is None:
            outputs = self.generate(
                prompts, images, videos, audios, do_sample=False, max_new_tokens=max_tokens, **kwargs
            )
            return [(ids[0], texts[0]) for ids, texts in outputs]
        whole = [trace.prompt_ids + trace.output_ids for trace in self._run(inputs, max_tokens=max_tokens)]
        return [(ids, self._decode(ids, skip_special_tokens=True)) for ids in whole]

    def generate_beam_search(
        self,
        prompts: Sequence[Any],
        beam_width: int,
        max_tokens: int,
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
    ) -> list[tuple[list[list[int]], list[str]]]:
        """For each prompt, its beams as ids without padding and as texts, best first."""
        search = {"do_sample": False, "num_beams": beam_width, "num_return_sequences": beam_width}
        outputs = self.generate(prompts, images, videos, audios, max_new_tokens=max_tokens, **search)
        padding = self.tokenizer.pad_token_id
        return [([[t for t in beam if t != padding] for beam in beams], texts) for beams, texts in outputs]

    def generate_greedy_logprobs(
        self,
        prompts: Sequence[Any],
        max_tokens: int,
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
        **kwargs: Any,
    ) -> list[list[Any]]:
        """For each prompt and each token of its output, all logprobs as a tensor of one row."""
        inputs = self.get_inputs(prompts, images=images, videos=videos, audios=audios)
        return [[row[None] for row in self._greedy(one, max_tokens, kwargs)[1]] for one in inputs]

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
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> list[Any]:
        """`(token_ids, text, logprobs)` for each prompt. The text keeps its special tokens."""
        own = {**kwargs, **(tokenization_kwargs or {})}
        if (inputs := self._for_requests(prompts, images, videos, audios, own)) is not None:
            traces = self._run(
                inputs,
                max_tokens=max_tokens,
                num_logprobs=num_logprobs or 0,
                stop=list(stop_strings or ()),
                stop_token_ids=[eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ()),
            )
            return [
                Output(t.output_ids, self._decode(t.output_ids, skip_special_tokens=False), t.logprobs.rows())
                for t in traces
            ]
        named = {"eos_token_id": eos_token_id, "stop_strings": stop_strings, "tokenizer": tokenizer}
        kwargs |= {key: value for key, value in named.items() if value is not None} | {"use_cache": use_cache}
        media = {"images": images, "videos": videos, "audios": audios}
        outputs = []
        for one in self.get_inputs(prompts, **media, tokenization_kwargs=tokenization_kwargs):
            ids, rows = self._greedy(one, max_tokens, kwargs)
            best = [hf_calls.best(row, num_logprobs or 1) for row in rows]
            outputs.append(Output(ids, self.tokenizer.decode(ids), best))
        return outputs

    def generate_encoder_decoder_greedy_logprobs_limit(
        self, prompts: Sequence[Any], max_tokens: int, num_logprobs: int | None, images: Any = None
    ) -> list[Any]:
        """With no decoder prompt, a first token that the checkpoint forces is part of the output."""
        return self.generate_greedy_logprobs_limit(prompts, max_tokens, num_logprobs, images)

    def classify(self, prompts: Sequence[Any]) -> list[list[float]]:
        """Each prompt's logits, turned into what the config's `problem_type` calls for."""
        problem, outputs = getattr(self.config, "problem_type", None), []
        for inputs in self.get_inputs(prompts):
            values = self.model(**self.wrap_device(inputs)).logits[0].detach()
            if problem != "regression":
                each_alone = problem == "multi_label_classification" or values.shape[-1] == 1
                values = values.sigmoid() if each_alone else values.softmax(-1)
            outputs.append(values.tolist())
        return outputs

    def encode(self, prompts: Any, *args: Any, **kwargs: Any) -> Any:
        """For a runner with `is_sentence_transformer`."""
        return self.model.encode(prompts, *args, **kwargs)

    def predict(self, prompts: Any, *args: Any, **kwargs: Any) -> Any:
        """For a runner with `is_cross_encoder`: a tensor with each pair's score."""
        return self.model.predict(prompts, *args, **{"convert_to_tensor": True, **kwargs})

    def _for_requests(
        self, prompts: Sequence[Any], images: Any, videos: Any, audios: Any, keywords: Mapping[str, Any]
    ) -> list[Input] | None:
        """The inputs, or None if the call must go straight to `get_inputs` and the model's `generate`."""
        is_replaced = "get_inputs" in vars(self) or type(self).get_inputs is not HfRunner.get_inputs
        if keywords or is_replaced or not self._takes_requests:
            return None
        inputs = self._inputs(prompts, images, videos, audios)
        if self._backend is None or any("encoder_prompt" in one for one in inputs):
            return inputs
        is_replaced = "generate" in vars(self.model)
        return None if is_replaced or any(map(beyond_request, inputs)) else inputs

    def _greedy(
        self, inputs: Any, max_tokens: int, keywords: Mapping[str, Any]
    ) -> tuple[list[int], list[Any]]:
        asked = {"max_new_tokens": max_tokens, **keywords}
        return hf_calls.with_logprobs(self.model, self.wrap_device(inputs), self.tokenizer, asked)

    def _hand_out(self) -> Any:
        if self._backend is None:
            raise InputError(
                "--parity-reference has put this runner's model in another process. Leave it out."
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
