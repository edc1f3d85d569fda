"""A check from start to end: the one path that the command, pytest and `harness.check` share."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from harness.checking.execute import Executor
from harness.checking.history import with_histories
from harness.checking.judge import judge
from harness.checking.plan import CheckPlan, make_plan
from harness.checkpoints.stamps import first_change
from harness.compare.judgement import leading_stage
from harness.core.errors import EngineError, InputError, changed_under_run, describe_failure
from harness.core.evidence import CutShort, Evidence
from harness.core.options import BLANK_PROMPT, Options
from harness.core.result import Remark, Result
from harness.diagnose.at_once import name_place
from harness.diagnose.explain import explain
from harness.diagnose.own_output import add_own_output
from harness.diagnose.retry import Retrier
from harness.engines.base import Capability
from harness.kinds.generate.gates import quantised_run
from harness.kinds.generate.videos import has_uneven_batch
from harness.kinds.rollouts.execute import gather
from harness.kinds.rollouts.plan import plan_rollouts
from harness.known.files import read_known
from harness.known.fitting import Scene, known_remarks
from harness.report.secrets import hide_in_result
from harness.report.subject import new_findings
from harness.report.terminal import ReadableResult
from harness.report.worded import result_of
from harness.report.wording import sentence
from harness.repro.offer import Draft, draft, offer, refuse_unwritable
from harness.running.accept import read_listing, settle
from harness.running.causes import name_causes, suspected
from harness.running.local_twin import explain_locally
from harness.runtime.pool import shared_pool
from harness.runtime.scratch import spool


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
    script: Draft | None = None
    try:
        with ExitStack() as stack:
            stack.enter_context(shared_pool().keeping_warm(options.keep_warm))
            if options.rollouts:
                result = result_of(_rollouts(options, stack))
                return result
            listing = read_listing(options.known)
            # What is known has no part in what runs, or in a command that shows the difference again.
            asked = replace(options, known=None, explain=bool(options.explain or options.repro))
            plan = make_plan(asked, folder := stack.enter_context(spool()))
            _refuse_blank_prompts(plan)
            if options.repro:
                refuse_unwritable(options, plan)
                plan = replace(plan, options=replace(plan.options, repro=None))
            executor = Executor(stack)
            plan = with_histories(executor, executor.with_dtypes(plan))
            evidence = _at_one_time(executor, plan)
            keep(evidence)
            result = result_of(evidence)
            scene, causes = _scene(plan, evidence), [*name_causes(result, evidence)]
            if result.verdict == "different":
                listing.mark(result, scene)
                retrier = Retrier(executor, plan, result)
                shrink = partial(draft, retrier, evidence, options, folder)
                script = _investigate(retrier, listing.needs_location(result, scene), shrink)
                explain_locally(plan, result, run_check, options.repro)
                listing.mark(result, scene)  # Its location may have changed what fits.
            elif options.explain and result.verdict == "equivalent":
                result.notes.append("No output differs, so there is no location to name.")
            if not result and scene.is_as_surveyed:
                causes += known_remarks(read_known("default"), result, scene)
            if evidence.incidents and has_uneven_batch(plan.jobs, plan.family):
                causes.append(Remark("uneven_videos", {"family": plan.family.name}))
            causes += suspected(result)
            result.notes += map(sentence, causes)
            if options.known and result.verdict == "different":
                settle(result, evidence)
        if script:
            offer(script, result, options)
        if result.closeness and _has_own_quantised_checkpoint(plan):
            result.quantised_run = quantised_run(options, run_check)
    except (EngineError, OSError, MemoryError) as error:
        result.verdict = "error"
        result.errors.append(describe_failure(error))
    except KeyboardInterrupt as interrupt:
        result = result_of(interrupt.evidence) if isinstance(interrupt, CutShort) else result
        result.verdict = "error"
        kept = any(case.outcome != "not compared" for case in result.cases)
        what = "Its finished cases are kept." if kept else "No case had finished."
        result.errors.insert(0, f"The run was interrupted. {what}")
        raise Interrupted(result) from None
    finally:
        result.seconds = time.monotonic() - began
        hide_in_result(result, options)
    return result


def _rollouts(options: Options, stack: ExitStack) -> Evidence:
    """A file of them may not fit in memory, so its plan holds no jobs and it is scored as it is read."""
    plan, executor = plan_rollouts(options, stack.enter_context(spool())), Executor(stack)
    evidence = gather(plan, executor.session, executor.progress)
    if change := changed_under_run(file) if (file := first_change(plan.file)) else executor.changed_input():
        raise EngineError(change)
    return evidence


def _has_own_quantised_checkpoint(plan: CheckPlan) -> bool:
    """And the reference is a Transformers that could load it too."""
    is_other = plan.requantised and bool(plan.options.candidate_model)
    return is_other and plan.candidate.checkpoint.quantised and plan.reference.can(Capability.NOISE)


def _refuse_blank_prompts(plan: CheckPlan) -> None:
    """Size factors give an empty prompt its images, but only if the model takes any."""
    options = plan.options
    is_blank = options.size_factors is not None and not all(map(str.strip, options.prompts))
    if is_blank and not any(job.request.files for job in plan.jobs):
        raise InputError(BLANK_PROMPT)


def _scene(plan: CheckPlan, evidence: Evidence) -> Scene:
    numbers = {job.index: number for number, job in enumerate(evidence.jobs)}
    traces = {numbers[seen.job.index]: seen.pair.candidate for seen in evidence.observations}
    lengths = {number: len(trace.prompt_ids) + len(trace.output_ids) for number, trace in traces.items()}
    is_changed = plan.options.candidate_model or plan.candidate.engine.preset.patched
    videos = frozenset(number for number, job in enumerate(evidence.jobs) if job.request.videos)
    return Scene(plan.family.checkpoint, lengths, not is_changed, videos)


def _at_one_time(executor: Executor, plan: CheckPlan) -> Evidence:
    """A chat template may print the date. If that changed between the two sides' turns, both run again."""
    before, evidence = plan.family.checkpoint.clock(), executor.execute(plan)
    if plan.family.checkpoint.clock() != before and judge(evidence).result.stage == "prompt":
        evidence = executor.execute(plan)
    return evidence


def _investigate(retrier: Retrier, must_locate: bool, shrink: Callable[[], Draft | None]) -> Draft | None:
    """Look into the findings that nothing accounts for, if there are any. The verdict stands regardless."""
    result, findings = retrier.result, retrier.result.findings
    result.stage = leading_stage(new_findings(result)) or result.stage
    if unexplained := [f for f in findings if f.stage == result.stage and not (f.known or f.known_cause)]:
        result.findings = [*unexplained, *(f for f in findings if f.stage != result.stage)]
    try:
        add_own_output(retrier)
        retrier.name_conditions()
        if retrier.plan.options.explain or must_locate:
            explain(retrier)
        else:
            name_place(retrier)
        return shrink()
    except (EngineError, OSError, MemoryError) as error:
        retrier.result.notes.append(f"The difference could not be looked into further: {error}")
        return None
    except CutShort:
        raise KeyboardInterrupt from None  # The result is the check's own, and not that of a trial.
    finally:
        result.findings = findings
