"""Makes a recording of one engine."""

from __future__ import annotations

import math
from contextlib import ExitStack
from pathlib import Path

from harness.checking.execute import Executor
from harness.checking.history import with_histories
from harness.checking.plan import CheckPlan, make_plan
from harness.compare.peers import SHORT
from harness.core.errors import EngineError
from harness.core.evidence import Evidence, Noise
from harness.core.job import Job
from harness.core.options import Options
from harness.core.trace import Target, Trace
from harness.engines.context_limit import beyond_limit
from harness.engines.recording.engine import Recording
from harness.engines.recording.secrets import refuse_printed
from harness.report.wording import sentence
from harness.runtime.pool import shared_pool
from harness.runtime.scratch import spool

FLOAT32_NOISE_CASES = 6
NOT_COMPARED = (
    "The recording was not compared with Transformers: it holds what this engine does, right or wrong. "
    "To compare it, give it to `vllm-parity check` as --candidate."
)


def record(options: Options, path: Path) -> list[str]:
    """Record the options' candidate, and give what the user should be told. A failure writes nothing."""
    with shared_pool().keeping_warm(options.keep_warm), ExitStack() as stack:
        plan = make_plan(options, stack.enter_context(spool()), one_sided=True)
        executor = Executor(stack)
        plan = with_histories(executor, executor.with_dtypes(plan))
        setup, traces = executor.generate(plan.candidate, plan.jobs)
        traced = list(zip(plan.jobs, traces, strict=True))
        if problem := _unfit(executor, plan, traced):
            raise EngineError(f"Nothing was recorded. {problem}")
        refuse_printed(plan.candidate.checkpoint, traced)
        noise, unmeasured = _noise(executor, plan, traced)
        if change := executor.changed_input():
            raise EngineError(change)
        Recording(setup, list(plan.jobs), traces, noise).write(path)
    return [
        f"Recorded {len(traces)} cases of {setup.model} on {setup.label}, {plan.candidate.dtype}, in {path}",
        NOT_COMPARED,
        *dict.fromkeys(plan.notes),
        *([] if noise else [f"It holds no measured noise, since {unmeasured}."]),
    ]


def _unfit(executor: Executor, plan: CheckPlan, traced: list[tuple[Job, Trace]]) -> str | None:
    """Why agreement with this recording would prove nothing."""
    if problem := beyond_limit(plan.candidate, traced):
        return problem
    for job, trace in traced:
        if not (trace.ran or trace.refused):
            return f"The engine could not run {job.name}: {trace.why}"
        values = trace.pooled.values if trace.pooled else trace.logprobs.values
        if not job.request.generation.allowed_ids and not math.isfinite(values.sum()):
            return f"The engine gave NaN or infinity on {job.name}. Try another --dtype."
    if not any(trace.output_ids or trace.pooled for _, trace in traced):
        return f"The engine refuses every case: {traced[0][1].why}"
    executor.probe(plan, plan.candidate, traced, evidence := Evidence(plan.terms, list(plan.jobs)))
    blind = plan.method.blindness(evidence, [(job, trace) for job, trace in traced if trace.ran])
    return "\n".join(executor.incidents(plan)) or (sentence(blind) if blind else None)


def _noise(executor: Executor, plan: CheckPlan, traced: list[tuple[Job, Trace]]) -> tuple[Noise | None, str]:
    """No errors are known yet, so in float32 the longest of the short cases stand for all of those."""
    if plan.float32_reference is None:
        return None, plan.unmeasured
    ran = [(job, trace) for job, trace in traced if trace.output_ids or trace.pooled]
    distinct = {j.request.key(): (j, t) for j, t in ran if not j.request.generation.allowed_ids}
    chosen = sorted(distinct.values(), key=lambda item: -len(item[1].prompt_ids))
    if plan.noisy_dtype == "float32":
        long = sum(len(trace.prompt_ids + trace.output_ids) > SHORT for _, trace in chosen)
        chosen = chosen[: long + max(FLOAT32_NOISE_CASES, plan.method.float32_noise_cases)]
    try:
        return executor.measure_noise(plan, [(job, Target.of(trace)) for job, trace in chosen]), ""
    except EngineError as error:
        return None, f"Transformers cannot run the model ({str(error).splitlines()[0]})"
