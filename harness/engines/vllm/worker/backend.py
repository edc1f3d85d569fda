"""vLLM as an engine."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
import vllm

from harness.core.case import Arrival
from harness.core.job import SPLIT_BUDGET, Event, phases, timetable
from harness.core.request import Request, pad_prompt
from harness.core.trace import Target, Trace, save_array
from harness.engines.vllm.worker import (
    adapters,
    api,
    blocks,
    confirm,
    model,
    old,
    preload,
    probes,
    registry,
)
from harness.engines.vllm.worker.outputs import Pending, finished_items, rows_of, sampling_for, scored_trace
from harness.engines.vllm.worker.rendering import prompts, video
from harness.engines.vllm.worker.stepping import scoring, steps, traffic
from harness.engines.vllm.worker.stepping.counts import Tally
from harness.engines.worker.precision import turn_off_tf32
from harness.engines.worker.settings import config_settings, package_versions
from harness.engines.worker.tensors import to_array
from harness.engines.worker.text import answer_ids
from harness.runtime.worker import pickles, remote
from harness.runtime.worker.serve import ContextTooShort, not_run

preload.preload()

UNSPLIT = (
    f"vLLM would not run a split case at {SPLIT_BUDGET} tokens a step, so it was given more. It keeps an "
    "image that attends both ways in one step, and a recurrent model's prompt in whole blocks."
)
WITHDRAWN = -1
"""The index of a request that is sent only to be aborted."""
NO_FLOAT32 = (
    "on a GPU, vLLM has no float32 kernels for LoRA, latent attention or Gated DeltaNet, and this check "
    "needs one of them. Use --dtype bfloat16, or check it in float32 on a CPU"
)


class Backend:
    def __init__(
        self,
        folder: str,
        dtype: str,
        *,
        sizing: dict[str, Any],
        arguments: dict[str, Any],
        normalisation: dict[str, Any] | None,
        weights: bool,
        share: float,
        without_plugin: str = "",
    ) -> None:
        plugins = registry.load_plugins(without_plugin)
        if not old.IN_USE:
            confirm.has_names(vllm.LLM, "_preprocess_chat", "_preprocess_cmpl")
        if unknown := sorted(set(arguments) - api.known_arguments()):
            raise TypeError(f"vLLM {vllm.__version__} has no engine argument {', '.join(unknown)}")
        self.weights, self.normalisation = weights, normalisation
        self.can_grow = sizing["can_grow"]
        self.is_sized_here = "max_model_len" in sizing["arguments"].keys() - arguments.keys()
        self.media: dict[str, dict[str, Any]] = {}
        self.requests_made, self.is_capturing, self.expects_cold_media = 0, False, False
        self.tally: Tally | None = None
        self.samples: dict[int, int] = {}
        self.running: dict[str, Any] = {"plugins": plugins} if plugins else {}
        arguments = {"model": folder, "dtype": dtype, **sizing["arguments"], **pickles.unpacked(arguments)}
        self.overrides = arguments.get("hf_overrides")
        registry.check_syntax(architectures := registry.asked_for(arguments))
        registry.inspect_here(architectures if api.on_cpu() else [])
        if not weights:
            self.llm = api.start_front_end(arguments)
            return
        arguments = {
            **api.default_arguments(sizing["kv_bytes"], share, arguments),
            **arguments,
        }
        if dtype == "float32" and api.on_gpu():
            if sizing["lacks_float32_on_gpu"] and (
                arguments.get("enable_lora") or os.environ.get("VLLM_MLA_DISABLE") != "1"
            ):
                raise ValueError(NO_FLOAT32)
            self.running["TF32"] = turn_off_tf32()
        if api.on_cpu() and arguments.get("enforce_eager"):
            # Even in eager mode vLLM compiles a helper that ranks tokens: 25 s, and a C++ compiler.
            os.environ["TORCH_COMPILE_DISABLE"] = "1"
            torch.compiler.set_stance("force_eager")
        self.llm = api.start(arguments)
        self.adapters = adapters.Adapters(self.llm, api.on_cpu())
        self.normalisation = api.on_workers(self.llm, probes.install, normalisation)[0]
        self.running |= api.on_workers(self.llm, model.how_it_runs)[0]

    def describe(self) -> dict[str, Any]:
        config = api.model_config(self.llm)
        engine = {"quantisation": None, **api.engine_facts(self.llm).shown()} if self.weights else {}
        return {
            "engine": "vllm",
            "version": vllm.__version__,
            "dtype": str(config.dtype).removeprefix("torch."),
            "device": api.device_name() if self.weights else "cpu",
            "packages": package_versions(),
            "settings": {
                **config_settings(config.hf_config),
                **api.input_settings(self.llm, self.overrides),
                **engine,
                **self.running,
            },
        }

    def generate(
        self,
        requests: list[Request],
        spool: str | None,
        schedule: str = "batch",
        cold: bool = True,
        samples: Sequence[int] = (),
        arrivals: list[dict[str, Any]] | None = None,
    ) -> Iterator[Any]:
        """`samples` has each request's `n`."""
        if cold:
            self._reset(requests)
        if not self.weights:
            for index, request in enumerate(requests):
                pending, _ = self._render(index, request, None, spool)
                yield index, self._with_media(pending)
            return
        # Users ask for prompt logprobs with the prompt already in the cache, which vLLM must then pass over.
        if first := [r.for_one_token() for r in requests if r.scoring.prompt_positions]:
            yield from (None for _ in self._run(first, [None] * len(first), spool))
        self.tally, self.samples = Tally(self.llm), dict(enumerate(samples))
        try:
            if arrivals:
                yield from self._run_wave(requests, [Arrival(**one) for one in arrivals], spool)
            else:
                budget = self._budget(SPLIT_BUDGET if schedule == "split" else None)
                yield from self._run(requests, [None] * len(requests), spool, budget)
            yield self.tally.report()
        finally:
            self.tally, self.samples = None, {}

    def score(self, requests: list[Request], targets: list[Target], spool: str | None) -> Iterator[Any]:
        self._reset(requests)
        yield from self._run(requests, [target.output_ids for target in targets], spool)

    def capture(
        self,
        requests: list[Request],
        targets: list[Target] | None,
        spool: str,
        schedule: str = "batch",
        focus: str = "",
    ) -> dict[str, Any]:
        """The activations of the first request, while all of them run together."""
        api.on_workers(self.llm, probes.begin_capture, str(self.requests_made), focus)
        self.is_capturing = True
        try:
            run = self.score(requests, targets, None) if targets else self.generate(requests, None, schedule)
            traces: dict[int, Trace] = dict(item for item in run if isinstance(item, tuple))
        finally:
            self.is_capturing = False
            found = api.on_workers(self.llm, probes.end_capture, spool)[0]
        return {**found, "trace": traces[0]}

    def blocks(
        self,
        requests: list[Request],
        folder: str,
        schedule: str,
        watched: list[int],
        towers: bool,
        uncached: bool,
    ) -> Iterator[Any]:
        """Run them, with the stream between the blocks written to `folder`. Nothing runs if it is hidden."""
        if (
            uncached and not old.IN_USE
        ):  # Requests of one batch share a prefix, whose rows only the first has.
            requests = [
                r.generating(sampling={**r.sampling, "skip_reading_prefix_cache": True}) for r in requests
            ]
        batches = self.adapters.batches([(at, request, None) for at, request in enumerate(requests)])
        order = [item[0] for batch in batches for item in batch]
        names = {at: str(self.requests_made + order.index(at)) for at in watched}
        self.is_capturing = True
        try:
            if api.on_workers(self.llm, blocks.begin, folder, list(names.values()), towers, False)[0]:
                for item in self.generate(requests, None, schedule):
                    is_watched = isinstance(item, tuple) and item[0] in names
                    yield {"at": item[0], "name": names[item[0]], "trace": item[1]} if is_watched else None
        finally:
            self.is_capturing = False
            api.on_workers(self.llm, blocks.end)

    def apply_model(self, function: str, search_path: list[str]) -> str:
        """A user's function crosses as a pickle, and so do its results. Traces never do."""
        results = api.on_workers(self.llm, probes.apply_function, base64.b64decode(function), search_path)
        return pickles.dumps(results)

    def remote(self, message: str, search_path: list[str], resets: bool) -> dict[str, Any]:
        if resets:
            self._reset([])
            api.on_workers(self.llm, probes.drain, None)
        self.expects_cold_media = False
        return remote.answer(self.llm, message, search_path)

    def shut_down(self) -> None:
        api.shut_down(self.llm)

    def _reset(self, requests: list[Request]) -> None:
        self.media.clear()
        if self.weights:
            self.adapters.keep_only(requests)
            api.reset_caches(self.llm)
            self.expects_cold_media = not old.IN_USE

    def _run(
        self, requests: list[Request], scored: list[Any], spool: str | None, budget: int | None = None
    ) -> Iterator[Any]:
        everything = [(at, *pair) for at, pair in enumerate(zip(requests, scored, strict=True))]
        batches = self.adapters.batches(everything)
        for batch in batches:
            yield from self._run_together(batch, spool, budget)
        if len(batches) > 1:
            yield adapters.ONE_AT_A_TIME

    def _run_together(self, batch: list[Any], spool: str | None, budget: int | None) -> Iterator[Any]:
        api.on_workers(self.llm, probes.drain, spool)
        running: dict[str, Pending] = {}
        rows = scoring.most_rows(self.llm)
        for index, request, tokens in batch:
            name, (pending, rendered) = self._new_name(), self._render(index, request, tokens, spool)
            length = len(pending.trace.prompt_ids) + len(pending.scored or ())
            if budget or length <= rows or not (pending.scored or request.scores_prompt):
                yield self._add(name, pending, rendered, running)
                continue
            # It runs alone, so that no other prompt is split. vLLM's cache of images needs the order kept.
            yield from self._step(running, spool, None)
            splits = api.engine_facts(self.llm).splits_prefills
            if splits or not (yield from self._by_token(name, pending, rendered)):
                yield self._add(name, pending, rendered, running)
                yield from self._step(running, spool, rows if splits else None)
        if (yield from self._step(running, spool, budget)) != budget:
            yield UNSPLIT

    def _run_wave(self, requests: list[Request], arrivals: list[Arrival], spool: str | None) -> Iterator[Any]:
        api.on_workers(self.llm, probes.drain, spool)
        api.on_workers(self.llm, traffic.reseed)
        running: dict[str, Pending] = {}
        copies: dict[int, str] = {}

        def happen(event: Event) -> tuple[int, Trace] | None:
            if event.what == "abort":
                if running.pop(copies[event.at], None) and self.tally:
                    self.llm.llm_engine.abort_request([copies[event.at]])
                    self.tally.counts["aborted"] += 1
                return None
            name, (pending, rendered) = (
                self._new_name(),
                self._render(event.at, requests[event.at], None, spool),
            )
            if event.what == "copy":
                copies[event.at], pending.index = name, WITHDRAWN
            return self._add(name, pending, rendered, running)

        with traffic.confined(self.llm, arrivals[0].room) as ballast:
            for phase in phases(arrivals):
                events = timetable(arrivals, phase)
                while events:  # An idle engine takes no steps, so the next arrival is then at once.
                    clock = events[0].step - 1
                    stepping = self._step(running, spool, self._budget(arrivals[0].budget), ballast.lighten)
                    for item in chain([None], stepping):
                        clock += item is None
                        found = [item]
                        while item is None and events and events[0].step <= clock:
                            found.append(happen(events.pop(0)))
                        yield from (one for one in found if not one or one[0] != WITHDRAWN)

    def _new_name(self) -> str:
        self.requests_made += 1
        return str(self.requests_made - 1)

    def _budget(self, wanted: int | None) -> int | None:
        return wanted if wanted and api.engine_facts(self.llm).splits_prefills else None

    def _by_token(self, name: str, pending: Pending, rendered: Any) -> Generator[Any, None, bool]:
        """Score its tokens with no prompt logprobs, if that can be done. A capture needs them in one pass."""
        request, prompt, tokens = pending.request, pending.trace.prompt_ids, pending.scored
        if not tokens or self.is_capturing or not scoring.can_go_by_token(self.llm, request):
            return False
        lora = request.adapter_files and self.adapters.request_for(request.adapter_files)
        if isinstance(lora, Trace) or len(prompt + tokens) > api.model_config(self.llm).max_model_len:
            return False
        rows = yield from scoring.by_token(self.llm, name, rendered, lora, prompt, tokens)
        yield pending.index, scored_trace(pending, pending.trace, rows_of(rows))
        return True

    def _add(
        self, name: str, pending: Pending, rendered: api.Rendered | None, running: dict[str, Pending]
    ) -> tuple[int, Trace] | None:
        """Hand it to vLLM. If it cannot run, give its index and its trace."""
        files = pending.request.adapter_files
        lora = files and self.adapters.request_for(files)
        try:
            if isinstance(lora, Trace):
                pending.trace = lora
            elif rendered is not None:
                api.add_request(self.llm, name, rendered, lora, **sampling_for(self.llm, pending))
                running[name] = pending
        except Exception as error:
            pending.trace = not_run(error)
        return None if name in running else (pending.index, pending.trace)

    def _step(
        self,
        running: dict[str, Pending],
        spool: str | None,
        budget: int | None,
        when_stuck: Callable[[], None] = lambda: None,
    ) -> Generator[Any, None, int | None]:
        """Until all have finished. Gives the budget of tokens a step that they needed."""
        stepper = steps.Stepper(self.llm, budget, self.tally, when_stuck)
        for finished in stepper.steps():
            if finished and spool:
                for key, item in api.on_workers(self.llm, probes.drain, spool)[0].items():
                    self.media.setdefault(key, {}).update(item)
            for output in finished:
                pending = running.pop(output.request_id)
                yield from finished_items(pending, self._with_media(pending), output)
            yield None
        return stepper.budget

    def _render(
        self, index: int, request: Request, scored: list[int] | None, spool: str | None
    ) -> tuple[Pending, api.Rendered | None]:
        is_cold = self.expects_cold_media
        self.expects_cold_media &= not request.files
        try:
            with video.picking(self.llm, request.videos) as picks:
                rendered = prompts.render(self.llm, request)
        except Exception as error:
            return Pending(index, request, self._not_run(error), [], None), None
        if is_cold:
            confirm.media_is_fresh(rendered.decoder.get("mm_kwargs") or {})
        if scored is None and request.scoring.answer is not None and self.weights:
            scored = answer_ids(api.tokenizer(self.llm), request)
        prompt_ids = pad_prompt(list(rendered.decoder["prompt_token_ids"]), request.length)
        needs = len(prompt_ids) + (len(scored) if scored else request.max_tokens)
        if self.weights and self.can_grow and needs > api.model_config(self.llm).max_model_len:
            raise ContextTooShort(needs)
        rendered.decoder["prompt_token_ids"] = prompt_ids + (scored or [])[:-1]
        media = []
        for key, tensors in rendered.media(api.model_config(self.llm).hf_config.model_type) if spool else []:
            item = self.media.setdefault(key, {}) if key else {}
            if tensors and spool and "pixels" not in item:
                item["pixels"] = [save_array(spool, to_array(t, self.normalisation)) for t in tensors]
            media.append(item)
        trace = Trace(prompt_ids, rendered.encoder_ids, frames=video.with_steps(picks, rendered))
        return Pending(index, request, trace, media, scored, self.samples.get(index, 1)), rendered

    def _not_run(self, error: Exception, needs: int = 0) -> Trace:
        """The context was sized from the cases' text. If that fell short, it is no refusal of vLLM's."""
        trace = not_run(error)
        if trace.is_too_long and self.can_grow and self.is_sized_here:
            raise ContextTooShort(max(needs, api.model_config(self.llm).max_model_len + 1))
        return trace

    def _with_media(self, pending: Pending) -> Trace:
        pixels = [path for item in pending.media for path in item.get("pixels", [])]
        codes = [item["codes"] for item in pending.media if "codes" in item]
        unseen = (
            bool(pixels) and self.weights and not all(item.get("reached_model") for item in pending.media)
        )
        return replace(pending.trace, pixels=pixels or None, codes=codes or None, from_front_end=unseen)
