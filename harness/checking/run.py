"""A check from start to end: the one path that the command, pytest and `harness.check` share."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack

from harness.checking.execute import CutShort, Executor, describe_failure
from harness.checking.explain import explain
from harness.checking.gates import quantised_run
from harness.checking.history import with_histories
from harness.checking.judge import judge
from harness.checking.known import read_known
from harness.checking.own_output import add_own_output
from harness.checking.plan import CheckPlan, make_plan
from harness.checking.retry import Retrier
from harness.checking.rollouts import check_rollouts
from harness.core.errors import EngineError
from harness.core.evidence import Evidence
from harness.core.options import Options
from harness.core.result import Result
from harness.engines.base import Capability
from harness.engines.pool import shared_pool
from harness.engines.scratch import spool
from harness.report.terminal import ReadableResult
from harness.report.wording import sentence


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the cases that had finished."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


def run_check(options: Options, keep: Callable[[Evidence], None] = lambda _: None) -> Result:
    """Raises InputError for bad input. An engine's failure is a result with the verdict `error`.

    `keep` is shown the evidence that the verdict rests on.
    """
    began = time.monotonic()
    result: Result = ReadableResult(options.model, command=options.command())
    try:
        with ExitStack() as stack:
            stack.enter_context(shared_pool().keeping_warm(options.keep_warm))
            if options.rollouts:
                result = check_rollouts(options, stack)
                return result
            plan = make_plan(options, stack.enter_context(spool()))
            executor = Executor(stack)
            plan = with_histories(executor, executor.with_dtypes(plan))
            try:
                evidence = _at_one_time(executor, plan)
            except CutShort as cut:
                result = judge(cut.evidence)
                raise
            keep(evidence)
            result = judge(evidence)
            if result.verdict == "different":
                _investigate(Retrier(executor, plan, result))
            elif options.explain and result.verdict == "equivalent":
                result.notes.append("Nothing differs, so there is no location to name.")
            if not result and not options.candidate_model and not plan.candidate.engine.preset.patched:
                result.notes += _known_causes(result, plan, evidence)
        if result.closeness and _has_own_quantised_checkpoint(plan):
            result.quantised_run = quantised_run(options, run_check)
    except (EngineError, OSError, MemoryError) as error:
        result.verdict = "error"
        result.errors.append(describe_failure(error))
    except KeyboardInterrupt:
        result.verdict = "error"
        result.errors.insert(0, "The run was interrupted. Its finished cases are kept.")
        raise Interrupted(result) from None
    finally:
        result.seconds = time.monotonic() - began
    return result


def _has_own_quantised_checkpoint(plan: CheckPlan) -> bool:
    """And the reference is a Transformers that could load it too."""
    is_other = plan.requantised and bool(plan.options.candidate_model)
    return is_other and plan.candidate.checkpoint.quantised and plan.reference.can(Capability.NOISE)


def _known_causes(result: Result, plan: CheckPlan, evidence: Evidence) -> list[str]:
    traces = (seen.pair.candidate for seen in evidence.observations)
    longest = max((len(trace.prompt_ids) + len(trace.output_ids) for trace in traces), default=0)
    return [*map(sentence, read_known("default").remarks(result, plan.family.checkpoint, longest))]


def _at_one_time(executor: Executor, plan: CheckPlan) -> Evidence:
    """A chat template may print the date. If that changed between the two sides' turns, both run again."""
    before, evidence = plan.family.checkpoint.clock(), executor.execute(plan)
    if plan.family.checkpoint.clock() != before and judge(evidence).stage == "prompt":
        evidence = executor.execute(plan)
    return evidence


def _investigate(retrier: Retrier) -> None:
    """The verdict stands whatever happens here."""
    try:
        add_own_output(retrier)
        retrier.name_conditions()
        if retrier.plan.options.explain:
            explain(retrier)
    except (EngineError, OSError, MemoryError) as error:
        retrier.result.notes.append(f"The difference could not be looked into further: {error}")
