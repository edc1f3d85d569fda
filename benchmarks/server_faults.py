"""Faults in what a client receives. Each has the trigger of the report of vllm-project/vllm that it names.

One real server runs them all. Its middleware, `Breaking`, reads the present fault's name from a file.
"""

from __future__ import annotations

import atexit
import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import harness
from benchmarks.parsers import DIALECTS
from harness.engines.server.client import Client
from harness.engines.server.deployment import read_deployment
from harness.engines.server.started import free_port, launch
from harness.engines.vllm.engine import VllmEngine

Json = dict[str, Any]
SWITCH = "PARITY_FAULT_FILE"


@dataclass(frozen=True)
class ServerFault:
    name: str
    answer: Callable[[Json, list[Json]], Any] = lambda _request, _chunks: None
    """Changes the answer, which is one object or a stream's chunks."""
    request: Callable[[Json], Any] = lambda _request: None
    model = "tiny llama with Qwen3's template"
    where = stage = "response"

    def check(self, models: Path, dtype: str = "float32", run: Any = harness.check, **options: Any) -> Any:
        folder, url = breaking_server(models)
        (models / "fault").write_text(self.name)
        return run(str(folder), candidate=url, **{"suite": "full", **options})


@cache
def breaking_server(models: Path) -> tuple[Path, str]:
    dialect, port = DIALECTS["qwen3"], free_port()
    folder, url = dialect.write(models / "breaking"), f"http://127.0.0.1:{port}/v1"
    (models / "fault").write_text("")
    line = f"{SWITCH}={models / 'fault'} PYTHONPATH={Path(__file__).parents[1]} {dialect.line(folder)}"
    deployment = read_deployment(f"{line} --middleware {__name__}.Breaking", {})
    process = launch(deployment, VllmEngine().environment, port, models / "server.json")
    atexit.register(process.close)
    client = Client(url, 10)
    while not client.text("/version"):
        assert process.alive, process.log.read_text()[-3000:]
        time.sleep(0.2)
    client.close()
    healthy = harness.check(folder, candidate=url, prompts=["Hello"])
    assert healthy, f"It differs with no fault in it: {healthy}"
    return folder, url


class Breaking:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Json, receive: Any, send: Any) -> None:
        fault = BY_NAME.get(Path(os.environ[SWITCH]).read_text())
        if not (fault and scope.get("path", "").endswith("completions")):
            return await self._app(scope, receive, send)
        messages, sent = [await receive()], []
        while messages[-1].get("more_body"):
            messages.append(await receive())
        request = json.loads(b"".join(message["body"] for message in messages))
        fault.request(request)
        given = [{"type": "http.request", "body": json.dumps(request).encode()}]

        async def replay() -> Any:
            return given.pop() if given else await receive()

        async def keep(message: Json) -> None:
            sent.append(message)

        await self._app(scope, replay, keep)
        text = b"".join(message.get("body", b"") for message in sent).decode()
        if sent[0]["status"] == 200:
            parts = [part.removeprefix("data: ") for part in text.split("\n\n") if "{" in part]
            fault.answer(request, chunks := [*map(json.loads, parts)])
            form = "data: {}\n\n" if request.get("stream") else "{}"
            text = "".join(form.format(json.dumps(chunk)) for chunk in chunks)
        headers = [header for header in sent[0]["headers"] if header[0] != b"content-length"]
        await send({**sent[0], "headers": headers})
        return await send({"type": "http.response.body", "body": text.encode()})


def choices(chunks: list[Json]) -> list[Json]:
    return [choice for chunk in chunks for choice in chunk["choices"]]


def deltas(chunks: list[Json]) -> list[Json]:
    return [choice["delta"] for choice in choices(chunks) if "delta" in choice]


def arguments(chunks: list[Json]) -> list[Json]:
    calls = (call for delta in deltas(chunks) for call in delta.get("tool_calls") or ())
    return [call["function"] for call in calls if call.get("function", {}).get("arguments")]


def arguments_lost(request: Json, chunks: list[Json]) -> None:
    for function in arguments(chunks) if request.get("stream_interval", 1) > 1 else ():
        function["arguments"] = ""


def last_brace_lost(_request: Json, chunks: list[Json]) -> None:
    for function in arguments(chunks)[-1:]:
        function["arguments"] = function["arguments"][:-1]


def reasoning_as_content(_request: Json, chunks: list[Json]) -> None:
    for delta in deltas(chunks):
        delta["content"] = (delta.pop("reasoning", "") or "") + (delta.get("content") or "")


def answer_as_reasoning(request: Json, chunks: list[Json]) -> None:
    for delta in (
        deltas(chunks) if request.get("chat_template_kwargs", {}).get("enable_thinking") is False else ()
    ):
        delta["reasoning"] = delta.pop("content", "")


def reasoning_leaks_after_a_tool(request: Json, chunks: list[Json]) -> None:
    if request.get("messages", [{}])[-1].get("role") == "tool":
        reasoning_as_content(request, chunks)


def finish_as(old: str, new: str | None, when: Callable[[Json, list[Json]], Any]) -> Callable[..., None]:
    def change(request: Json, chunks: list[Json]) -> None:
        for choice in choices(chunks) if when(request, chunks) else ():
            choice["finish_reason"] = (
                new if choice.get("finish_reason") == old else choice.get("finish_reason")
            )

    return change


def usage_counts_chunks(request: Json, chunks: list[Json]) -> None:
    if request.get("stream") and (usage := chunks[-1].get("usage")):
        usage["completion_tokens"] = sum(bool(choice.get("token_ids")) for choice in choices(chunks))
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]


def raw_pieces(_request: Json, chunks: list[Json]) -> None:
    for choice in choices(chunks):
        for entry in (choice.get("logprobs") or {}).get("content") or ():
            entry["token"] = entry["token"].replace(" ", "Ġ")


def alternatives_misnamed(request: Json, chunks: list[Json]) -> None:
    for choice in choices(chunks) if request.get("stream") else ():
        for row in (choice.get("logprobs") or {}).get("top_logprobs") or ():
            for name in [*row]:
                row[f"{name}?"] = row.pop(name)


SERVER_FAULTS = [
    ServerFault("a call's arguments are lost with several tokens in a chunk (31501)", arguments_lost),
    ServerFault("a stream loses the last brace of the arguments (10781)", last_brace_lost),
    ServerFault("a stream has the reasoning in the content (45687)", reasoning_as_content),
    ServerFault("with thinking off, a stream has the answer as reasoning (40816)", answer_as_reasoning),
    ServerFault(
        "after a tool's result, a stream has the reasoning in the content (39885)",
        reasoning_leaks_after_a_tool,
    ),
    ServerFault(
        "a streamed call ends with no finish reason (27572)",
        finish_as("tool_calls", None, lambda request, _: request.get("stream")),
    ),
    ServerFault(
        "a call that is cut short ends as a whole one (47963)",
        finish_as("length", "tool_calls", lambda _, chunks: arguments(chunks)),
    ),
    ServerFault("a stream's usage counts chunks (8625)", usage_counts_chunks),
    ServerFault("logprobs have the vocabulary's pieces for text (2918)", raw_pieces),
    ServerFault("a streamed completion's best tokens are not its text (5699)", alternatives_misnamed),
    ServerFault(
        "the server has a top-p of its own", request=lambda request: request.setdefault("top_p", 0.8)
    ),
]
BY_NAME = {fault.name: fault for fault in SERVER_FAULTS}
