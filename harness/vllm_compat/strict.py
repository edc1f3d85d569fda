"""`--parity-strict`: the full check of what a `VllmRunner` has generated for a test.

The check judges the outputs that the test got. It waits until the runner closes, the test ends or the engine
is about to be changed, because it resets the engine's caches.
"""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.options import GATES, Options
from harness.core.request import Request
from harness.core.result import Setup
from harness.core.trace import Target, Trace
from harness.engines.base import Preset, Session, Side, Traces
from harness.engines.lent import LentEngine
from harness.report.terminal import ReadableResult
from harness.running.check import run_check
from harness.runtime.pool import Footprint
from harness.runtime.scratch import scratch_folder
from harness.vllm_compat.llm_calls import Call, Unchecked, as_trace
from harness.vllm_compat.proxy import LLM, Link, Proxy
from harness.vllm_compat.pytest_run import is_strict, leave

PASSED_ON = ("reference", "candidate_model", "trust_remote_code", "explain", "no_cache", "timeout", "known")
"""The options that say how to check, and not what."""
ANOTHER_MODEL = (
    *("hf_overrides", "logits_processors", "default_mm_loras", "disable_sliding_window"),
    *("tokenizer", "skip_tokenizer_init", "chat_template", "media_io_kwargs", "video_pruning_rate"),
)
"""With one of these engine arguments, vLLM is not meant to compute what the checkpoint does."""
LOGPROBS = 5

_waiting: list[Watch] = []


def check_waiting() -> None:
    """For the runners that outlive a test."""
    while _waiting:
        _waiting[0].check()


class Watch:
    """Keeps what one runner generates, until it has been checked."""

    def __init__(self, session: Session, options: Options, link: Link | None) -> None:
        self._session, self._link = session, link
        kept = {name: getattr(options, name) for name in (*PASSED_ON, *GATES, "tolerance")}
        self._options = Options(options.model, revision=options.revision, **kept)
        self._obstacle = _obstacle(options)
        self._jobs: list[Job] = []
        self._traces: list[Trace] = []
        self._adapters: list[str] = []
        self._calls = 0
        self._folder: Path | None = None
        self._promise: Path | None = None

    @property
    def folder(self) -> Path:
        """For the media of the outputs that wait."""
        self._folder = self._folder or Path(tempfile.mkdtemp(dir=scratch_folder()))
        return self._folder

    def skip(self, what: str) -> None:
        if is_strict():
            leave(what)

    def saw(self, outputs: Sequence[tuple[Request, Trace]], is_warm: bool = False) -> None:
        """Take the outputs of one call."""
        if not outputs or not is_strict():
            return
        if self._obstacle:
            return self.skip(f"outputs of an engine with {self._obstacle}")
        self._calls += 1
        for number, (request, trace) in enumerate(outputs, start=1):
            if not request.num_logprobs:
                request = replace(request, num_logprobs=LOGPROBS)
                trace = replace(trace, logprobs=Trace().logprobs)
            shown = request.prompt or str(request.messages or request.prompt_ids or "")
            request = request.generating(num_prompt_logprobs=None)
            name = f"call {self._calls}, prompt {number}"
            self._jobs.append(Job(len(self._jobs), name, request, "warm" if is_warm else "batch", shown))
            self._traces.append(trace)
        if self._promise is None:
            # If this process ends before the check, as a forked test's may, this is what the run is told.
            self._promise = leave("outputs of a runner that was still open when its process ended")
            _waiting.append(self)

    def saw_call(self, call: Call, outputs: Sequence[Any], is_warm: bool) -> None:
        if not call.generates:
            return self.skip(f"outputs of {call.method}, which is not greedy generation")
        assert self._link is not None
        context, seen = Proxy(self._link, LLM).llm_engine.model_config.max_model_len, []
        for number, output in enumerate(outputs):
            try:
                request = call.request(number, self._session.side.family, self.folder)
                trace = as_trace(output, call.sampling[number].get("detokenize", True))
            except Unchecked as what:
                self.skip(str(what))
                continue
            if adapter := call.adapter(number):
                self._adapters += [] if adapter in self._adapters else [adapter]
            request = replace(request, adapter=self._adapters.index(adapter) if adapter else None)
            room = context - len(trace.prompt_ids)
            is_open_ended = call.sampling[number].get("max_tokens", 16) is None
            tokens = room if is_open_ended else min(request.max_tokens, room)
            seen.append((request.generating(max_tokens=tokens), trace))
        self.saw(seen, is_warm)

    def check(self) -> None:
        """The result goes to the plugin, which fails the test. Raised here, the test could swallow it."""
        jobs, traces, promise, self._promise = self._jobs, self._traces, self._promise, None
        adapters, self._jobs, self._traces, self._adapters = self._adapters, [], [], []
        if self in _waiting:
            _waiting.remove(self)
        try:
            if promise is not None and is_strict() and not isinstance(sys.exception(), KeyboardInterrupt):
                leave(self._result(jobs, traces, adapters))
                promise.unlink(missing_ok=True)
        finally:
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def _result(self, jobs: list[Job], traces: list[Trace], adapters: list[str]) -> Any:
        if not adapters:  # A request then has the first of none, as it does in any other check.
            jobs = [replace(job, request=replace(job.request, adapter=0)) for job in jobs]
        if self._link:
            self._link.needs_reset = True
        try:
            result = run_check(
                replace(self._options, adapters=adapters, candidate=_Witnessed(self._session, jobs, traces))
            )
        except InputError as error:
            return ReadableResult(self._options.model, errors=[str(error)])
        result.command = ""  # No command asks for these prompts of this engine.
        return result


