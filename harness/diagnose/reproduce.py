"""Finds a short command that shows a difference again. It is run before it is offered."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from harness.checking.history import with_histories
from harness.checking.plan import CheckPlan, make_plan
from harness.compare.guards import FEWEST_POSITIONS
from harness.core.errors import EngineError, InputError
from harness.core.options import Options, retyped
from harness.core.result import IN_PROMPT, Finding
from harness.diagnose.retry import Retrier
from harness.diagnose.trial import Answer
from harness.engines.base import Side
from harness.runtime.scratch import spool


def reproduction(retrier: Retrier, finding: Finding) -> tuple[str, bool]:
    """The command, and whether it was seen to show the difference."""
    plan, whole = retrier.plan, _whole(retrier)
    if any(side.engine.preset.patched for side in (plan.reference, plan.candidate)):
        return whole.command(), False
    if plan.options.serve:  # Each smaller command would start a server of its own.
        return plan.options.command(), True
    retrier.executor.progress.show("Trying the command that reproduces it")
    for options in _smaller(retrier, whole, finding):
        if _shows_it(retrier, options, finding):
            return options.command(), True
    # If a command line can say all that this check was given, then that command has just been run.
    typed = retyped(plan.options)
    lost = (name for name, value in vars(plan.options).items() if _as_typed(value) != getattr(typed, name))
    return whole.command(), set(lost) <= {"explain"} or _shows_it(retrier, whole, finding)


def _as_typed(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_as_typed, value))
    return str(value) if isinstance(value, Path) else value


def _whole(retrier: Retrier) -> Options:
    """The check's options, with what the candidate was given in other ways."""
    options, candidate = retrier.plan.options, retrier.plan.candidate
    if not isinstance(options.candidate, str | Path | None):  # A runner, which a test has started.
        other = None if candidate.checkpoint.name == options.model else candidate.checkpoint.name
        options = replace(
            options,
            candidate_model=other,
            dtype=candidate.dtype,
            engine_args=candidate.engine_args,
            processor_args=candidate.processor_args,
            trust_remote_code=options.trust_remote_code or candidate.trust_remote_code,
        )
    # Fewer cases would get a shorter context, and some kinds of rope depend on it.
    ours, theirs = (retrier.executor.session(side) for side in (retrier.plan.reference, candidate))
    grown = ours.grown_arguments() | theirs.grown_arguments()
    return replace(options, engine_args={**grown, **options.engine_args})


def _smaller(retrier: Retrier, whole: Options, finding: Finding) -> Iterator[Options]:
    """The smallest first."""
    if finding.case is None:
        return
    plan, job = retrier.plan, retrier.plan.jobs[finding.case]
    if retrier.alone.get(finding.case) is not False:
        alone = replace(whole, only=[job.name])
        is_in_prompt = finding.stage == "prompt" or finding.code == IN_PROMPT
        needed = 0 if is_in_prompt else (finding.position or 0) + 1
        tokens = max(FEWEST_POSITIONS[plan.noisy_dtype], needed, job.request.sampling.get("min_tokens", 0))
        if tokens < job.request.max_tokens and plan.method.has_logprobs:
            yield replace(alone, max_tokens=tokens)
        if len(plan.jobs) > 1:
            yield alone


def _shows_it(retrier: Retrier, options: Options, finding: Finding) -> bool:
    """A whole check, from the command's own words, with an allowance and a verdict of its own."""
    executor = retrier.executor
    try:
        with spool() as folder:
            plan = executor.with_dtypes(
                _on_running_engines(make_plan(retyped(options), folder), retrier.plan)
            )
            return retrier.trial(with_histories(executor, plan), finding) is Answer.SAME
    except (InputError, EngineError):
        return False


def _on_running_engines(plan: CheckPlan, first: CheckPlan) -> CheckPlan:
    """A side that would start just as one of the first check did need not start again."""

    def reused(new: Side | None, old: Side | None) -> Side | None:
        if new is None or old is None or type(new.engine) is not type(old.engine):
            return new
        return old if replace(new, engine=old.engine, family=old.family) == old else new

    roles = ("reference", "candidate", "float32_reference")
    sides: dict = {role: reused(getattr(plan, role), getattr(first, role)) for role in roles}
    return replace(plan, **sides)
