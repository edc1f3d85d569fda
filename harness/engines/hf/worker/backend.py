"""Transformers as an engine."""

from __future__ import annotations

import gc
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
import transformers

from harness.core.request import Request
from harness.core.trace import Logprobs, Target, Trace, save_array
from harness.engines.hf.worker import adapters, video
from harness.engines.hf.worker import inputs as hf_inputs
from harness.engines.hf.worker.blocks import follow_case
from harness.engines.hf.worker.described import described
from harness.engines.hf.worker.draws import DrawScorer
from harness.engines.hf.worker.rollouts import score_rollout
from harness.engines.hf.worker.shortcuts import batches, prefixes
from harness.engines.hf.worker.shortcuts.ahead import Ahead
from harness.engines.hf.worker.tokenizer_file import TokenizerFile
from harness.engines.hf.worker.trial import run_trial
from harness.engines.worker import structure
from harness.engines.worker.focus import recorder_for
from harness.engines.worker.precision import full_float32, perturbing
from harness.engines.worker.settings import config_settings, processor_settings
from harness.engines.worker.tensors import media_tensors, to_array, watch_codes
from harness.engines.worker.text import answer_ids, find_end
from harness.families.shared import loading
from harness.runtime.worker.serve import not_run

# Transformers imports these on first use. Named here, they are imported once, by the launcher.
_PRELOADED = transformers.AutoProcessor, transformers.AutoModelForCausalLM, transformers.PreTrainedModel
KERNEL_PACKAGES = ("mamba_ssm", "causal_conv1d", "fla")
"""Transformers uses these in place of its own code if it can import them. vLLM's kernels derive from them."""

Shared = prefixes.SharedPrefix | batches.Batch


