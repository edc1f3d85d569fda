"""What fits a context. To exceed one that the user set below the checkpoint's own is no difference."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from harness.cases.templates import rendered
from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.tasks import PoolingModel
from harness.core.case import Turn
from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.options import Options
from harness.core.request import Request
from harness.core.trace import Trace
from harness.engines.base import Capability, Engine, Side


def given_limit(engine: Engine, engine_args: Mapping[str, Any]) -> int | None:
    """The `max_model_len` that an engine is given, or already runs with."""
    told = engine_args if Capability.ENGINE_ARGS in engine.capabilities else {}
    limit = engine.context or {**told, **engine.preset.engine_args}.get("max_model_len")
    return limit if isinstance(limit, int) and limit > 0 else None


def own_limit(side: Side) -> int | None:
    """The side's limit, unless its checkpoint takes no more than that anyway."""
    limit, whole = given_limit(side.engine, side.engine_args), _whole(side)
    return limit if limit and (whole is None or limit < whole) else None


def refuse_too_long(side: Side, jobs: Sequence[Job]) -> None:
    """Before anything loads, for the cases that cannot fit whatever a chat template adds to them."""
    limit = own_limit(side)
    if limit and (over := [job for job in jobs if _least(job.request, side, limit) > limit]):
        raise InputError(_words(side, limit, over))


def beyond_limit(side: Side, traced: Sequence[tuple[Job, Trace]]) -> str | None:
    """Why there is no verdict, if the side refused or cut any of these for the sake of its limit."""
    suspects = [(job, trace) for job, trace in traced if trace.is_too_long or _may_be_cut(job.request, trace)]
    if not suspects or not (limit := own_limit(side)):
        return None
    over = [job for job, trace in suspects if trace.is_too_long or _length(trace) >= limit]
    return _words(side, limit, over) if over else None


