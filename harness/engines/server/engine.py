"""A running vLLM server as an engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property

from harness.core.errors import InputError
from harness.core.job import Job
from harness.engines.base import Capability, Engine, Session, Side
from harness.engines.context_limit import refuse_too_long
from harness.engines.server.client import Client, server_url
from harness.engines.server.models import served_context
from harness.engines.server.session import ServerSession
from harness.engines.server.video import check_videos

SECONDS_TO_LIST = 60


class ServerEngine(Engine):
    capabilities = frozenset(
        {
            Capability.GENERATE,
            Capability.SCORE,
            Capability.PROMPT_LOGPROBS,
            Capability.CONSTRAINTS,
            Capability.SERVES,
            Capability.POOL,
            Capability.ADAPTERS,
            Capability.TRAFFIC,
            Capability.RESPONDS,
        }
    )

    def __init__(self, url: str) -> None:
        self._url = server_url(url)

    @cached_property
    def context(self) -> int | None:
        with closing(Client(self._url, SECONDS_TO_LIST)) as client:
            return served_context(client)

    def accept(self, side: Side, jobs: Sequence[Job]) -> Side:
        if side.dtype == "auto" and any(job.request.pools for job in jobs):
            raise InputError(
                "A server does not say its dtype, and a pooling model's outputs do not show it. Give "
                "--dtype, from its log. By default vLLM runs even a float32 checkpoint in 16 bits."
            )
        for job in jobs:
            if job.request.audio or (job.request.files and job.request.messages is None):
                raise InputError(
                    f"A server cannot run {job.name}: its routes give logprobs only for text, and for images "
                    "and videos that go through a chat template. Check this model with a local vLLM."
                )
            check_videos(job)
        refuse_too_long(side, jobs)
        return side

    @contextmanager
    def start(self, side: Side) -> Iterator[Session]:
        with closing(Client(self._url, side.timeout)) as client:
            yield ServerSession(side, client)