class Backend:
    def __init__(
        self,
        folder: str,
        dtype: str,
        *,
        loader: str,
        hub_name: str = "",
        context: int | None = None,
        processor_args: dict[str, Any] | None = None,
        text_skips_processor: bool = False,
        own_process: bool = False,
        **options: Any,
    ) -> None:
        if own_process and not options["trust_remote_code"]:
            sys.modules.update(dict.fromkeys(KERNEL_PACKAGES))  # type: ignore[arg-type]
        self.dtype = getattr(torch, dtype)
        if own_process and loading.device() == "cuda" and options["gpus"]:
            torch.cuda.set_device(options["gpus"][0])
        self._load = partial(pkgutil.resolve_name(loader), folder, self.dtype, loading.Asked(**options))
        self.config, self.processor, self.model = self._load()
        self._adapters, self._ahead = adapters.Adapters(self), Ahead()
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.tokenizer_file = TokenizerFile(folder, self.tokenizer, hub_name)
        self.processor_args = processor_args or {}
        hf_inputs.check_arguments(self.processor, self.processor_args)
        backend = self.processor_args.get("backend")
        if backend and hasattr(getattr(self.processor, "image_processor", None), "backend"):
            # It is chosen when the image processor loads. In a call it is ignored.
            self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
                folder, backend=backend, trust_remote_code=options["trust_remote_code"]
            )
        self.text_skips_processor = text_skips_processor
        self.context, self.is_streamed = context, bool(options.get("streamed"))
        self.has_encoder = bool(getattr(self.config, "is_encoder_decoder", False))

    def describe(self) -> dict[str, Any]:
        settings = {
            **config_settings(self.config),
            **processor_settings(self.processor, self.processor_args),
            "end tokens": sorted(self.end_tokens),
            **({"TF32": "off"} if loading.device() == "cuda" else {}),
        }
        return described(self.dtype, settings)

    @property
    def end_tokens(self) -> list[int]:
        found = self._special("eos_token_id")
        return [found] if isinstance(found, int) else list(found or [])

    def generate(self, requests: list[Request], spool: str | None, **_schedule: Any) -> Iterator[Any]:
        """One case at a time and with no cache between them, so every schedule is the same here."""
        for index, request in adapters.by_adapter(requests):
            trace, inputs = self._prepare(request, spool)
            if trace.ran and self.model is not None:
                if request.generates:
                    trace = self._generate(request, trace, inputs)
                else:
                    tokens = [trace.prompt_ids[at] for at in request.scoring.places(len(trace.prompt_ids))]
                    tokens = (
                        tokens if request.scoring.prompt_positions else answer_ids(self.tokenizer, request)
                    )
                    target = Target(tokens, [[t] for t in tokens])
                    trace = self._score(request, trace, inputs, target) if tokens else trace
            yield index, trace

    def look_ahead(self, requests: list[Request]) -> Iterator[None]:
        self._ahead = Ahead()
        for _, request in adapters.by_adapter(requests):
            if self.model is None or self.is_streamed or not self._ahead.can_keep(self.model):
                return
            trace, inputs = self._prepare(request, None)
            if trace.ran:
                run = partial(self._score, request, trace, inputs, Target([0, 0], [[], []]))
                self._ahead.keep(self.model, request.adapter_files, run)
            yield None

    def score(
        self, requests: list[Request], targets: list[Target], spool: str | None, perturbed: bool = False
    ) -> Iterator[Any]:
        for index, shared in self._in_sharing_order(requests, targets, perturbed):
            request = requests[index]
            (trace, inputs), target = self._prepare(request, spool), targets[index]
            if trace.ran and target.output_ids:
                with (
                    perturbing(self.model, whole_drift=request.scoring.drawn_by is not None)
                    if perturbed
                    else self._ahead.used(self.model, request.adapter_files)
                ):
                    trace = self._score(request, trace, inputs, target, shared)
            yield index, trace

    def _in_sharing_order(
        self, requests: list[Request], targets: list[Target], perturbed: bool
    ) -> Iterator[tuple[int, Shared | None]]:
        """Each request's place, with a pass that it may share. An adapter's requests stay together."""
        shares = not (perturbed or self.is_streamed or self.has_encoder or self.model is None)
        for _, group in groupby(adapters.by_adapter(requests), key=lambda item: item[1].adapter_files):
            texts = {}
            for index, request in group:
                if shares and request.generates and not request.files and len(requests) > 1:
                    texts[index] = self._prepare(request, None)[0].prompt_ids
                else:
                    yield index, None
            if texts and batches.are_wanted(self.model):
                short = (at for at, ids in texts.items() if 0 < len(ids) < prefixes.SHORTEST)
                for at, batch in batches.grouped(
                    {at: texts[at] + targets[at].output_ids[:-1] for at in short}
                ):
                    del texts[at]
                    yield at, batch
            order, places = prefixes.sharing_order([*texts.values()]), [*texts]
            can = any(is_first for _, is_first in order) and prefixes.can_share(self.model)
            prefix = prefixes.SharedPrefix()
            for at, prefix.is_wanted in order:
                yield places[at], prefix if can else None

    def capture(
        self,
        requests: list[Request],
        targets: list[Target] | None,
        spool: str,
        perturbed: bool = False,
        focus: str = "",
        trial: dict[str, Any] | None = None,
        **_: Any,
    ) -> dict[str, Any]:
        """The activations of the first request, on the target's tokens or else on its own."""
        request = requests[0]
        if targets is None:
            targets = [Target.of(next(self.generate([request], None))[1])]
        trace, inputs = self._prepare(request, None)
        if trial:
            return run_trial(
                self.model, partial(self._score, request, trace, inputs, targets[0]), spool, **trial
            )
        with perturbing(self.model) if perturbed else nullcontext():
            recorder = recorder_for(self.model, focus)
            try:
                trace = self._score(request, trace, inputs, targets[0])
            finally:
                found = recorder.finish(spool)
        return {**found, "trace": trace}

    def blocks(
        self, requests: list[Request], targets: list[Target], placeholders: list[int], **how: Any
    ) -> Iterator[Any]:
        [request], [target] = requests, targets
        trace, inputs = self._prepare(request, None)
        is_media = [bool(request.files) and token in placeholders for token in trace.prompt_ids]
        is_known = any(is_media) or self.has_encoder or not request.files
        run = partial(self._score, request, trace, inputs, target)
        yield follow_case(self.model, structure.find(self.model), run, is_media if is_known else None, **how)

    def reload_model(self) -> None:
        self.model = None
        gc.collect()  # Two copies may not fit.
        self.model = self._load()[2]

    def _special(self, name: str) -> Any:
        text = self.config.get_text_config() if hasattr(self.config, "get_text_config") else self.config
        owners = (getattr(self.model, "generation_config", None), self.config, text)
        return next((value for owner in owners if (value := getattr(owner, name, None)) is not None), None)

    def _prepare(self, request: Request, spool: str | None) -> tuple[Trace, dict[str, Any]]:
        if self.model is not None:
            self._adapters.switch(request.adapter_files)
        processor = self.tokenizer if self.text_skips_processor and not request.files else self.processor
        if request.processor_args and request.files:
            hf_inputs.check_arguments(self.processor, request.processor_args)
        try:
            with video.picking(processor, request, self.processor_args) as picks:
                inputs, options = hf_inputs.prepare(processor, self.tokenizer, request, self.processor_args)
        except Exception as error:
            return not_run(error), {}
        if getattr(self.config, "prefix_lm", False) and "input_ids" in inputs:
            # HRM reads its whole prompt in both directions, but only if the caller marks it as the prefix.
            inputs["token_type_ids"] = torch.ones_like(inputs["input_ids"])
        ids = inputs["input_ids"][0].tolist() if "input_ids" in inputs else None
        prompt_ids = self._decoder_prompt(request) if self.has_encoder else ids or []
        if not prompt_ids:
            return Trace(refusal="the prompt has no tokens"), {}
        if self.context is not None and len(prompt_ids) >= self.context:
            # Transformers has no limit of its own, so this is our choice and not its refusal.
            return Trace(
                outcome="skipped",
                why=f"its {len(prompt_ids)} tokens do not fit the context of {self.context}",
            ), {}
        tensors = media_tensors(inputs) if spool else []
        pixels = [save_array(spool, to_array(tensor)) for tensor in tensors if spool] or None
        disputed = self.tokenizer_file.disputed_ids(
            options.get("text"), options.get("add_special_tokens", True)
        )
        trace = Trace(prompt_ids, ids if self.has_encoder else None, pixels, disputed_ids=disputed)
        return replace(trace, frames=video.with_times(picks, inputs, self.model)), inputs

    def _decoder_prompt(self, request: Request) -> list[int]:
        given = request.decoder_prompt or []
        ids = self.tokenizer.encode(given, add_special_tokens=False) if isinstance(given, str) else given
        start = self._special("decoder_start_token_id")
        return list(ids) if ids[:1] == [start] else [start, *ids]

    def _limit(self, request: Request, trace: Trace) -> int:
        room = request.max_tokens if self.context is None else self.context - len(trace.prompt_ids)
        return min(request.max_tokens, room)

    def _end(self, request: Request, trace: Trace, tokens: list[int]) -> tuple[str, int, str]:
        limit = self._limit(request, trace)
        return find_end(self.tokenizer, request, trace.prompt_ids, tokens, self.end_tokens, limit)

    @contextmanager
    def _running(self) -> Iterator[list[list[int]]]:
        codes: list[list[int]] = []
        for module in self.model.modules():
            if getattr(module, "rope_deltas", None) is not None:
                module.rope_deltas = None  # Qwen's models keep the last prompt's offsets.
        with torch.no_grad(), full_float32(), ExitStack() as undo:
            for hook in watch_codes(self.model, codes):
                undo.callback(hook.remove)
            yield codes

    def _on_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        place = next(self.model.parameters()).device
        return hf_inputs.to_model(inputs, loading.device() if place.type == "meta" else place, self.dtype)

    def _logits(self, **inputs: Any) -> Any:
        return self.model(**inputs).logits

    def _score(
        self,
        request: Request,
        trace: Trace,
        inputs: dict[str, Any],
        target: Target,
        shared: Shared | None = None,
    ) -> Trace:
        tokens = target.output_ids
        # The rows of logits that predict the tokens, counted from the end.
        places = [at - 1 - len(trace.prompt_ids) for at in request.scoring.places(len(trace.prompt_ids))]
        if request.scoring.prompt_positions and len(places) != len(tokens):
            return trace  # The other side's prompt is another, which the stage `prompt` shows.
        if not places:
            places = list(range(-len(tokens), 0))
            if self.has_encoder:
                inputs = {**inputs, "decoder_input_ids": torch.tensor([trace.prompt_ids + tokens[:-1]])}
            else:
                inputs = hf_inputs.extend(inputs, tokens[:-1], self.config.model_type)
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = -places[0]
        with self._running() as codes:
            inputs = self._on_device(inputs)
            if shared:
                logits = shared.logits(self._logits, inputs, -places[0])
            else:
                logits = self._logits(**inputs, use_cache=False)[0]
        if request.scoring.drawn_by is not None:
            return score_rollout(request, trace, logits[-len(tokens) :], target)
        rows = [
            _top(logits[at], request.num_logprobs, [token, *wanted])
            for at, token, wanted in zip(places, tokens, target.wanted, strict=True)
        ]
        if request.has_rule and target.reported:
            scorer = DrawScorer(request, trace.prompt_ids, self.end_tokens)
            trace = replace(trace, **scorer.score(_Rows(logits, places), target))
        return self._finish(request, trace, tokens, rows, codes)

    def _generate(self, request: Request, trace: Trace, inputs: dict[str, Any]) -> Trace:
        start, rows = len(trace.prompt_ids), []
        forced, scorer = None, DrawScorer(request, trace.prompt_ids, self.end_tokens)
        if self.has_encoder:
            inputs = {**inputs, "decoder_input_ids": torch.tensor([trace.prompt_ids])}
            forced = self._special("forced_bos_token_id") if start == 1 else None

        def watch(ids: Any, logits: Any) -> Any:
            """The only logits processor, so it sees raw logits, and one position's at a time."""
            allowed = (
                [forced] if forced is not None and ids.shape[1] == start else request.generation.allowed_ids
            )
            if request.has_rule and allowed is request.generation.allowed_ids:
                values, output = logits[0].float().cpu().numpy(), ids[0, start:].tolist()
                allowed = [scorer.choose(values, output)]
            rows.append(_top(logits[0], request.num_logprobs, allowed))
            if request.reports_processed:
                rows[-1] = scorer.processed_row(
                    logits[0].float().cpu().numpy(), ids[0, start:].tolist(), allowed
                )
            if not allowed:
                return logits
            masked = torch.full_like(logits, -torch.inf)
            masked[:, allowed] = logits[:, allowed]
            return masked

        def stops(ids: Any, _scores: Any, **_: Any) -> Any:
            ended = self._end(request, trace, ids[0, start:].tolist())[0] != "unfinished"
            return torch.tensor([ended], device=ids.device)

        # The checkpoint's sampling defaults are set aside, as they are on vLLM's side.
        ends = [
            *([] if request.sampling.get("ignore_eos") else self.end_tokens),
            *request.generation.stop_token_ids,
        ]
        greedy = transformers.GenerationConfig(
            do_sample=False,
            max_new_tokens=self._limit(request, trace),
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else None,
            decoder_start_token_id=self._special("decoder_start_token_id"),
        )
        # Whisper's own `generate` rewrites the prompt and suppresses tokens.
        plain = transformers.GenerationMixin.generate.__get__(self.model)
        generate = plain if self.config.model_type == "whisper" else self.model.generate
        own, self.model.generation_config = self.model.generation_config, greedy
        try:
            with self._running() as codes:
                sequences = generate(
                    **self._on_device(inputs),
                    logits_processor=transformers.LogitsProcessorList([watch]),
                    stopping_criteria=transformers.StoppingCriteriaList([stops] if request.stop else []),
                )
        finally:
            self.model.generation_config = own
        return self._finish(request, trace, sequences[0, -len(rows) :].tolist(), rows, codes)

    def _finish(
        self, request: Request, trace: Trace, tokens: list[int], rows: list[Any], codes: list[list[int]]
    ) -> Trace:
        trace = replace(trace, output_ids=tokens, logprobs=Logprobs.from_rows(rows), codes=codes or None)
        if not request.generates:
            return replace(trace, stop="answer", stop_at=len(tokens))
        stop, stop_at, text = self._end(request, trace, tokens)
        if request.prompt_ids and self.tokenizer.decode(request.prompt_ids[-8:]).endswith("\ufffd"):
            return replace(trace, stop=stop, stop_at=stop_at)  # Nothing says where its output's text begins.
        disputed = self.tokenizer_file.disputed_text(
            trace.prompt_ids, tokens, request.generation.skip_special_tokens
        )
        return replace(trace, stop=stop, stop_at=stop_at, text=text, disputed_text=disputed)


class _Rows(Sequence[Any]):
    """Some rows of logits as float32 arrays, each made when it is asked for."""

    def __init__(self, logits: Any, places: list[int]) -> None:
        self._logits, self._places = logits, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, at: Any) -> Any:
        return self._logits[self._places[at]].float().cpu().numpy()


def _top(logits: Any, count: int, wanted: list[int]) -> dict[int, float]:
    logprobs = logits.float().log_softmax(-1)
    ids = logprobs.topk(min(count, len(logprobs))).indices.tolist()
    ids += [token for token in wanted if token < len(logprobs)]
    return dict(zip(ids, logprobs[ids].tolist(), strict=True))
