"""Names the place of a float32 difference without `--explain`, where the running engines can show it."""

from __future__ import annotations

from harness.diagnose.conditions import Conditions
from harness.diagnose.explain import Inquiry
from harness.diagnose.retry import Retrier
from harness.engines.base import Capability
from harness.report.lead import leading_findings


def name_place(retrier: Retrier) -> None:
    """It costs a few passes over one case, and starts no vLLM. What is unsure is left for `--explain`."""
    if not _is_cheap(retrier) or retrier.only_in_prompts or not (worst := retrier.worst_cases()):
        return
    finding = next(f for f in leading_findings(retrier.result) if f.case == worst[0])
    if finding.known or finding.known_cause or finding.code == "adapter_refused":
        return
    retrier.executor.progress.show("Finding where the sides part")
    inquiry = Inquiry(retrier, worst[0], Conditions(retrier.plan.candidate))
    try:
        placement = inquiry.place()
    except Exception as error:  # Nobody asked for this, so it must not cost them their verdict.
        words = str(error).partition("\n")[0] or type(error).__name__
        retrier.result.notes.append(f"The place of the difference could not be looked for: {words}")
        return
    if placement.location:
        retrier.result.location = placement.location
        finding.causes += [*placement.causes, *inquiry.differing_settings(placement)]


def _is_cheap(retrier: Retrier) -> bool:
    plan, result = retrier.plan, retrier.result
    if result.stage != "model" or result.location or result.gates or plan.reference.streamed:
        return False
    return all(
        side.dtype == "float32"
        and side.can(Capability.ACTIVATIONS)
        and setup
        and setup.facts.eager is not False
        for side, setup in ((plan.reference, result.reference), (plan.candidate, result.candidate))
    )