class Room:
    """Tells, with no engine, the requests that may not fit. It errs on the long side, and counts no media."""

    def __init__(
        self, checkpoint: Checkpoint, engines: Sequence[Engine], options: Options, pools: bool = False
    ) -> None:
        whole = PoolingModel(checkpoint).length_limit if pools else checkpoint.context
        limits = (given_limit(engine, options.engine_args) for engine in engines)
        self._limit = min(filter(None, (whole, *limits)), default=None)
        self._is_own = self._limit != whole
        # At the end of the model's own context a local engine ends the output, where a server refuses.
        is_strict = self._is_own or any(Capability.SERVES in engine.capabilities for engine in engines)
        self._counts_output = is_strict and not options.inputs_only
        self._checkpoint = checkpoint
        self._tokenizer = None if checkpoint.config.get("is_encoder_decoder") else checkpoint.tokenizer
        if self._tokenizer and (self._tokenizer.truncation or self._tokenizer.padding):
            self._tokenizer = deepcopy(self._tokenizer)
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()

    def check(self, request: Request, earlier: Sequence[Request] = ()) -> None:
        """Raises InputError. The answers to `earlier` will be a part of its prompt."""
        if not self._limit:
            return
        needed = self._prompt(request) + sum(one.max_tokens for one in earlier)
        output, remedy = 0, "Shorten it"
        if request.pools:
            cut = request.pooling.truncate_prompt_tokens
            needed = 0 if cut == -1 and not self._is_own else cut if cut and cut > 0 else needed
        elif request.generates and self._counts_output:
            output, remedy = request.max_tokens, "Shorten it, or lower --max-tokens"
        else:
            needed += max(1, self._count(request.scoring.answer or ""))
        if needed + output > self._limit:
            limit = "max_model_len" if self._is_own else "the model's context"
            raise InputError(
                f"It needs about {needed} tokens{f' and {output} of output' * bool(output)}, and {limit} is "
                f"{self._limit}. {remedy}."
            )

    def _count(self, text: str, pair: str | None = None, special: bool = False) -> int:
        if not self._tokenizer:
            return 0
        return len(self._tokenizer.encode(text, pair, add_special_tokens=special))

    def _prompt(self, request: Request) -> int:
        special = request.add_special_tokens is not False
        if request.prompt_ids:
            return len(request.prompt_ids)
        if request.pools:
            pool = request.pooling
            text = (pool.prefix or pool.default_prompt or "") + (request.prompt or "")
            if pool.by_cosine:
                return max(self._count(one or "", special=special) for one in (text, pool.document))
            return self._count(text, pool.document, special)
        if request.messages is None:
            return self._count(request.prompt or "", special=special)
        tokens = self._count(self._conversation(request))
        return tokens + tokens // 50 + 8  # An engine may render or cut it a little otherwise.

    def _conversation(self, request: Request) -> str:
        chat, named = request.chat, self._checkpoint.named_templates
        template = chat.get("chat_template") or (chat.get("tools") and named.get("tool_use"))
        arguments = {"tools": None, **chat, **chat.get("chat_template_kwargs", {})}
        messages = request.messages or []
        texts = ["\n".join(part.get("text") or "" for part in one["content"]) for one in messages]
        for contents in (texts, [one["content"] for one in messages]):
            turns = [
                Turn(one["role"], "", fields={**one, "content": content})
                for one, content in zip(messages, contents, strict=True)
            ]
            # It gives a text for each of two forms of content, which here are the same.
            both = rendered(template or named.get("default", ""), turns, arguments)
            if both and (not texts[-1].strip() or texts[-1].strip()[-20:] in both):
                return both[: len(both) // 2]
        return json.dumps([messages, chat.get("tools"), chat.get("documents")], ensure_ascii=False)


def _whole(side: Side) -> int | None:
    pools = side.task not in ("auto", "generate")
    return PoolingModel(side.checkpoint).length_limit if pools else side.checkpoint.context


def _may_be_cut(request: Request, trace: Trace) -> bool:
    """A server ends an output where its context does. With -1, each side cuts a text to its own limit."""
    ended_early = trace.stop == "length" and len(trace.output_ids) < request.max_tokens
    return ended_early or (request.pools and request.pooling.truncate_prompt_tokens == -1)


def _length(trace: Trace) -> int:
    return len(trace.prompt_ids + trace.output_ids) or (trace.pooled.tokens if trace.pooled else 0)


def _least(request: Request, side: Side, limit: int) -> int:
    """No more than the tokens that it needs. A template may drop a turn, but not the last."""
    if request.pools and (cut := request.pooling.truncate_prompt_tokens):
        return cut
    output = (request.max_tokens if request.generates else 0) if side.weights else 0
    last = request.messages[-1]["content"] if request.messages else []
    text = (request.prompt or "".join(part.get("text") or "" for part in last)).strip()
    prompt = max(len(request.prompt_ids or ()), request.length or 0)
    checkpoint, data = side.checkpoint, text.encode(errors="replace")
    is_known = not (checkpoint.config.get("is_encoder_decoder") or "tokenizer" in side.engine_args)
    if len(data) + output > limit and is_known and checkpoint.tokenizer:
        tokens = sum(checkpoint.tokenizer.encode(data.decode(), add_special_tokens=False).attention_mask)
        prompt = max(prompt, tokens * 9 // 10)  # An engine's tokenizer may cut the text a little otherwise.
    return prompt + output


def _words(side: Side, limit: int, over: Sequence[Job]) -> str:
    if side.can(Capability.SERVES):
        who, remedy = "The server's", "Start it with a higher --max-model-len"
    elif side.can(Capability.GENERATE):
        who, remedy = "vLLM's", "Raise --engine-arg max_model_len or leave it out"
    else:
        who, remedy = "The recorded engine's", "Record it again with a higher max_model_len"
    whole = f", where the model takes {_whole(side)}" if _whole(side) else ""
    names = over[0].name + (f" and {len(over) - 1} more" if len(over) > 1 else "")
    request = over[0].request
    if request.pools and request.pooling.truncate_prompt_tokens and side.can(Capability.SERVES):
        remedy += f", or have both sides cut their text there with --engine-arg max_model_len={limit}"
    output = (
        f", with up to {request.max_tokens} tokens of output" if request.generates and side.weights else ""
    )
    return (
        f"{who} context is limited to {limit} tokens by max_model_len{whole}. That is too few for "
        f"{names}{output}, and is no difference between the engines. {remedy}. "
        "--skip-bad-rows leaves out a file's rows whose text is too long."
    )
