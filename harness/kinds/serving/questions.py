"""The requests that show what a server's clients receive."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from harness.core.evidence import Evidence
from harness.core.responses import REASONING_MARK, Exchange, Response, ServingEvidence
from harness.engines.base import Session
from harness.engines.worker.text import whole_pieces
from harness.kinds.serving.defaults import NEUTRAL, probe_defaults
from harness.kinds.serving.scripts import CALLS, QUESTION, Playwright, Scene

CHUNKS = (1, 5)
"""The tokens in each chunk of a stream. Speculation and a busy server put several in one."""
GREEDY = NEUTRAL | {"temperature": 0}
MANY_BYTES = "The naïve gull of 東京 said:  Привет 🦜\n"
CONCURRENCY = 8


def question(server: Session, evidence: Evidence) -> ServingEvidence:
    checkpoint = server.side.checkpoint
    given = (job.request.chat for job in evidence.jobs)
    own = next((chat["chat_template"] for chat in given if "chat_template" in chat), "")
    found = ServingEvidence(template=own or checkpoint.chat_templates)
    chats = bool(found.template) and any(job.request.messages for job in evidence.jobs)
    prompt: dict[str, Any] = {"prompt": "The tide table for Brest says that", "logprobs": 2}
    asked = {"messages": [QUESTION], "logprobs": True, "top_logprobs": 2} if chats else prompt
    playwright = Playwright(server) if chats and checkpoint.tokenizer else None
    scenes = list(playwright.scenes()) if playwright else []
    plain = dict(_plain_requests(server, prompt, asked if chats else None))
    # Alone, since with LoRA on a CPU a request for prompt logprobs that shares a batch ends the server.
    echo = GREEDY | prompt | {"prompt": MANY_BYTES, "max_tokens": 12, "echo": True, "prompt_logprobs": 2}
    found.exchanges = [_exchange(server, "an echoed prompt", echo)]
    with ThreadPoolExecutor(CONCURRENCY) as threads:
        played = [threads.submit(_play, server, playwright, scene) for scene in scenes if playwright]
        found.exchanges += threads.map(partial(_exchange, server), plain, plain.values())
        forced = [exchange for future in played for exchange in future.result()]
    found.exchanges += forced
    found.unforced = [one.name for one in forced if not one.script]
    found.unforced += ["an answer"] * (chats and not scenes)
    found.answers_plainly = _answers_plainly(found.template, scenes)
    is_told = bool(evidence.candidate and evidence.candidate.facts.sampling_defaults is not None)
    found.defaults = probe_defaults(server, asked, is_told)
    tokens = {
        one.token for each in found.exchanges for response in each.responses for one in response.spellings
    }
    found.pieces = whole_pieces(checkpoint.tokenizer, tokens)
    return found


def _plain_requests(
    server: Session, prompt: dict[str, Any], chat: dict[str, Any] | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    tokenizer, short = server.side.checkpoint.tokenizer, GREEDY | {"max_tokens": 12}
    for route, asked in {"completion": prompt, **({"chat": chat} if chat else {})}.items():
        yield f"a {route}", asked | short
        yield f"a {route} with stop strings", asked | short | {"stop": [" the", "e ", "in", "zzzzzzzzzzzz"]}
        if tokenizer:  # With a penalty it goes through them, and so through the parts of characters.
            ids = tokenizer.encode(MANY_BYTES, add_special_tokens=False).ids
            steered = {"allowed_token_ids": sorted(set(ids)), "frequency_penalty": 2, "max_tokens": 24}
            yield f"a {route} of many-byte characters", asked | short | steered


def _exchange(server: Session, name: str, body: dict[str, Any], whole: Response | None = None) -> Exchange:
    """vLLM streams no prompt logprobs."""
    chunks = () if "prompt_logprobs" in body else CHUNKS
    return Exchange(name, [whole or server.respond(body), *(server.respond(body, chunk) for chunk in chunks)])


def _play(server: Session, playwright: Playwright, scene: Scene) -> list[Exchange]:
    """An exchange with no script shows what the model wrote when it could not be forced."""
    tried: list[Response] = []
    for script, forcing in playwright.forcings(scene):
        if "logit_bias" not in forcing and not tried[-1].error:
            continue
        body = scene.body | GREEDY | forcing
        tried.append(whole := server.respond(body))
        if "tool_call_parser" in whole.error.replace("-", "_"):
            return []  # It has none, and its clients are told so.
        # Our own forcing can end a request too. The parser is to blame only if the text comes without it.
        unparsed = GREEDY | forcing | {"prompt": scene.prompt_ids}
        if (server.respond(unparsed) if whole.error.startswith("HTTP 5") else whole).written == script.text:
            found = [replace(_exchange(server, scene.name, body, whole), script=script)]
            if script.calls == CALLS[:1] and not whole.error:
                cut = body | {"max_tokens": len(whole.token_ids) * 3 // 4}
                exchange = _exchange(server, f"{scene.name} that is cut short", cut)
                found.append(replace(exchange, script=replace(script, is_cut=True)))
            return found
    return [Exchange(scene.name, [response for response in tried if not response.error][-1:])]


def _answers_plainly(template: str, scenes: list[Scene]) -> bool:
    """A template that has marks and prints no reasoning does not say whether the model may leave them out."""
    texts = {scene.name: scene.script.text for scene in scenes}
    if not REASONING_MARK.search(template) and "reasoning" not in template and "thinking" not in template:
        return True
    is_marked = REASONING_MARK.search(texts.get("reasoning and an answer", ""))
    return bool(is_marked) and "an answer" in texts and not REASONING_MARK.search(texts["an answer"])
