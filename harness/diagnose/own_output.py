"""Has the reference write its own answer to the worst case. For the verdict it only gave scores."""

from __future__ import annotations

from dataclasses import replace

from harness.diagnose.retry import Retrier
from harness.engines.base import Capability


def add_own_output(retrier: Retrier) -> None:
    """This is for show. Whatever goes wrong here is a note, and the verdict stands."""
    result, reference, worst = retrier.result, retrier.plan.reference, retrier.worst_cases()
    if not worst or result.stage in ("text", "response") or not reference.can(Capability.GENERATE):
        return
    if reference.streamed:  # It would read the whole checkpoint for each token.
        return
    case, job = result.cases[worst[0]], retrier.plan.jobs[worst[0]]
    if case.reference_own_text is not None or None in (case.reference_text, case.candidate_text):
        return
    # Two samples differ by chance, and a grammar is vLLM's alone.
    if not job.request.generates or job.request.samples or job.request.constraints:
        return
    retrier.executor.progress.show("The reference writes its own answer")
    try:
        [(_, trace)] = retrier.executor.session(reference).generate([replace(job, schedule="alone")], None)
        case.reference_own_text, failure = trace.text, trace.why * (trace.outcome == "failed")
    except Exception as error:
        failure = str(error).partition("\n")[0] or type(error).__name__
    if failure:
        result.notes.append(f"The reference could not write its own answer to {case.name}: {failure}")
