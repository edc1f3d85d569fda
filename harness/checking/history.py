"""Fills in the earlier answers of a conversation that the candidate itself holds, as MT-Bench's are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.checking.execute import Executor
from harness.checking.plan import CheckPlan
from harness.core.case import OWN_ANSWER, OWN_TOKENS
from harness.core.errors import EngineError
from harness.core.job import Job
from harness.core.request import Request

_OPEN = [{"type": "text", "text": OWN_ANSWER}]


class Answer(NamedTuple):
    text: str
    ids: list[int]


def with_histories(executor: Executor, plan: CheckPlan) -> CheckPlan:
    """The plan with no answer left open. The candidate writes them a turn at a time."""
    answers: dict[int, list[Answer]] = {job.index: [] for job in plan.jobs}
    for turn in range(max((len(job.earlier) for job in plan.jobs), default=0)):
        # The later turns of one conversation all build on the same answer, which is asked for once.
        alike: dict[str, list[Job]] = {}
        for job in (job for job in plan.jobs if len(job.earlier) > turn):
            request = _filled(job.earlier[turn], answers[job.index])
            alike.setdefault(request.key(), []).append(replace(job, request=request, earlier=[]))
        texts = _answers(executor, plan, [same[0] for same in alike.values()])
        for same, text in zip(alike.values(), texts, strict=True):
            for job in same:
                answers[job.index].append(text)
    return replace(plan, jobs=tuple(_answered(j, answers[j.index]) if j.earlier else j for j in plan.jobs))


def _answers(executor: Executor, plan: CheckPlan, asked: Sequence[Job]) -> list[Answer]:
    texts = []
    for job, trace in zip(asked, executor.generate(plan.candidate, asked, plan.jobs)[1], strict=True):
        if trace.outcome == "failed":
            raise EngineError(f"The candidate broke on a turn before {job.name}: {trace.why}")
        # A server's parser may have taken the text apart. A refused turn is refused again in the next.
        tokenizer = plan.candidate.checkpoint.tokenizer
        decoded = tokenizer.decode(trace.output_ids) if tokenizer else ""
        texts.append(Answer(decoded if trace.text is None else trace.text, trace.output_ids))
    return texts


def _answered(job: Job, answers: Sequence[Answer]) -> Job:
    request = _filled(job.request, answers)
    return replace(job, request=request, earlier=[], prompt=_filled_text(job.prompt, answers))


def _filled(request: Request, answers: Sequence[Answer]) -> Request:
    left = iter(answers)
    if request.prompt_ids:
        pieces = (next(left).ids if token == OWN_TOKENS else [token] for token in request.prompt_ids)
        return replace(request, prompt_ids=[token for piece in pieces for token in piece])
    if request.messages is None:
        return replace(request, prompt=request.prompt and _filled_text(request.prompt, answers))
    messages = [
        {**message, "content": [{"type": "text", "text": next(left).text}]}
        if message["content"] == _OPEN
        else message
        for message in request.messages
    ]
    return replace(request, messages=messages)


def _filled_text(text: str, answers: Sequence[Answer]) -> str:
    first, *rest = text.split(OWN_ANSWER, len(answers))
    return first + "".join(answer.text + after for answer, after in zip(answers, rest, strict=False))
