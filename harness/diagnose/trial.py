"""Whether a fault is still there under other conditions. Every search for its cause asks this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from harness.checking.execute import Executor
from harness.checking.judge import compare_case, judge
from harness.checking.plan import CheckPlan
from harness.core.errors import EngineError
from harness.core.evidence import Evidence
from harness.core.result import IN_PROMPT, Finding, Result, Stage

BUDGET = 32
"""The most plans that are run to look into one result."""
MOSTLY_THERE = 0.6
"""One case's mean is noisy, so an error that keeps this share has not gone, even under the allowance."""


class Answer(Enum):
    SAME = auto()
    GONE = auto()
    UNKNOWN = auto()
    """The case did not reach the fault's stage, another fault took its place, or the budget ran out."""


@dataclass(frozen=True)
class Fault:
    """What tells one fault from another, so that a search cannot slide between them."""

    stage: Stage | None
    code: str
    case: str | None
    """Its name, or None for a finding about all cases."""

    @classmethod
    def of(cls, finding: Finding, names: Sequence[str]) -> Fault:
        code = "logprobs" if finding.code == IN_PROMPT else finding.code
        return cls(finding.stage, code, None if finding.case is None else names[finding.case])


@dataclass
class Trials:
    executor: Executor
    result: Result
    _run: list[tuple[CheckPlan, Evidence]] = field(default_factory=list)

    def __call__(self, plan: CheckPlan, finding: Finding) -> Answer:
        """A retry is judged by the result's allowance. Any other plan has to earn a verdict of its own."""
        evidence = next((evidence for known, evidence in self._run if known == plan), None)
        if evidence is None:
            if len(self._run) >= BUDGET:
                return Answer.UNKNOWN
            self._run.append((plan, evidence := self.executor.execute(plan)))
        fault = Fault.of(finding, [case.name for case in self.result.cases])
        if plan.is_retry:
            return self._by_allowance(plan, evidence, fault, self.result.cases[finding.case or 0].mean_error)
        again = judge(evidence).result
        found = {Fault.of(one, [job.name for job in plan.jobs]) for one in again.findings}
        if (again.verdict, again.stage) == ("different", fault.stage) and fault in found:
            return Answer.SAME
        return Answer.GONE if again else Answer.UNKNOWN

    def _by_allowance(
        self, plan: CheckPlan, evidence: Evidence, fault: Fault, before: float | None
    ) -> Answer:
        seen = next((seen for seen in evidence.observations if seen.job.name == fault.case), None)
        if seen is None:
            raise EngineError(evidence.failure or "The case did not run again.")
        errors = plan.method.measure(seen)
        found = compare_case(seen, evidence.terms, errors, self.result.allowance)
        if fault.stage and (finding := found.get(fault.stage)):
            return Answer.SAME if finding.code == fault.code else Answer.UNKNOWN
        if plan.method.failure(seen.pair) or fault.stage not in found:
            return Answer.UNKNOWN
        is_there = (
            fault.stage == "model" and errors is not None and errors.mean > MOSTLY_THERE * (before or 0)
        )
        return Answer.SAME if is_there else Answer.GONE
