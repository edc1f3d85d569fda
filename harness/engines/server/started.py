"""A server that the check starts from its own configuration, and stops again."""

from __future__ import annotations

import json
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.errors import EngineError, InputError
from harness.core.job import Job
from harness.core.options.values import parse_dtype
from harness.core.reported import Facts
from harness.core.result import Setup
from harness.core.secrets import hide, secrets_in
from harness.core.trace import Target
from harness.engines.base import Preset, Session, Side, Traces
from harness.engines.local.capacity import GIB
from harness.engines.local.engine import LocalEngine
from harness.engines.server.client import Client
from harness.engines.server.deployment import Deployment
from harness.engines.server.engine import ServerEngine
from harness.engines.server.session import FOR_THE_SERVER_TO_SET, ServerSession
from harness.runtime.devices import has_nvidia_gpu
from harness.runtime.environments import Environment
from harness.runtime.kept import Kept
from harness.runtime.pool import Footprint, shared_pool
from harness.runtime.process import worker_variables

DEFAULT_SHARE = 0.9
ERROR_LINES = 4
INVARIANT = "VLLM_BATCH_INVARIANT"
_PREFIX = re.compile(r"\x1b\[[\d;]*m|^(\(\w+ pid=\d+\) )?([A-Z]+ [\d-]+ [\d:]+ \[\S+\] )?")
_ERROR = re.compile(r"[\w.]*(Error|Exception)\b:|vllm.*: error:|\s+(Value error|Input should|Unexpected key)")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def launch(deployment: Deployment, environment: Environment, port: int, report: Path) -> Kept:
    """`report` is where it will write what vLLM made of the arguments."""
    given = {"words": deployment.words, "settings": deployment.settings | deployment.variables}
    function = "harness.engines.vllm.worker.server:run"
    return Kept("server", environment, deployment.variables, function, port=port, report=report, **given)


class StartedEngine(ServerEngine):
    def __init__(self, deployment: Deployment, vllm: LocalEngine, folder: Path) -> None:
        self.port = free_port()
        super().__init__(f"http://127.0.0.1:{self.port}/v1")
        self.deployment, self.vllm, self.report = deployment, vllm, folder / "server.json"
        self.context = deployment.context
        self._server: Server | None = None

    @property
    def resolved(self) -> dict[str, Any]:
        """What vLLM made of the arguments. It is known once the server has started."""
        return dict(json.loads(self.report.read_bytes()))

    @property
    def preset(self) -> Preset:
        settings = self.deployment.settings
        dtype = parse_dtype({"float": "float32", "half": "auto"}.get(d := settings.get("dtype", "auto"), d))
        return Preset(
            dtype="" if dtype == "auto" else dtype,
            processor_args=settings.get("mm_processor_kwargs") or {},
            logprobs_mode=settings.get("logprobs_mode", ""),
            engine_args={name: value for name, value in settings.items() if name not in ("model", "dtype")},
        )

    def accept(self, side: Side, jobs: Sequence[Job]) -> Side:
        super().accept(replace(side, dtype="float32"), jobs)  # Its dtype will be known.
        return replace(side, engine_args=self.deployment.settings)

    @contextmanager
    def start(self, side: Side) -> Iterator[Session]:
        """Sessions that are open together share one server, which ends with the first of them."""
        with closing(Client(self._url, side.timeout, next(iter(self.deployment.keys), ""))) as client:
            if self._server:
                yield StartedSession(side, client, self._server)
                return
            with shared_pool().lease(self._url, self.vllm.environment, Server(self, side, client)) as server:
                self._server = server
                try:
                    yield StartedSession(side, client, server)
                finally:
                    self._server = None
                    server.stop()


class Server:
    """Its process starts when it is needed, and again if it had to make room for the reference."""

    patched, is_current = False, True

    def __init__(self, engine: StartedEngine, side: Side, client: Client) -> None:
        self.engine, self._side, self._client = engine, side, client
        self.worker: Kept | None = None
        self.loading = False

    @property
    def footprint(self) -> Footprint:
        settings, devices = self.engine.deployment.settings, shared_pool().memory()
        if not has_nvidia_gpu():
            return {0: self._side.checkpoint.weight_bytes + 2 * GIB}
        ranks = settings.get("tensor_parallel_size") or settings.get("tp") or 1
        share = float(settings.get("gpu_memory_utilization", DEFAULT_SHARE))
        return {at: int(share * device.total) for at, device in enumerate(devices[: int(ranks)])}

    def begin(self) -> Kept:
        engine = self.engine
        if self.worker is None:
            shared_pool().make_room(self.footprint)
            self.worker = launch(engine.deployment, engine.vllm.environment, engine.port, engine.report)
            self.loading = True
        return self.worker

    def wait(self) -> None:
        """The time-out counts from the last line of its log."""
        process = self.begin()
        while self.loading and not self._client.text("/version"):
            if not process.alive:
                raise self._failure(process.log)
            if time.time() - process.log.stat().st_mtime > self._side.timeout:
                raise EngineError(
                    f"The server made no progress for {self._side.timeout:g} s while it started. If it is "
                    f"only slow, raise --timeout. Its log is {process.log}."
                )
            time.sleep(0.2)
        self.loading = False

    def stop(self) -> None:
        process, self.worker, self.loading = self.worker, None, False
        if process:
            process.close()

    def _failure(self, log: Path) -> Exception:
        lines = [
            _PREFIX.sub("", _PREFIX.sub("", line)) for line in log.read_text(errors="replace").splitlines()
        ]
        said = list(dict.fromkeys(line.strip()[:400] for line in lines if _ERROR.match(line))) or lines[-3:]
        deployment = self.engine.deployment
        words = hide("\n".join(said[:ERROR_LINES]), secrets_in([deployment.settings, deployment.variables]))
        kind = InputError if ": error:" in words else EngineError
        return kind(
            f"The server did not start. Correct what --serve gives it. It said:\n{words}\nIts log is {log}."
        )


class StartedSession(ServerSession):
    def __init__(self, side: Side, client: Client, server: Server) -> None:
        super().__init__(side, client)
        self._server, self._settings = server, server.engine.deployment.settings
        self._withheld = {name for name in FOR_THE_SERVER_TO_SET if name in self._settings}

    @property
    def footprint(self) -> Footprint:
        return self._server.footprint

    def prepare(self, jobs: Sequence[Job]) -> None:
        self._server.begin()

    def setup(self) -> Setup:
        self._server.wait()
        engine, setup = self._server.engine, super().setup()
        engine.context = setup.facts.context
        invariant = worker_variables(engine.vllm.environment, given=engine.deployment.variables).get(
            INVARIANT, "0"
        )
        known = Facts(
            batch_invariant=invariant != "0" or None,
            sampling_defaults=engine.resolved["sampling_defaults"],
            reasoning_parser=self._settings.get("reasoning_parser"),
            tool_parser=self._settings.get("tool_call_parser"),
        )
        arguments = {**setup.arguments, "engine": hide(self._settings)}
        return replace(setup, arguments=arguments, settings=setup.settings | known.shown())

    def generate(self, jobs: Sequence[Job], spool: Path | None) -> Traces:
        self._server.wait()
        return super().generate(jobs, spool)

    def score(
        self, jobs: Sequence[Job], targets: Sequence[Target], spool: Path | None, perturbed: bool = False
    ) -> Traces:
        self._server.wait()
        return super().score(jobs, targets, spool, perturbed)

    def _dtype(self) -> str:
        return str(self._server.engine.resolved["dtype"])
