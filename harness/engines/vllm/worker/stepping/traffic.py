"""How vLLM's cache is made to run short for a wave of requests, and its draws to repeat."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from harness.engines.vllm.worker import api, old


class Ballast:
    """Blocks of the KV cache that are taken as a very long request would take them.

    vLLM's own scheduler then evicts and preempts, however large the cache is.
    """

    def __init__(self, llm: Any, room: int | None) -> None:
        self._held: list[Any] = []
        if room is None or old.IN_USE:
            return
        manager = api.scheduler(llm).kv_cache_manager
        self._pool, groups = manager.block_pool, manager.coordinator.single_type_managers
        self._left = sum(math.ceil(room / group.block_size) for group in groups)
        self._held = self._pool.get_new_blocks(max(0, self._pool.get_num_free_blocks() - self._left))

    def lighten(self) -> None:
        """Double the room, for an engine that cannot run even one request in it."""
        if self._held:
            self.give_back(self._left)
            self._left *= 2

    def give_back(self, count: int | None = None) -> None:
        if freed := self._held[:count]:
            del self._held[:count]
            self._pool.free_blocks(freed)


@contextmanager
def confined(llm: Any, room: int | None) -> Iterator[Ballast]:
    ballast = Ballast(llm, room)
    try:
        yield ballast
    finally:
        ballast.give_back()


def reseed(_worker: Any) -> None:
    """Requests with no seed then draw what they would in a fresh engine, and drafts fare alike."""
    np.random.seed(0)
    torch.manual_seed(0)