def _obstacle(options: Options) -> str | None:
    given = options.engine_args
    found = [name for name in ANOTHER_MODEL if given.get(name)]
    found += ["dummy weights"] if given.get("load_format") == "dummy" else []
    found += ["logprobs_mode"] if given.get("logprobs_mode", "raw_logprobs") != "raw_logprobs" else []
    if options.tolerance is None and not options.gates:
        lossy = [name for name in ("quantization", "kv_cache_dtype") if given.get(name) not in (None, "auto")]
        found += [f"{name} and no gate, such as --parity-max-kl" for name in lossy]
    return found[0] if found else None


class _Witnessed(LentEngine):
    """A test's engine, with the test's prompts as its cases."""

    def __init__(self, session: Session, jobs: list[Job], traces: list[Trace]) -> None:
        super().__init__(session)
        self._jobs, self._traces = jobs, traces

    @property
    def preset(self) -> Preset:
        return replace(super().preset, jobs=self._jobs)

    @contextmanager
    def start(self, side: Side) -> Iterator[Session]:
        with super().start(side) as session:
            yield _Replay(session, self._jobs, self._traces) if session is self._session else session


class _Replay(Session):
    """Answers each of the test's prompts once with what the test got. Anything else goes to the engine."""

    def __init__(self, session: Session, jobs: list[Job], traces: list[Trace]) -> None:
        super().__init__(session.side)
        self._session, self.incidents, self.notes = session, session.incidents, session.notes
        for name in ("prepare", "score", "capture", "inspect", "blocks", "grown_arguments", "changed_input"):
            setattr(self, name, getattr(session, name))
        self._left = {job.index: (job.request, trace) for job, trace in zip(jobs, traces, strict=True)}

    @property
    def footprint(self) -> Footprint:
        return self._session.footprint

    def setup(self) -> Setup:
        return self._session.setup()

    def generate(self, jobs: Sequence[Job], spool: Path | None) -> Traces:
        if not all(job.index in self._left and self._left[job.index][0] == job.request for job in jobs):
            yield from self._session.generate(jobs, spool)
            return
        got = {job.index: self._left.pop(job.index)[1] for job in jobs}
        # A prompt runs again for what the test did not ask to see: its logprobs, or else only its pixels.
        again = [
            replace(job, request=job.request.for_one_token()) if got[job.index].logprobs else job
            for job in jobs
            if job.request.files or not got[job.index].logprobs
        ]
        fresh = {job.index: trace for job, trace in self._session.generate(again, spool)} if again else {}
        for job in jobs:
            yield job, self._completed(job, got[job.index], fresh.get(job.index))

    def _completed(self, job: Job, got: Trace, fresh: Trace | None) -> Trace:
        if fresh is None or not fresh.ran:
            return fresh or got
        if not got.logprobs and fresh.output_ids != got.output_ids:
            # In 16 bits a close choice may fall the other way in another batch. The test's tokens count.
            [(_, scored)] = self._session.score([job], [Target(got.output_ids, [])], None)
            got = replace(got, logprobs=scored.logprobs)
        kept: dict[str, Any] = {
            name: getattr(got, name) for name in ("prompt_ids", "output_ids", "stop", "stop_at", "text")
        }
        return replace(fresh, **kept, logprobs=got.logprobs or fresh.logprobs)
