"""The reference for a pooling model: sentence-transformers for its own checkpoints, or else Transformers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.tasks import PoolingModel
from harness.core.request import Request
from harness.core.trace import Pooled, Trace
from harness.engines.hf.worker.blocks import follow_case
from harness.engines.hf.worker.described import described
from harness.engines.hf.worker.trial import run_trial
from harness.engines.worker.focus import Focus
from harness.engines.worker.pooling_activations import PoolingRecorder, structure_of
from harness.engines.worker.precision import dithering, full_float32, perturbing
from harness.engines.worker.settings import config_settings
from harness.families.shared import loading
from harness.runtime.worker.serve import not_run

AUTO_CLASSES = {
    "classify": "AutoModelForSequenceClassification",
    "token-classify": "AutoModelForTokenClassification",
}
DRAWS = {"classify": 6, "score": 6, "token-classify": 2}
"""How often a case is run to measure its noise. A vector has many numbers, and a score only one."""
LONG = 128
"""Beyond so many tokens, a case is run a third as often."""


class Backend:
    def __init__(
        self, folder: str, dtype: str, *, task: str, trust_remote_code: bool, gpus: list[int], **_: Any
    ) -> None:
        self.task, self.dtype = task, getattr(torch, dtype)
        self.facts = PoolingModel(Checkpoint(folder, Path(folder)))
        if loading.device() == "cuda" and gpus:
            torch.cuda.set_device(gpus[0])
        self.library: Any = None
        self._recorder: PoolingRecorder | None = None
        if self.facts.library_class:
            import sentence_transformers

            kernel: dict[str, str] = {}
            spread = loading.spread_over(gpus) if len(gpus) > 1 else {}
            if self.facts.checkpoint.text_config.get("attn_logit_softcapping"):
                kernel = {"attn_implementation": "eager"}  # The default kernel leaves the soft cap out.
            self.library = getattr(sentence_transformers, self.facts.library_class)(
                folder,
                device=None if spread else loading.device(),
                trust_remote_code=trust_remote_code,
                local_files_only=not trust_remote_code,
                model_kwargs={loading.DTYPE_ARGUMENT: self.dtype, **spread, **kernel},
            ).eval()
            modules = self.library.modules()
            self.model = next(m for m in modules if isinstance(m, transformers.PreTrainedModel))
            self.tokenizer = self.library.tokenizer
        else:
            name = (
                "AutoModelForMaskedLM" if self.facts.predicts_words else AUTO_CLASSES.get(task, "AutoModel")
            )
            # An embedder's `pooler` is a layer left from BERT's pre-training, which nothing here reads.
            unused = () if task in AUTO_CLASSES else ("pooler.",)
            asked = loading.Asked(trust_remote_code, True, gpus, getattr(transformers, name), unused=unused)
            _config, processor, self.model = loading.load(folder, self.dtype, asked)
            self.tokenizer = getattr(processor, "tokenizer", processor)
        self.whole = self.model if self.library is None else self.library

    def describe(self) -> dict[str, Any]:
        settings = config_settings(self.model.config)
        settings["run by"] = self.facts.library_class or type(self.model).__name__
        if self.library is not None and self.task.endswith("embed"):
            settings["longest input"] = self.library.max_seq_length
        return described(self.dtype, settings)

    def generate(self, requests: list[Request], **_: Any) -> Iterator[Any]:
        """One case at a time, so that no padding is involved."""
        for index, request in enumerate(requests):
            yield index, self._trace(request)

    def score(self, requests: list[Request], perturbed: bool = False, **_: Any) -> Iterator[Any]:
        """For measuring noise. Unless it is exact, each case is run several times, rounding differently."""
        for index, request in enumerate(requests):
            if self.dtype == torch.float32 and not perturbed:
                yield index, self._trace(request)
                continue
            count = DRAWS.get(request.pooling.task, 1)
            with perturbing(self.whole) if perturbed else dithering(self.model):
                draws = [self._trace(request)]
                count = count if len(draws[0].prompt_ids) <= LONG else max(1, count // 3)
                draws += [self._trace(request) for _ in range(count - 1)]
            values = [trace.pooled.values for trace in draws if trace.pooled]
            yield (
                index,
                Trace(draws[0].prompt_ids, pooled=Pooled(np.concatenate(values))) if values else draws[0],
            )

    def capture(
        self,
        requests: list[Request],
        spool: str,
        perturbed: bool = False,
        focus: str = "",
        trial: Any = None,
        **_: Any,
    ) -> dict[str, Any]:
        parts = structure_of(self.whole, self.facts.is_encoder)
        if trial:
            return run_trial(self.whole, lambda: self._trace(requests[0]), spool, **trial, parts=parts)
        with perturbing(self.whole) if perturbed else nullcontext():
            if not focus:
                self._recorder = PoolingRecorder(self.whole, self.facts.is_encoder)
                self._recorder.watch_reference(self.model, self.library)
            recorder = self._recorder or Focus(self.whole, focus, parts)
            try:
                trace = self._trace(requests[0])
            finally:
                found = recorder.finish(spool)
                self._recorder = None
        return {**found, "trace": trace}

    def blocks(self, requests: list[Request], targets: Any, placeholders: Any, **how: Any) -> Iterator[Any]:
        parts = structure_of(self.whole, self.facts.is_encoder)
        yield follow_case(self.whole, parts, lambda: self._trace(requests[0]), [], **how)

    def _trace(self, request: Request) -> Trace:
        try:
            with torch.no_grad(), full_float32(), self._truncating(request):
                ids, values = self._run(request)
        except _Unfit as unfit:
            return (
                not_run(unfit.__cause__)
                if isinstance(unfit.__cause__, Exception)
                else Trace(refusal=str(unfit))
            )
        return Trace(ids, pooled=Pooled.of(values.float().cpu().numpy()))

    def _run(self, request: Request) -> tuple[list[int], Any]:
        text, prefix = request.prompt or "", request.pooling.prefix
        if self.task in AUTO_CLASSES:
            return self._classify(request, (prefix or "") + text)
        if request.pooling.document is None:
            return self._embed(request, text, prefix)
        query_ids, query = self._embed(request, text, prefix)
        document_ids, document = self._embed(request, request.pooling.document, prefix and "")
        between = [] if self.tokenizer.pad_token_id is None else [self.tokenizer.pad_token_id]
        return query_ids + between + document_ids, torch.cosine_similarity(
            query.float(), document.float(), dim=-1
        )

    def _embed(self, request: Request, text: str, prefix: str | None) -> tuple[list[int], Any]:
        """With no `prefix`, sentence-transformers uses the checkpoint's default prompt."""
        given = request.pooling
        if self.library is not None:
            ids, values, normalises = self._embed_by_library(request, text, prefix)
        else:
            inputs = self._inputs(request, text)
            ids, values = inputs["input_ids"][0].tolist(), self.model(**inputs).last_hidden_state[0]
            normalises = given.normalises is not False
            if self.task == "embed":
                kind = given.pooling_type
                values = values.mean(0) if kind == "MEAN" else values[0 if kind == "CLS" else -1]
                if self._recorder:
                    self._recorder.keep_pooled(values)
        values = values[..., : given.dimensions]
        normalises = normalises if given.use_activation is None else given.use_activation
        return ids, torch.nn.functional.normalize(values, dim=-1) if normalises else values

    def _embed_by_library(
        self, request: Request, text: str, prefix: str | None
    ) -> tuple[list[int], Any, bool]:
        """The values before any last normalisation, and whether the checkpoint has one."""
        modules = list(self.library)
        seen: dict[str, Any] = {}
        normalises = type(modules[-1]).__name__ == "Normalize"
        last = modules[-1 - normalises]

        def entering(_module: Any, arguments: Any) -> None:
            features = arguments[0]
            if request.prompt_ids or request.add_special_tokens is False:
                features.pop("token_type_ids", None)
                features.update(
                    self._inputs(request, (self.facts.default_prompt if prefix is None else prefix) + text)
                )
            seen["ids"] = self._fitting(features["input_ids"][0].tolist())

        with ExitStack() as undo:
            undo.callback(modules[0].register_forward_pre_hook(entering).remove)
            undo.callback(last.register_forward_hook(lambda _m, _a, features: seen.update(features)).remove)
            self.library.encode([text], prompt=prefix, show_progress_bar=False)
        if self.task == "embed":
            return seen["ids"], seen["sentence_embedding"][0, : self.library.truncate_dim], normalises
        # vLLM gives each token what the checkpoint gives a pooled vector.
        features = {"sentence_embedding": seen["token_embeddings"][0]}
        for module in (module for module in modules if type(module).__name__ == "Dense"):
            if getattr(module, "module_input_name", "sentence_embedding") in features:
                features = module(features)
        return seen["ids"], features["sentence_embedding"], normalises

    def _classify(self, request: Request, text: str) -> tuple[list[int], Any]:
        if self.library is not None and request.pooling.document is not None:
            seen: list[list[int]] = []
            hook = self.library[0].register_forward_pre_hook(
                lambda _, given: seen.append(self._fitting(given[0]["input_ids"][0].tolist()))
            )
            with hook:
                logits = self.library.predict(
                    [(request.prompt, request.pooling.document)],
                    activation_fn=torch.nn.Identity(),
                    convert_to_tensor=True,
                    show_progress_bar=False,
                    **({"prompt": request.pooling.prefix} if request.pooling.prefix is not None else {}),
                )
            ids, logits = seen[0], logits.reshape(1, -1).float()
        else:
            inputs = self._inputs(request, text, request.pooling.document)
            ids, logits = inputs["input_ids"][0].tolist(), self.model(**inputs).logits[0].float()
        if request.pooling.use_activation is False:
            return ids, logits
        if self.library is not None:
            return ids, self.library.activation_fn(logits)
        activations = {"softmax": logits.softmax(-1), "sigmoid": logits.sigmoid(), "identity": logits}
        return ids, activations[self.facts.activation]

    def _inputs(self, request: Request, text: str, pair: str | None = None) -> dict[str, Any]:
        limit = self._limit(request)
        if request.prompt_ids:
            is_left = self.tokenizer.truncation_side == "left"
            ids = request.prompt_ids[-limit:] if limit and is_left else request.prompt_ids[:limit]
            inputs = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        else:
            special = request.add_special_tokens is not False
            try:
                inputs = self.tokenizer(
                    text, pair, add_special_tokens=special, truncation=bool(limit), max_length=limit
                )
            except Exception as error:
                raise _Unfit from error
        self._fitting(inputs["input_ids"])
        return {name: torch.tensor([values], device=self.model.device) for name, values in inputs.items()}

    def _fitting(self, ids: list[int]) -> list[int]:
        if not ids:
            raise _Unfit("the input has no tokens")
        if (most := self.facts.positions) and len(ids) > most:
            raise _Unfit(f"its {len(ids)} tokens do not fit the model's {most} positions")
        return ids

    def _limit(self, request: Request) -> int | None:
        """sentence-transformers cuts every text, and Transformers only when it is asked to."""
        asked = request.pooling.truncate_prompt_tokens
        if asked is not None and asked > 0:
            return int(asked)
        if self.library is not None:
            return int(self.tokenizer.model_max_length)
        return self.facts.length_limit if asked else None

    @contextmanager
    def _truncating(self, request: Request) -> Iterator[None]:
        side = request.pooling.truncation_side or self.tokenizer.truncation_side
        length = self._limit(request) or self.tokenizer.model_max_length
        with mock.patch.multiple(self.tokenizer, truncation_side=side, model_max_length=length):
            yield


class _Unfit(Exception):
    """The input cannot be given to the model."""
