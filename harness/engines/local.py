"""Transformers or vLLM in a worker process on this machine."""

from __future__ import annotations

import base64
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.cases.job import Job
from harness.engines.base import Engine, Traces
from harness.engines.plan import Capacity, Plan, round_up
from harness.engines.process import Worker, WorkerError
from harness.errors import EngineError
from harness.result import Setup
from harness.trace import Target, Trace

if TYPE_CHECKING:
    from harness.engines.pool import Pool

SECONDS_TO_SHUT_DOWN = 20
CRASHES_IN_A_ROW = 4
"""After this many, the engine is at fault and not an input. One image at three sizes is fewer."""


class LocalEngine(Engine):
    """Its process starts when it is needed, and again if it crashed or had to make room for another."""

    def __init__(self, plan: Plan, pool: Pool, timeout: float) -> None:
        super().__init__()
        self.kind, self.plan, self.timeout = plan.kind, plan, timeout
        self.name = "vLLM" if plan.kind == "vllm" else "Transformers"
        self.capacity = Capacity()
        self.patched = False
        """It holds a user's change, so it can be neither started again nor shared."""
        self.worker: Worker | None = None
        self.loading = False
        self._pool = pool
        self._described: dict[str, Any] | None = None

    def prepare(self, jobs: Sequence[Job]) -> None:
        if self.kind == "vllm":
            self._resize(self.capacity.covering(job.request for job in jobs))
        if self.worker is None and self._pool.has_room(self):
            self._begin()

    def setup(self) -> Setup:
        if self._described is None:
            self.start()
        checkpoint, plan = self.plan.checkpoint, self.plan
        arguments = {"engine": plan.engine_args, "processor": plan.processor_args}
        return Setup(
            **(self._described or {}),
            model=checkpoint.name,
            checkpoint=checkpoint.identity,
            arguments={name: values for name, values in arguments.items() if values},
        )

    def start(self) -> Worker:
        """Wait until it is loaded."""
        if self.worker is None:
            self._pool.make_room(self.plan.memory(self.capacity), self.plan.devices)
        worker = self.worker or self._begin()
        if self.loading:
            try:
                self._described = _value(self._answer(worker))
            except WorkerError as error:
                # The cache's size is an estimate, which falls short for state-space and hybrid models.
                if "KV cache" not in error.cause or self.capacity.kv_factor >= 16:
                    raise
                self._resize(replace(self.capacity, kv_factor=self.capacity.kv_factor * 4))
                return self.start()
            self.loading = False
        return worker

    def stop(self, *, gently: bool = True) -> None:
        worker, has_ranks = self.worker, (self.plan.devices or 1) > 1 and not self.loading
        self.worker, self.loading = None, False
        if worker is None:
            return
        try:
            if gently and has_ranks:  # Ranks that are killed leave their shared memory behind.
                worker.send("shut_down", SECONDS_TO_SHUT_DOWN)
                with suppress(WorkerError):
                    _value(worker.receive(SECONDS_TO_SHUT_DOWN))
        finally:
            worker.close()

    def call(self, method: str, **arguments: Any) -> Any:
        return _value(self._stream(method, **arguments))

    def generate(self, jobs: Sequence[Job], spool: Path | None) -> Traces:
        def run(some: Sequence[Job], cold: bool = True) -> Traces:
            return self._traces("generate", some, spool, schedule=some[0].schedule, cold=cold)

        def in_turn(some: Sequence[Job]) -> Traces:
            for position, job in enumerate(some):
                yield from run([job], cold=position == 0)

        return self._surviving(jobs, in_turn if jobs and jobs[0].schedule == "warm" else run)

    def score(
        self, jobs: Sequence[Job], targets: Sequence[Target], spool: Path | None, shaken: bool = False
    ) -> Traces:
        target_of = {job.index: target for job, target in zip(jobs, targets, strict=True)}
        options = {"shaken": True} if shaken else {}

        def run(some: Sequence[Job]) -> Traces:
            return self._traces("score", some, spool, targets=[target_of[j.index] for j in some], **options)

        return self._surviving(jobs, run)

    def apply_model(self, function: Callable[[Any], Any]) -> list[Any]:
        import cloudpickle

        # The worker may be unable to import a test's module, so its functions travel whole.
        module = sys.modules.get(getattr(getattr(function, "func", function), "__module__", None) or "")
        by_value = module is not None and "site-packages" not in (getattr(module, "__file__", None) or "")
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        try:
            pickled = base64.b64encode(cloudpickle.dumps(function)).decode()
        finally:
            if by_value:
                cloudpickle.unregister_pickle_by_value(module)
        self.start()
        self.patched = True
        search_path = sys.path if str(self.plan.environment.python) == sys.executable else []
        results = self.call("apply_model", function=pickled, search_path=search_path)
        return cloudpickle.loads(base64.b64decode(results))

    def _begin(self) -> Worker:
        if self.patched:
            raise EngineError(f"{self.name} has ended, and a fresh one would lack what apply_model did.")
        launcher = self._pool.launcher(self.kind, self.plan.environment)
        self.worker, self.loading = Worker(launcher, self.name), True
        total = self._pool.memory(self.plan.devices)[1]
        self.worker.send("load", self.timeout, **self.plan.load_arguments(self.capacity, total))
        return self.worker

    def _resize(self, capacity: Capacity) -> None:
        before, after = (self.plan.load_arguments(size, 1) for size in (self.capacity, capacity))
        if before != after and not self.patched:
            self.stop()
            self.capacity = capacity

    def _answer(self, worker: Worker) -> Generator[Any, None, Any]:
        try:
            return (yield from worker.receive(self.timeout))
        except BaseException:
            self.stop(gently=False)  # Cut off in the middle of a call, it is in no known state.
            raise

    def _stream(self, method: str, **arguments: Any) -> Generator[Any, None, Any]:
        worker = self.start()
        worker.send(method, self.timeout, **arguments)
        return (yield from self._answer(worker))

    def _traces(self, method: str, jobs: Sequence[Job], spool: Path | None, **options: Any) -> Traces:
        requests = [job.request for job in jobs]
        for item in self._stream(method, requests=requests, spool=spool and str(spool), **options):
            if item is not None:
                yield jobs[item[0]], Trace.from_json(item[1])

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
                    yield some[0], Trace(failure=error.cause)

    def _grow(self, context: int) -> None:
        if self.patched or "max_model_len" in self.plan.engine_args or context <= self.capacity.context:
            raise EngineError(
                f"A case needs a context of {context} tokens. Give vLLM a max_model_len of that."
            )
        self._resize(replace(self.capacity, context=round_up(context)))


def _value(stream: Iterator[Any]) -> Any:
    while True:
        try:
            next(stream)
        except StopIteration as end:
            return end.value
