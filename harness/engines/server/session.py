"""A check's requests to a vLLM server."""

from __future__ import annotations

import base64
import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from harness.core.errors import EngineError, InputError
from harness.core.job import Fan, Job, fans, phases
from harness.core.request import Generate, Request, pad_prompt
from harness.core.responses import Response
from harness.core.result import Coverage, Setup
from harness.core.secrets import hide
from harness.core.trace import Logprobs, Target, Trace
from harness.engines.base import Session, Side, Traces
from harness.engines.context_limit import own_limit
from harness.engines.server.client import Client, Rejected
from harness.engines.server.generations import read_generations
from harness.engines.server.metrics import counts_in, facts_in
from harness.engines.server.models import ServedModels
from harness.engines.server.pooling import pool_on_server
from harness.engines.server.responses import added_up, read_choice, with_logprobs
from harness.engines.server.scoring import finite, is_large, score_by_token
from harness.engines.server.video import video_part
from harness.engines.worker.text import plain_messages, with_arguments

CONCURRENCY = 8
SECONDS_A_STEP = 0.01
"""A server's steps cannot be seen, so traffic goes by the clock."""
NEUTRAL_DEFAULTS = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
NEUTRAL_DEFAULTS |= {"top_p": 1.0, "top_k": 0, "min_p": 0.0}
FOR_THE_SERVER_TO_SET = {
    "chat_template": "The server takes no chat template in a request, so it used its own.",
    "mm_processor_kwargs": "The server takes no processor arguments in a request, so it used its own.",
}
"""Most servers take these only at their start. Their own are then checked against the user's."""

T = TypeVar("T")


