"""How a `VllmRunner` starts its engine and gets a call to it.

A call takes one of two ways. As a `Request`, it suits any engine, and the engine grows to fit it. Through
`LLM`'s own methods it needs a local vLLM, and can hold whatever vLLM takes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.request import Request
from harness.core.trace import Trace
from harness.engines.base import Capability, Side
from harness.engines.local.engine import LocalEngine, LocalSession
from harness.engines.sides import default_candidate
from harness.media import MEDIA
from harness.runtime.process import WorkerError
from harness.runtime.worker import pickles, remote
from harness.vllm_compat.base import Runner
from harness.vllm_compat.llm_calls import Call
from harness.vllm_compat.prompts import Input, as_input, beyond_request, media_in
from harness.vllm_compat.proxy import LLM, Link, Proxy, engine_error
from harness.vllm_compat.pytest_run import is_strict
from harness.vllm_compat.strict import Watch

RUN_THE_MODEL = ("generate", "chat", "beam_search", "embed", "classify", "score", "encode", "reward")
ONLY_READ = ("get_tokenizer", "get_metrics", "get_world_size", "get_default_sampling_params")


class VllmDriver(Runner):
    def __init__(self, model: str, dtype: Any, engine_args: dict[str, Any]) -> None:
        super().__init__(
            model,
            dtype=dtype,
            trust_remote_code=engine_args.pop("trust_remote_code", False),
            processor_args=engine_args.pop("mm_processor_kwargs", None),
            engine_args=engine_args,
        )
        given = self._options.engine_args
        self._find_families(needs_weights=given.get("load_format") not in ("dummy", "mistral"))
        self._keeps_caches = given.get("enable_prefix_caching") is True
        self._link: Link | None = None
        self._watch: Watch | None = None
        try:
            self._session = session = self._start(self._vllm_side())
            session.setup()
        except BaseException as error:
            self._close()
            if isinstance(error, WorkerError) and error.kinds:
                raise engine_error(str(error), error.kinds) from None
            raise
        if isinstance(session, LocalSession) and session.side.can(Capability.APPLY_MODEL):
            self._link = Link(session, self)
            self._stack.callback(self._link.close)
            # Its counters would tell a later test of this one's requests.
            session.patched |= given.get("disable_log_stats") is False
        if is_strict():
            self._watch = Watch(session, self._options, self._link)
            self._stack.callback(self._watch.check)

    @property
    def llm(self) -> Any:
        """Stands for vLLM's `LLM`, which is in the worker."""
        proxy = Proxy(self._linked("`llm`"), LLM, "vllm:LLM")
        vars(proxy)["_runner"] = self  # It keeps its runner open, for a test that holds on to nothing else.
        return proxy

    @property
    def _engine(self) -> Any:
        if self._link:
            self._link.needs_reset = True  # A check is about to use its caches.
        return super()._engine

    def _vllm_side(self) -> Side:
        family, given = self._candidate_family, self._options.engine_args
        engine = self._live(self._options.candidate or default_candidate(family, []))
        path = engine.search_path if isinstance(engine, LocalEngine) else []
        side = self._side(engine, family, replace(self._options, engine_args=pickles.packed(given, path)))
        wants_more = given.get("runner") == "pooling" or given.get("load_format") == "mistral"
        if not (wants_more and side.checkpoint.revision and side.can(Capability.ENGINE_ARGS)):
            return side
        # vLLM may need files that we leave on the Hub, and fetches them if it has the name.
        named = {"model": side.checkpoint.name, "revision": given.get("revision") or self._options.revision}
        return replace(side, engine_args=named | side.engine_args)

    def _linked(self, what: str) -> Link:
        if not (self._link and self._link.is_open):
            raise InputError(f"{what} needs an open runner with a local vLLM. Leave out --parity-candidate.")
        return self._link

    def _needs_llm(self, inputs: Sequence[Input], has_keywords: bool, prefers: bool = False) -> bool:
        """Whether a greedy call goes through `LLM.generate`. There, vLLM applies the test's own limits."""
        if has_keywords or self._link is None:
            return has_keywords
        if any(map(beyond_request, inputs)):
            return True
        media = [(name, item) for one in inputs for name, items in media_in(one).items() for item in items]
        has_files = any(isinstance(item, str | Path) for _, item in media)
        if not inputs or has_files or self._candidate_family.checkpoint.config.get("is_encoder_decoder"):
            return False
        has_own = self._keeps_caches or self._options.engine_args.get("max_model_len")
        return bool(prefers or has_own or any(name == "audio" for name, _ in media))

    def _run(self, inputs: Sequence[Input], **fields: Any) -> list[Trace]:
        traces = super()._run(inputs, **fields)
        if self._link:
            self._link.needs_reset = False
        if self._watch:
            requests = [self._request(one, self._watch.folder, {**fields, "adapter": None}) for one in inputs]
            self._watch.saw(list(zip(requests, traces, strict=True)))
        return traces

    def _outputs(self, method: str, *arguments: Any, **keywords: Any) -> list[Any]:
        """What a method of `LLM` gives, as plain data."""
        link = self._linked(f"This call of {method}")
        link.needs_reset |= not self._keeps_caches
        return self._run_model(Call(method, arguments, keywords), as_data=True)

    def _call_llm(self, method: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """A test has called a method of `llm`."""
        if method in RUN_THE_MODEL:
            return self._run_model(Call(method, arguments, keywords), as_data=False)
        if method == "apply_model":
            return self._apply_model(*arguments, **keywords)
        link = self._linked("`llm`")
        if self._watch and method.startswith("enqueue"):
            self._watch.skip(f"what llm.{method} generated")
        return link.send(_method(link, method), arguments, keywords, harmless=method in ONLY_READ)

    def _run_model(self, call: Call, as_data: bool) -> Any:
        link, session = self._linked("`llm`"), self._session
        assert session is not None
        session.prepare([Job(0, "", request) for request in _sizes(call)])
        method, is_warm = _method(link, call.method), not link.needs_reset
        function, arguments = (remote.call_for_data, [method]) if as_data else (method, [])
        outputs = link.send(function, [*arguments, *call.arguments], call.keywords, harmless=True)
        # An adapter stays loaded under its number, and sampling with no seed moves the engine's own on.
        session.patched |= call.leaves_state
        if self._watch:
            self._watch.saw_call(call, outputs, is_warm)
        return outputs

    def _apply_model(self, func: Callable[[Any], Any]) -> list[Any]:
        link = self._linked("apply_model")
        assert self._session is not None
        self._before_change()
        link.needs_reset |= not self._keeps_caches
        return self._session.apply_model(func)

    def _before_change(self) -> None:
        """What has been generated is checked while the engine is still the one that generated it."""
        if self._watch:
            self._watch.check()


def _method(link: Link, name: str) -> Proxy:
    return Proxy(link, (*LLM, (getattr, name)))


def _sizes(call: Call) -> Iterator[Request]:
    """Requests that need as large an engine as the call's prompts do. They are never run."""
    for prompt, sampling in zip(call.prompts, call.sampling, strict=False):
        if call.method == "chat":
            parts = [p for m in prompt if isinstance(m.get("content"), list) for p in m["content"]]
            kinds = [str(part.get("type") or next(iter(part))) for part in parts if isinstance(part, Mapping)]
            counts = Counter(name for kind in kinds for name in MEDIA if name in kind)
            texts = [m.get("content") for m in prompt]
            texts += [p.get("text") for p in parts if isinstance(p, Mapping)]
            length = sum(len(text.encode(errors="replace")) for text in texts if isinstance(text, str))
        else:
            one = as_input(prompt)
            counts = Counter({name: len(items) for name, items in media_in(one).items() if name in MEDIA})
            forms = (one.get(key) for key in ("prompt", "prompt_token_ids", "prompt_embeds"))
            length = max((len(form) for form in forms if form is not None), default=0)
        media: dict[str, Any] = {MEDIA[name].field: [""] * count for name, count in counts.items()}
        logprobs = max(sampling.get("logprobs") or 0, sampling.get("prompt_logprobs") or 0)
        yield Request.of(
            length=length, max_tokens=sampling.get("max_tokens") or 16, num_logprobs=logprobs, **media
        )
