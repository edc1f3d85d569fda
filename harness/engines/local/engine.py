"""What the engines that run in a worker process on this machine have in common."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

from harness.core.capture import Capture, Step
from harness.core.errors import EngineError, InputError
from harness.core.job import Job, fans
from harness.core.request import Request
from harness.core.result import Coverage, Setup
from harness.core.secrets import hide
from harness.core.system.progress import say
from harness.core.trace import Target, Trace, load_array
from harness.engines.base import Capability, Engine, Session, Side, Traces
from harness.engines.local.capacity import DTYPE_BYTES, GIB, ROOMY_VIDEOS, Capacity, round_up
from harness.engines.local.inputs import Inputs
from harness.runtime.environments import Environment, resolve_environment, validate_where
from harness.runtime.pool import Footprint, Memory, shared_pool
from harness.runtime.process import Launcher, Worker, WorkerError
from harness.runtime.worker import pickles

SECONDS_TO_SHUT_DOWN = 20
CRASHES_IN_A_ROW = 4
"""After this many, the engine is at fault and not an input. One image at three sizes is fewer."""


class LocalEngine(Engine):
    """`where` is a version or a Python. With neither, it runs in this environment."""

    backend: str
    """Names its folder in `harness.engines`, and its environment."""
    title: str
    capabilities = frozenset(
        {Capability.GENERATE, Capability.LOAD, Capability.SCORE, Capability.PROMPT_LOGPROBS}
        | {Capability.PIXELS, Capability.ACTIVATIONS, Capability.POOL, Capability.ADAPTERS}
    )

    def __init__(self, where: str | None = None) -> None:
        validate_where(where)
        super().__init__(where)

    @cached_property
    def environment(self) -> Environment:
        return resolve_environment(self.backend, self.where, say)

    @property
    def search_path(self) -> list[str]:
        """Where its worker may look for a test's modules. Another Python must not see this one's packages."""
        return list(sys.path) if str(self.environment.python) == sys.executable else []

    def accept(self, side: Side, jobs: Sequence[Job]) -> Side:
        self._key(side)
        return side

    def start(self, side: Side) -> AbstractContextManager[Session]:
        return self.lease(side)

    @contextmanager
    def lease(self, side: Side) -> Iterator[LocalSession]:
        """A session from an earlier check if one fits. Every call to it begins by resetting its caches."""
        with shared_pool().lease(self._key(side), self.environment, self.new_session(side)) as session:
            session.begin_lease(side)
            yield session

    def new_session(self, side: Side) -> LocalSession:
        return LocalSession(self, side)

    def warm_up(self) -> Launcher:
        """Begin to import the engine."""
        return shared_pool().launcher(self.backend, self.environment)

    def call(self, module: str, function: str, timeout: float, /, **arguments: Any) -> Any:
        """Run a function of a module under `harness` in a process of its own that has this engine."""
        with closing(Worker(self.warm_up(), self.title)) as worker:
            worker.send(f"{module}:{function}", timeout, **arguments)
            return value_of(worker.receive(timeout))

    def architectures(self) -> set[str] | None:
        """Those that it lists, or None if it runs whatever Transformers has."""
        return None

    def ranks(self, side: Side) -> int:
        return 1

    def footprint(self, side: Side, capacity: Capacity, devices: Sequence[Memory]) -> Footprint:
        """The fewest devices that hold it, the emptiest first. Of equal ones the last, away from vLLM."""
        needed = self.memory(side, capacity)
        ranked = sorted(range(len(devices)), key=lambda at: (devices[at].free // GIB, at), reverse=True)
        chosen: list[int] = []
        for at in ranked:
            chosen.append(at)
            if needed < 0.9 * sum(devices[one].total for one in chosen):
                break
        return dict.fromkeys(sorted(chosen), needed // len(chosen)) if needed else {}

    def memory(self, side: Side, capacity: Capacity) -> int:
        """An estimate in bytes, with room for activations."""
        checkpoint = side.checkpoint
        widening = 1 if checkpoint.quantised else DTYPE_BYTES[side.dtype] / DTYPE_BYTES[checkpoint.dtype]
        return int(1.15 * checkpoint.weight_bytes * widening) + GIB if side.weights else 0

    def load_arguments(self, side: Side, capacity: Capacity) -> dict[str, Any]:
        """For its worker's `Backend`."""
        return {"folder": str(side.checkpoint.folder), "dtype": side.dtype, "weights": side.weights}

    def sized_arguments(self, side: Side, capacity: Capacity) -> dict[str, Any]:
        """The engine arguments that follow from the capacity."""
        return {}

    def placement(self, footprint: Footprint, devices: Sequence[Memory]) -> dict[str, Any]:
        """More arguments for the `Backend`, which say where it goes and change nothing that it computes."""
        return {}

    def _key(self, side: Side) -> str:
        """Equal for sides that one process can serve."""
        place = [self.backend, str(self.environment.python), side.checkpoint.identity]
        # A dtype that is yet to be learnt from the other side changes nothing else.
        known = replace(side, dtype="float32") if side.dtype == "auto" else side
        try:
            return json.dumps([place, self.load_arguments(known, Capacity())], sort_keys=True)
        except TypeError as error:
            raise InputError(f"Engine and processor arguments must be plain JSON data: {error}.") from None


