"""Stepping vLLM's engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from harness.engines.vllm.worker import api
from harness.engines.vllm.worker.stepping.counts import Tally

IDLE_STEPS = 8
"""An engine that schedules ahead has a few empty steps while it waits. More mean that nothing fits."""


class Stepper:
    """Runs an engine until it is idle. A `budget` lowers the number of tokens that it may take in a step."""

    def __init__(
        self,
        llm: Any,
        budget: int | None = None,
        tally: Tally | None = None,
        when_stuck: Callable[[], None] = lambda: None,
    ) -> None:
        self._tally, self._when_stuck = tally or Tally(llm), when_stuck
        self._engine, self._scheduler, self.budget = llm.llm_engine, api.scheduler(llm), budget
        self._computed: dict[str, int] = {}

    def steps(self) -> Iterator[list[Any]]:
        """For each step with progress, the requests that it finished. Others do not put off a timeout."""
        usual, idle = self._scheduler.max_num_scheduled_tokens if self.budget else 0, 0
        try:
            while self._engine.has_unfinished_requests():
                if self.budget:
                    self._scheduler.max_num_scheduled_tokens = min(self.budget, usual)
                with self._tally.step():
                    finished = [output for output in self._engine.step() if output.finished]
                for output in finished:
                    self._tally.finish(output)
                if self._advanced() or finished:
                    idle = 0
                    yield finished
                elif (idle := idle + 1) >= IDLE_STEPS:
                    self._when_stuck()
                    self.budget, idle = self.budget and min(2 * self.budget, max(usual, self.budget)), 0
        finally:
            if self.budget:
                self._scheduler.max_num_scheduled_tokens = usual

    def _advanced(self) -> bool:
        """Whether a request has got further than ever. One that is evicted and run again has not."""
        if self._scheduler is None:
            return True
        now = {name: request.num_computed_tokens for name, request in self._scheduler.requests.items()}
        further = {name: count for name, count in now.items() if count > self._computed.get(name, 0)}
        self._computed.update(further)
        return bool(further)
