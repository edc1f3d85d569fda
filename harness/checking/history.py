"""Fills in the earlier answers of a conversation that the candidate itself holds, as MT-Bench's are."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from harness.checking.execute import Executor
from harness.checking.plan import CheckPlan
from harness.core.case import OWN_ANSWER
from harness.core.errors import EngineError
from harness.core.job import Job
from harness.core.trace import Request


def with_histories(executor: Executor, plan: CheckPlan) -> CheckPlan:
    """The plan with no answer left open. The candidate writes them a turn at a time."""
    jobs = list(plan.jobs)
    while waiting := [job for job in jobs if job.earlier]:
        tokenizer = plan.candidate.checkpoint.tokenizer
        asked = [replace(job, request=job.earlier[0], earlier=[]) for job in waiting]
        answers = {}
        for job, trace in zip(asked, executor.generate(plan.candidate, asked)[1], strict=True):
            if trace.failure:
                raise EngineError(f"The candidate broke on a turn before {job.name}: {trace.failure}")
            # A server's parser may have taken the text apart. A refused turn is refused again in the next.
            decoded = tokenizer.decode(trace.output_ids) if tokenizer else ""
            answers[job.index] = decoded if trace.text is None else trace.text
        jobs = [_answered(job, answers[job.index]) if job.earlier else job for job in jobs]
    return replace(plan, jobs=tuple(jobs))


def _answered(job: Job, answer: str) -> Job:
    def filled(request: Request) -> Request:
        messages: list[dict[str, Any]] = list(request.messages or [])
        for at, message in enumerate(messages):
            if message["content"] == [{"type": "text", "text": OWN_ANSWER}]:
                messages[at] = {**message, "content": [{"type": "text", "text": answer}]}
                return replace(request, messages=messages)
        return replace(request, prompt=(request.prompt or "").replace(OWN_ANSWER, answer, 1))

    prompt = job.prompt.replace(OWN_ANSWER, answer, 1)
    return replace(job, request=filled(job.request), earlier=[*map(filled, job.earlier[1:])], prompt=prompt)