class LocalSession(Session):
    """Its process starts when it is needed, and again if it crashed or had to make room for another."""

    def __init__(self, engine: LocalEngine, side: Side) -> None:
        super().__init__(side)
        self.engine, self.capacity = engine, Capacity()
        self.worker: Worker | None = None
        self.loading = False
        self._variables = dict(os.environ)
        self._taken: Footprint = {}
        self._described: dict[str, Any] | None = None
        self._started_with: dict[str, Any] = {}
        self.inputs = Inputs(side)
        self._counts = Coverage()

    @property
    def is_current(self) -> bool:
        return self.inputs.are_current

    def changed_input(self) -> str | None:
        return self.inputs.changed(self.side)

    def begin_lease(self, side: Side) -> None:
        """An engine's size can change what it computes, so it must not follow from what ran before."""
        self.side, self.incidents, self.notes = side, [], []
        self.capacity = Capacity(kv_factor=self.capacity.kv_factor)

    @property
    def footprint(self) -> Footprint:
        if self.worker is None:
            return self.engine.footprint(self.side, self.capacity, shared_pool().unpromised())
        return self._taken

    def prepare(self, jobs: Sequence[Job]) -> None:
        checkpoint = self.side.checkpoint
        # With LongRoPE, a context that is larger than it need be would change what vLLM computes.
        tokenizer = checkpoint.tokenizer if checkpoint.long_rope_context else None
        self._resize(self.capacity.covering([job.request for job in jobs], tokenizer))
        if self.worker is None and shared_pool().has_room(self.footprint):
            self._begin()

    def grown_arguments(self) -> dict[str, Any]:
        least, now = (self.engine.sized_arguments(self.side, size) for size in (Capacity(), self.capacity))
        return {name: value for name, value in now.items() if value != least.get(name)}

    def setup(self) -> Setup:
        self._stop_unless_sized()
        if self._described is None or self.loading:
            self.start()
        arguments = {"engine": pickles.shown(self.side.engine_args), "processor": self.side.processor_args}
        arguments["adapter"] = {adapter.name: adapter.identity for adapter in self.side.checkpoint.adapters}
        return Setup(
            **(self._described or {}),
            model=self.side.checkpoint.name,
            checkpoint=self.side.checkpoint.identity,
            arguments=hide({name: values for name, values in arguments.items() if values}),
        )

    def start(self) -> Worker:
        """Wait until it is loaded."""
        self._stop_unless_sized()
        if self.worker is None:
            shared_pool().make_room(self.footprint)
        worker = self.worker or self._begin()
        if self.loading:
            try:
                self._described = value_of(self._answer(worker))
            except WorkerError as error:
                if "harness.core.errors:InputError" in error.kinds:
                    raise InputError(error.cause.partition("Error: ")[2] or error.cause) from None
                # The cache's size is an estimate, which falls short for state-space and hybrid models.
                if not re.search("KV cache|Mamba cache", error.cause) or self.capacity.kv_factor >= 16:
                    raise
                self._resize(replace(self.capacity, kv_factor=self.capacity.kv_factor * 4))
                return self.start()
            self.loading = False
        return worker

    def stop(self, *, gently: bool = True) -> None:
        worker, has_ranks = self.worker, self.engine.ranks(self.side) > 1 and not self.loading
        self.worker, self.loading = None, False
        if worker is None:
            return
        try:
            if gently and has_ranks:  # Ranks that are killed leave their shared memory behind.
                worker.send("shut_down", SECONDS_TO_SHUT_DOWN)
                with suppress(WorkerError):
                    value_of(worker.receive(SECONDS_TO_SHUT_DOWN))
        finally:
            worker.close()

    def generate(self, jobs: Sequence[Job], spool: Path | None) -> Traces:
        def run(some: Sequence[Job], cold: bool = True) -> Traces:
            how: dict[str, Any] = {"schedule": some[0].schedule, "cold": cold}
            if not self.side.can(Capability.TRAFFIC):
                yield from self._traces("generate", some, spool, **how)
                return
            fanned = fans(some)
            sent, how["samples"] = [fan.sent for fan in fanned], [fan.n for fan in fanned]
            how["arrivals"] = [job.arrival for job in sent] if some[0].schedule == "traffic" else None
            for at, trace, *number in self._items("generate", sent, spool, **how):
                # A request that did not run has one trace for all of its samples.
                own = (job for n, job in fanned[at].samples.items() if not number or n in number)
                yield from ((job, Trace.from_json(trace)) for job in own)

        def in_turn(some: Sequence[Job]) -> Traces:
            for position, fan in enumerate(fans(some)):
                yield from run([*fan.samples.values()], cold=position == 0)

        return self._surviving(jobs, in_turn if jobs and jobs[0].schedule == "warm" else run)

    @contextmanager
    def counting(self) -> Iterator[Coverage]:
        self._counts = Coverage()
        try:
            yield self._counts
        finally:
            self._counts = Coverage()

    def score(
        self, jobs: Sequence[Job], targets: Sequence[Target], spool: Path | None, perturbed: bool = False
    ) -> Traces:
        target_of = {job.index: target for job, target in zip(jobs, targets, strict=True)}
        options = {"perturbed": True} if perturbed else {}

        def run(some: Sequence[Job]) -> Traces:
            return self._traces("score", some, spool, targets=[target_of[j.index] for j in some], **options)

        return self._surviving(jobs, run)

    def capture(
        self, jobs: Sequence[Job], target: Target | None, spool: Path, perturbed: bool = False
    ) -> Capture:
        return self.inspect(jobs, target, spool, **({"perturbed": True} if perturbed else {}))

    def inspect(self, jobs: Sequence[Job], target: Target | None, spool: Path, **how: Any) -> Capture:
        options = {"schedule": jobs[0].schedule, **how}
        requests, targets = self._requests(jobs), target and [target]
        found = value_of(
            self._stream("capture", requests=requests, targets=targets, spool=str(spool), **options)
        )
        values = {name: load_array(point["file"]) for name, point in found["points"].items()}
        modules = {name: point["module"] for name, point in found["points"].items()}
        trace, step = Trace.from_json(found["trace"]), Step(**found.get("step", {}))
        return Capture(values, modules, found["settings"], trace, found.get("focus", ""), step)

    def blocks(self, jobs: Sequence[Job], **how: Any) -> list[dict[str, Any]]:
        return [item for item in self._stream("blocks", requests=self._requests(jobs), **how) if item]

    def apply_model(self, function: Callable[[Any], Any]) -> list[Any]:
        pickled, search_path = pickles.dumps(function, [function]), self.engine.search_path
        self.hand_over()
        answer = value_of(self._stream("apply_model", function=pickled, search_path=search_path))
        return pickles.loads_answer(answer)

    def hand_over(self) -> None:
        """A test is about to change it."""
        family = self.side.family
        if family.checkpoint.takes_video and family.has_place_for_video() and not family.vllm_lacks_video:
            # Once it is patched, it cannot be started again for a case with video.
            self._resize(replace(self.capacity, videos=max(ROOMY_VIDEOS, self.capacity.videos)))
        self.start()
        self.patched = True

    def remote(self, message: str, resets: bool) -> dict[str, Any]:
        """Pass a message of `harness.runtime.worker.remote`, after resetting the caches if asked to."""
        return value_of(
            self._stream("remote", message=message, search_path=self.engine.search_path, resets=resets)
        )

    def _begin(self) -> Worker:
        engine, pool = self.engine, shared_pool()
        if self.patched:
            raise EngineError(f"{engine.title} has ended, and a fresh one would lack what apply_model did.")
        self._taken = self.footprint
        self._started_with = engine.load_arguments(self.side, self.capacity)
        arguments = self._started_with | engine.placement(self._taken, pool.memory())
        # A later start is under the variables of the first, which a test may have taken back by then.
        with mock.patch.dict(os.environ, self._variables, clear=True):
            self.worker, self.loading = Worker(engine.warm_up(), engine.title), True
        self.worker.send("load", self.side.timeout, **arguments)
        return self.worker

    def _resize(self, capacity: Capacity) -> None:
        if not self.patched:
            self.capacity = capacity
            self._stop_unless_sized()

    def _stop_unless_sized(self) -> None:
        is_fixed = self.patched or not self._started_with
        if not is_fixed and self._started_with != self.engine.load_arguments(self.side, self.capacity):
            self.stop()
            self._started_with, self._described = {}, None

    def _answer(self, worker: Worker) -> Generator[Any, None, Any]:
        try:
            value = yield from worker.receive(self.side.timeout)
            if not self.patched:  # What a test then has it read is the test's own affair.
                worker.send("runtime.worker.reads:news", self.side.timeout)
                self.inputs.add(value_of(worker.receive(self.side.timeout)))
        except BaseException:
            self.stop(gently=False)  # Cut off in the middle of a call, it is in no known state.
            raise
        return value

    def _stream(self, method: str, **arguments: Any) -> Generator[Any, None, Any]:
        worker = self.start()
        worker.send(method, self.side.timeout, **arguments)
        return (yield from self._answer(worker))

    def _requests(self, jobs: Sequence[Job]) -> list[Request]:
        found = ((job.request, self.side.adapter_for(job.request)) for job in jobs)
        return [
            replace(r, adapter_files={"folder": str(a.folder), "identity": a.identity}) if a else r
            for r, a in found
        ]

    def _traces(self, method: str, jobs: Sequence[Job], spool: Path | None, **options: Any) -> Traces:
        return (
            (jobs[at], Trace.from_json(trace)) for at, trace in self._items(method, jobs, spool, **options)
        )

    def _items(self, method: str, jobs: Sequence[Job], spool: Path | None, **options: Any) -> Iterator[Any]:
        """Each has a job's place and its trace. Notes and counts are taken out."""
        for item in self._stream(
            method, requests=self._requests(jobs), spool=spool and str(spool), **options
        ):
            if isinstance(item, str):
                self.notes.append(item)
            elif isinstance(item, dict):
                for name, count in item.items():
                    both = (getattr(self._counts, name) or 0, count)
                    setattr(self._counts, name, max(both) if name == "largest_batch" else sum(both))
            elif item is not None:
                yield item

    def _surviving(self, jobs: Sequence[Job], run: Callable[[Sequence[Job]], Traces]) -> Traces:
        """After a crash, run what is left one case at a time, so that a fatal input is named."""
        left, crashes, singly = {job.index: job for job in jobs}, 0, False
        while left:
            self.start()
            some = [next(iter(left.values()))] if singly else list(left.values())
            try:
                for job, trace in run(some):
                    del left[job.index]
                    crashes = 0
                    yield job, trace
            except WorkerError as error:
                if error.needs:
                    self._grow(error.needs)
                    continue
                crashes += len(some) == 1
                if error.hung or self.patched or crashes >= CRASHES_IN_A_ROW:
                    raise
                if not self.incidents:
                    self.incidents.append(str(error))
                singly = True
                if len(some) == 1 and left.pop(some[0].index, None) is not None:
                    yield some[0], Trace.failed(error.cause)

    def _grow(self, context: int) -> None:
        if self.patched or "max_model_len" in self.side.engine_args or context <= self.capacity.longest:
            limit = self.side.engine_args.get("max_model_len", self.capacity.context)
            raise EngineError(
                f"vLLM's context is limited to {limit} tokens by max_model_len, and a case needs {context}. "
                "That is no difference between the engines. Raise --engine-arg max_model_len."
            )
        self._resize(replace(self.capacity, context=round_up(context), longest=context))


def value_of(stream: Iterator[Any]) -> Any:
    while True:
        try:
            next(stream)
        except StopIteration as end:
            return end.value