class ServerSession(Session):
    def __init__(self, side: Side, client: Client) -> None:
        super().__init__(side)
        self._client, self._checkpoint, self._processor_args = client, side.checkpoint, side.processor_args
        self._withheld: set[str] = set()
        self._parses_tools = True
        self._gives_spare_logprob = True
        self._counts: Coverage | None = None

    def setup(self) -> Setup:
        version = ""
        with suppress(Rejected, EngineError, KeyError, TypeError):
            version = str(self._client.call("/version")["version"])
        settings = {
            "served model": self._served.base["id"],
            "context": self._served.base.get("max_model_len"),
            **facts_in(self._client.text("/metrics")).shown(),
        }
        arguments = {"processor": hide(self._processor_args)} if self._processor_args else {}
        name, url = self.side.served_name or self._checkpoint.name, self._client.url
        return Setup("vllm server", version, self._dtype(), url, name, arguments=arguments, settings=settings)

    def _dtype(self) -> str:
        if (dtype := self.side.dtype) == "auto":
            dtype = self._guess_dtype()
            self.notes += [f"By the spacing of its logprobs, the server runs {dtype}. If not, give --dtype."]
        return dtype

    def _guess_dtype(self) -> str:
        """A server does not say. But 16-bit logits lie on a coarse grid, and so do the gaps between them."""
        request = Request(prompt="The quick brown fox", ask=Generate(8))
        gaps = np.diff(self._generate(request).logprobs.values.astype(float)) * 2**11
        if not gaps.size or np.mean(np.abs(gaps - gaps.round()) < 0.02) < 0.5:
            return "float32"
        is_finer = self._checkpoint.dtype == "float16" or np.mean(gaps.round() % 16 == 0) < 0.5
        return "float16" if is_finer else "bfloat16"

    def generate(self, jobs: Sequence[Job], spool: Path | None) -> Traces:
        # A server's prefix cache cannot be reset, but a new salt finds nothing in it.
        salt, fanned = uuid.uuid4().hex, fans(jobs)
        scores = any(job.request.scores_prompt for job in jobs)
        arrivals = [fan.sent.arrival for fan in fanned if fan.sent.schedule == "traffic" and fan.sent.arrival]
        before = counts_in(self._client.text("/metrics")) if self._counts else {}
        for phase in phases(arrivals) or [list(range(len(fanned)))]:
            of_job = {fanned[at].sent.index: fanned[at] for at in phase}
            sent = [fan.sent for fan in of_job.values()]
            for job, traces in self._each(sent, partial(self._arrive, of_job, salt), scores):
                # A request that did not run has one trace for all of its samples.
                yield from ((one, traces[n % len(traces)]) for n, one in of_job[job.index].samples.items())
        for name, count in counts_in(self._client.text("/metrics") if before else "").items():
            setattr(self._counts, name, (getattr(self._counts, name) or 0) + count - before.get(name, 0))

    @contextmanager
    def counting(self) -> Iterator[Coverage]:
        self._counts = Coverage()
        try:
            yield self._counts
        finally:
            self._counts = None

    def respond(self, body: dict[str, Any], chunk: int = 0) -> Response:
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = {"model": self._served.base["id"], "return_token_ids": True, **body}
        body |= {"return_tokens_as_token_ids": False, "cache_salt": uuid.uuid4().hex}
        try:
            if chunk:
                body |= {"stream_options": {"include_usage": True}, "stream_interval": chunk}
                answer = added_up(self._client.events(route, body))
            else:
                answer = self._client.call(route, body, takes_500=True)
            if "error" in answer:
                return Response(chunk=chunk, error=f"HTTP 500: {answer['error']}"[:500])
            response = read_choice(answer, 0, self._checkpoint)
            return replace(with_logprobs(response, answer, bool(body.get("echo"))), chunk=chunk)
        except Rejected as error:
            return Response(chunk=chunk, error=str(error))
        except (LookupError, TypeError, AttributeError) as error:
            return Response(chunk=chunk, error=f"HTTP 200, in no form that a client knows ({error!r})")

    def render(self, body: dict[str, Any]) -> list[int]:
        with suppress(Rejected, KeyError, TypeError):
            asked = {"model": self._served.base["id"], **body}
            return list(self._client.call("/tokenize", asked, takes_500=True)["tokens"])
        return []

    def _arrive(self, of_job: Mapping[int, Fan], salt: str, job: Job) -> list[Trace]:
        if job.schedule == "traffic" and job.arrival:
            time.sleep(job.arrival.step * SECONDS_A_STEP)
            if job.arrival.withdrawn:
                route, body = self._body(job.request)
                chunks = self._client.events(route, {**body, "cache_salt": salt})
                with closing(chunks), suppress(Rejected):
                    if next(chunks, None) and self._counts:
                        self._counts.aborted = (self._counts.aborted or 0) + 1
        return self._samples(job.request, salt, of_job[job.index].n)

    def score(
        self, jobs: Sequence[Job], targets: Sequence[Target], spool: Path | None, perturbed: bool = False
    ) -> Traces:
        tokens = {job.index: target.output_ids for job, target in zip(jobs, targets, strict=True)}
        return self._each(jobs, lambda job: self._score(job.request, tokens[job.index]), scores=True)

    @cached_property
    def _served(self) -> ServedModels:
        return ServedModels(self._client, self.side)

    def _each(
        self, jobs: Sequence[Job], run: Callable[[Job], T], scores: bool = False
    ) -> Iterator[tuple[Job, T]]:
        # With LoRA on a CPU, a request for prompt logprobs that shares a batch ends the server.
        in_turn = (self._served.has_loras and scores) or any(job.schedule == "warm" for job in jobs)
        at_once = len(jobs) if any(job.schedule == "traffic" for job in jobs) else CONCURRENCY
        threads = ThreadPoolExecutor(1 if in_turn else at_once)
        try:
            futures = {threads.submit(run, job): job for job in jobs}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _generate(self, request: Request) -> Trace:
        return self._samples(request, uuid.uuid4().hex, 1)[0]

    def _samples(self, request: Request, salt: str, n: int) -> list[Trace]:
        if request.pools:
            return [pool_on_server(self._client, self._served.base["id"], request, salt)]
        if not request.generates:
            return [self._score(request, []) if request.scoring.prompt_positions else self._answer(request)]
        if request.length is not None:
            plain = self._generate(replace(request.for_one_token(), length=None))
            if not plain.ran:
                return [plain]
            request = replace(
                request, messages=None, chat={}, prompt_ids=pad_prompt(plain.prompt_ids, request.length)
            )
        route, body = self._body(request)
        try:
            answer = self._client.call(route, {**body, "cache_salt": salt} | ({"n": n} if n > 1 else {}))
            return read_generations(answer, request, n, self._checkpoint)
        except Rejected as error:
            if self._can_retry(request, body, error):
                return self._samples(request, salt, n)
            refused = self._refusal(error)
            return self._samples(short, salt, n) if (short := self._clipped(request, refused)) else [refused]
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise EngineError(
                f"The server's answer lacks token ids or logprobs ({error!r}). "
                "It must be a vLLM that knows return_token_ids."
            ) from None

    def _answer(self, request: Request) -> Trace:
        tokenizer, text = self._checkpoint.tokenizer, request.scoring.answer
        tokens = tokenizer.encode(text, add_special_tokens=False).ids if tokenizer else []
        trace = self._score(request, tokens) if tokens else Trace()
        unable = Trace.failed("the server cannot score a case's own answer. Use a local vLLM")
        return replace(trace, stop="answer") if len(trace.logprobs) or trace.refused else unable

    def _clipped(self, request: Request, refused: Trace) -> Request | None:
        """Where the model's own context ends, local engines cut the output short, and a server refuses."""
        context = self.side.engine.context
        if not (refused.is_too_long and context and request.max_tokens > 1) or own_limit(self.side):
            return None
        first = self._generate(request.for_one_token())
        room = context - len(first.prompt_ids)
        return request.generating(max_tokens=room) if first.ran and 0 < room < request.max_tokens else None

    def _can_retry(self, request: Request, body: dict[str, Any], error: Rejected) -> bool:
        """Whether the server turned down a field that it leaves to how it was started."""
        words = str(error).replace("-", "_")
        for name, note in FOR_THE_SERVER_TO_SET.items():
            if name in body and name in words and "trust_request" in words:
                self._withheld.add(name)
                self.notes.append(note)
                return True
        if "tools" in body and body.get("tool_choice", "auto") == "auto" and "tool_call_parser" in words:
            self._parses_tools = False
            self.notes.append("The server has no tool parser, so tools were sent with tool_choice none.")
            return True
        asked_a_spare = body.get("top_logprobs", 0) > request.num_logprobs
        if "logprobs" in words and asked_a_spare and not request.has_rule:
            self._gives_spare_logprob = False
            return True
        return False

    def _score(self, request: Request, tokens: list[int]) -> Trace:
        """The OpenAI routes take tokens only without images, so images go by vLLM's token routes."""
        first = self._generate(request.for_one_token())
        if not first.ran:
            return first
        ids, count = first.prompt_ids + tokens, request.num_logprobs
        places = request.scoring.places(len(ids)) or range(len(first.prompt_ids), len(ids))
        if len(ids) >= (own_limit(self.side) or math.inf):
            return Trace(refusal=f"its {len(ids)} tokens leave no room within the server's max_model_len")
        try:
            scored, texts = None, None
            if tokens and not request.files and is_large(len(ids), self._checkpoint):
                scored = score_by_token(self._client, self._served.name_for(request), ids, places, count)
            if not scored:
                rows = self._prompt_rows(request, ids)
                scored = [{int(k): finite(v["logprob"]) for k, v in rows[at].items()} for at in places]
                texts = [rows[at].get(str(ids[at]), {}).get("decoded_token") or "" for at in places]
        except (Rejected, LookupError, TypeError, AttributeError, ValueError):
            return Trace(refusal="the server gives none") if request.scoring.prompt_positions else Trace()
        tokens = [ids[at] for at in places]
        trace = Trace(
            first.prompt_ids, output_ids=tokens, logprobs=Logprobs.from_rows(scored), stop_at=len(tokens)
        )
        return replace(trace, token_texts=texts) if request.scoring.prompt_positions else trace

    def _prompt_rows(self, request: Request, ids: list[int]) -> list[dict[str, Any]]:
        count = request.num_logprobs
        if request.files:
            rendered = self._client.call("/v1/chat/completions/render", self._body(request)[1])
            sampling = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": count}
            body = {**rendered, "token_ids": ids, "sampling_params": sampling}
            rows = self._client.call("/inference/v1/generate", body)["prompt_logprobs"]
        else:
            body = {"prompt": ids, "max_tokens": 1, "prompt_logprobs": count}
            body["model"] = self._served.name_for(request)
            rows = self._client.call("/v1/completions", body)["choices"][0]["prompt_logprobs"]
        return list(rows)

    def _body(self, request: Request) -> tuple[str, dict[str, Any]]:
        body: dict[str, Any] = {
            "model": self._served.name_for(request),
            "temperature": 0,
            "max_tokens": request.max_tokens,
            "stop": request.stop,
            "allowed_token_ids": request.generation.allowed_ids or None,
            "skip_special_tokens": request.generation.skip_special_tokens,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            # Only the checkpoint's own defaults are set aside. A penalty that the server adds must show.
            **{k: v for k, v in NEUTRAL_DEFAULTS.items() if k in self._checkpoint.generation_config},
            **request.sampling,
        }
        if request.generation.stop_token_ids:
            body["stop_token_ids"] = request.generation.stop_token_ids
        if request.add_special_tokens is not None:
            body["add_special_tokens"] = request.add_special_tokens
        if request.messages is None:
            prompt = request.prompt_ids or request.prompt
            return "/v1/completions", {**body, "prompt": prompt, "logprobs": request.num_logprobs}
        parts = {"image": map(_image_part, request.images), "video": map(video_part, request.videos)}
        messages: list[Any] = [
            {**m, "content": [next(parts[p["type"]]) if p["type"] in parts else p for p in m["content"]]}
            for m in with_arguments(request.messages, as_text=True)
        ]
        if request.files and (processor_args := self._processor_args | request.processor_args):
            body["mm_processor_kwargs"] = processor_args
        # This route counts the chosen token among those asked for. If it is not one of the best, one is lost.
        spare = self._gives_spare_logprob or request.has_rule
        body.update(request.chat, logprobs=True, top_logprobs=request.num_logprobs + spare)
        if "tools" in body and body.get("tool_choice", "auto") == "auto" and not self._parses_tools:
            body["tool_choice"] = "none"
        body["messages"] = messages if request.files else plain_messages(messages)
        return "/v1/chat/completions", {k: value for k, value in body.items() if k not in self._withheld}

    def _refusal(self, error: Rejected) -> Trace:
        if "logprobs" in str(error):
            raise InputError(
                f"The server will not give that many logprobs ({error}). "
                "Lower --num-logprobs, or start it with a higher --max-logprobs."
            )
        if error.status not in (400, 422):
            raise EngineError(f"The server at {self._client.url} answered {error}")
        return Trace(refusal=str(error))


def _image_part(path: str) -> dict[str, Any]:
    data = base64.b64encode(Path(path).read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/{Path(path).suffix[1:]};base64,{data}"}}
