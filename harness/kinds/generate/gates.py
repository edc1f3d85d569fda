"""What a check plans differently for a candidate that is meant to differ a little."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from harness.cases.passages import passage_cases
from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.options import GATES, Options
from harness.core.result import QuantisedRun, Result
from harness.engines.base import Capability, Engine
from harness.families import Family
from harness.kinds.generate.compare.decoding import FEWEST_STEPS
from harness.kinds.generate.requests import JobMaker

GATE_LOGPROBS = 256
SERVED_LOGPROBS = 20
"""The most that vLLM gives, unless it is started for more."""
DECODING_CASES = 4


def with_gate_logprobs(options: Options, family: Family, engines: Sequence[Engine]) -> Options:
    """KL is taken over the best tokens, and the fewer those are, the more of it is missed."""
    if not options.gates or options.num_logprobs or any(engine.preset.jobs for engine in engines):
        return options
    is_ours = all(Capability.LOAD in engine.capabilities and not engine.preset.model for engine in engines)
    count = GATE_LOGPROBS if is_ours and "max_logprobs" not in options.engine_args else SERVED_LOGPROBS
    return replace(options, num_logprobs=min(count, family.checkpoint.text_config.get("vocab_size") or count))


def passage_jobs(options: Options, family: Family, maker: JobMaker, jobs: Sequence[Job]) -> list[Job]:
    """What a gate needs beside the cases: text for a perplexity, and decode steps."""
    return [*_passages(options, family, maker, jobs), *(_decoding(jobs) if options.gates else ())]


def _decoding(jobs: Sequence[Job]) -> list[Job]:
    """Where the cases are too short to decode, as with one token of an answer, some go on past their end."""
    generating = (job for job in jobs if job.request.generates)
    plain = {job.request.key(): job for job in generating if not job.request.generation.allowed_ids}
    if sum(job.request.max_tokens - 1 for job in plain.values()) >= 2 * FEWEST_STEPS:  # Some end early.
        return []
    chosen = list(plain.values())[:DECODING_CASES]
    going_on: dict[str, Any] = {"max_tokens": FEWEST_STEPS + 1, "stop": [], "stop_token_ids": []}
    requests = (
        j.request.generating(sampling={**j.request.sampling, "ignore_eos": True}, **going_on) for j in chosen
    )
    return [
        replace(job, name=f"{job.name}, decoding", request=request, is_added=True)
        for job, request in zip(chosen, requests, strict=True)
    ]


def _passages(options: Options, family: Family, maker: JobMaker, jobs: Sequence[Job]) -> list[Job]:
    """The built-in suites gain them under any gate. A user's own cases do only if a perplexity needs them."""
    has_answers = any(job.request.scoring.answer is not None for job in jobs)
    is_wanted = options.max_perplexity_ratio and not has_answers if options.has_own_cases else options.gates
    if not is_wanted or family.needs_media or not family.takes_conversations:
        return []
    answered = (next(maker.jobs(case, score_answers=True)) for case in passage_cases())
    return [replace(job, name=job.name.partition(",")[0], is_added=options.has_own_cases) for job in answered]


def refuse_sampled(options: Options, jobs: Sequence[Job]) -> None:
    if options.gates and (job := next((job for job in jobs if job.request.has_rule), None)):
        raise InputError(
            f"{job.name} samples or steers its output, and a gate needs plain greedy cases: with other "
            "logprobs, the reference cannot tell whether a choice was right. Take its sampling settings out."
        )


def quantised_run(options: Options, check: Callable[[Options], Result]) -> QuantisedRun:
    """The other question: whether the candidate runs its quantised checkpoint as the reference does."""
    assert options.candidate_model
    alone = replace(options, model=options.candidate_model, candidate_model=None, revision=None, adapters=())
    unset: dict[str, Any] = dict.fromkeys([*GATES, "tolerance"])
    alone = replace(alone, explain=False, repro=None, only=(), **unset)
    try:
        result = check(alone)
    except InputError as error:
        return QuantisedRun(reason=str(error), command=alone.command())
    run = QuantisedRun(
        result.verdict, result.stage, reason="".join(result.errors[:1]), command=result.command
    )
    if result.figures and result.allowance:
        run.mean_error, run.allowed = result.figures.mean, result.allowance.mean
    return run
