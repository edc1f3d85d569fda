"""What a difference depends on: its batch, compilation, and each of the user's own settings."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from harness.checking.plan import CheckPlan
from harness.core.errors import EngineError
from harness.core.job import Job
from harness.core.reported import Facts
from harness.diagnose.retry import Retrier
from harness.diagnose.trial import Answer
from harness.engines.base import Capability, Side
from harness.report.wording.explaining import said

CACHES_OFF = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
ABOUT_THE_CHECK = ("enforce_eager", "logprobs_mode")
"""The first is tried by itself, and the cases were made for the second."""
SCHEDULING = {
    *("max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill", "long_prefill_token_threshold"),
    *("max_num_partial_prefills", "scheduling_policy", "enable_prefix_caching", "mm_processor_cache_gb"),
    *("num_gpu_blocks_override", "kv_cache_memory_bytes", "gpu_memory_utilization"),
}
"""These say what runs together and what stays cached. They bring out faults that lie elsewhere."""


@dataclass
class Conditions:
    candidate: Side
    """In eager mode where it can be, since hooks see nothing in a compiled model."""
    evidence: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    """Sentences that name a setting without which the difference goes."""
    needs_compiling: bool = False


def find_conditions(retrier: Retrier, number: int, jobs: list[Job]) -> Conditions:
    """`jobs` are the least that is known to show the difference in the case of this number."""
    plan, alone, setup = retrier.plan, retrier.alone.get(number), retrier.result.candidate
    found, facts = Conditions(plan.candidate), setup.facts if setup else Facts()
    if alone is not None:
        found.evidence.append(said("alone", outcome=_outcome(alone)))
    if not plan.candidate.can(Capability.ENGINE_ARGS) or not plan.method.runs_model:
        return found
    is_eager = facts.eager
    found.evidence += [said("eager")] if is_eager else []
    if plan.candidate.engine.preset.patched:
        found.needs_compiling = is_eager is False
        found.evidence.append(said("patched"))
        return found
    if plan.jobs[number].request.samples:  # It may draw other tokens, and agree for that reason alone.
        found.needs_compiling = not is_eager
        return found
    # Fewer cases would get a shorter context, and some kinds of rope depend on it.
    plan = plan.retry(plan.jobs, **retrier.executor.session(plan.candidate).grown_arguments())
    if alone is False:
        answer = retrier.trial(plan.retry(jobs, **CACHES_OFF), retrier.finding_of(number))
        if answer is not Answer.UNKNOWN:
            found.evidence.append(said("caches_off", outcome=_outcome(answer is Answer.SAME)))
    if not is_eager:
        eager = plan.retry(jobs, enforce_eager=True)
        found.candidate, found.needs_compiling = eager.candidate, retrier.is_gone(eager, number)
        found.evidence.append(said("compiled" if found.needs_compiling else "in_eager"))
        if found.needs_compiling:
            found.causes.append(found.evidence[-1])
            return found
    _try_settings(retrier, number, replace(plan.retry(jobs), candidate=found.candidate), facts, found)
    return found


def _try_settings(retrier: Retrier, number: int, retry: CheckPlan, facts: Facts, found: Conditions) -> None:
    """Each is turned off by itself. An argument that the reference has too is no difference between them."""
    side = retry.candidate
    cleared: dict[str, list[str]] = {"argument": [], "plugin": []}
    shared, arguments = (*ABOUT_THE_CHECK, *retry.reference.engine_args), side.engine_args.items()
    tries = [
        ("argument", name, replace(side, engine_args={k: v for k, v in arguments if k != name}))
        for name in retrier.plan.candidate.engine_args
        if name not in shared
    ]
    tries += [("plugin", name, replace(side, without_plugin=name)) for name in facts.plugins or ()]
    for kind, name, changed in tries:
        try:
            answer = retrier.trial(replace(retry, candidate=changed), retrier.finding_of(number))
        except EngineError:
            answer = Answer.UNKNOWN
        if answer is Answer.GONE and kind == "argument" and name in SCHEDULING:
            found.evidence.append(said("scheduling", name=name))
        elif answer is Answer.GONE:
            found.causes.append(said(kind, name=name))
            found.evidence.append(found.causes[-1])
        elif answer is Answer.SAME:
            cleared[kind].append(name)
        elif kind == "argument":
            found.evidence.append(said("argument_needed", name=name))
    found.evidence += [said(f"{kind}s_cleared", names=", ".join(n)) for kind, n in cleared.items() if n]


def _outcome(differs: bool) -> str:
    return "still shows" if differs else "goes away"
