"""Whether a fault is still there under other conditions. Every search for its cause asks this."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from harness.checking.execute import Executor
from harness.checking.judge import compare_case, judge
from harness.checking.plan import CheckPlan
from harness.compare.noise import Limit
from harness.core.errors import EngineError
from harness.core.evidence import Evidence, Observation
from harness.core.result import IN_PROMPT, STAGES, Finding, Result, Stage

BUDGET = 32
"""The most plans that are run to look into one result."""
MOSTLY_THERE = 0.6
"""One case's mean is noisy, so an error that keeps this share has not gone, even under the allowance."""
LIKE_SIZE = 10
"""An error that changes by more than this factor is taken to be another fault's."""
GROSS = 3.0
"""In nats. What is computed from memory that was never set has any size beyond this, or is not finite."""
_KINDS = {IN_PROMPT: "logprobs", "not_finite": "logprobs", "block": "logprobs", "forbidden": "stray"}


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


def kind_of(finding: Finding) -> str:
    """Its code, but one for all the ways in which one fault may show as its requests shrink."""
    return _KINDS.get(finding.code, finding.code)


def size_of(error: Finding | float) -> float:
    size = error.size or GROSS if isinstance(error, Finding) else error
    return GROSS if math.isnan(size) else min(size, GROSS)


@dataclass(frozen=True)
class Sighting:
    finding: Finding
    observation: Observation | None = None
    """None for a finding about several cases."""
    worst: float | None = None
    """The worst error in its logprobs, if those are what a script would compare."""


@dataclass
class Trials:
    executor: Executor
    result: Result
    budget: int = BUDGET
    _run: list[tuple[CheckPlan | None, Evidence]] = field(default_factory=list)

    def __call__(self, plan: CheckPlan, finding: Finding) -> Answer:
        """A retry is judged by the result's allowance. Any other plan has to earn a verdict of its own."""
        if (evidence := self._evidence(plan)) is None:
            return Answer.UNKNOWN
        fault = Fault.of(finding, [case.name for case in self.result.cases])
        if plan.is_retry:
            return self._by_allowance(plan, evidence, fault, self.result.cases[finding.case or 0].mean_error)
        again = judge(evidence).result
        found = {Fault.of(one, [job.name for job in plan.jobs]) for one in again.findings}
        if (again.verdict, again.stage) == ("different", fault.stage) and fault in found:
            return Answer.SAME
        return Answer.GONE if again else Answer.UNKNOWN

    @property
    def count(self) -> int:
        return len(self._run)

    def sighting(self, plan: CheckPlan, finding: Finding, is_like: bool = False) -> Sighting | None:
        """The fault in a retry's `compared` case, if it stands clear of the rounding by itself.

        With `is_like`, it must also have about the size and the known causes that `finding` has.
        """
        evidence, allowance = self._evidence(plan), self.result.allowance
        if evidence is None or evidence.failure or not evidence.observations or allowance is None:
            return None
        if plan.compared is None:
            whole = plan.method.over_run(evidence.observations)
            return Sighting(whole) if whole and whole.code == finding.code else None
        [seen] = evidence.observations
        errors = plan.method.measure(seen)
        stages = compare_case(seen, evidence.terms, errors, allowance, Limit(math.inf, allowance.worst))
        found = next(filter(None, (stages.get(stage) for stage in STAGES)), None)
        if found is None or (found.stage, kind_of(found)) != (finding.stage, kind_of(finding)):
            return None
        is_near = 1 / LIKE_SIZE <= size_of(found) / size_of(finding) <= LIKE_SIZE
        has_same_causes = [one.code for one in found.remarks] == [one.code for one in finding.remarks]
        if is_like and not (is_near and (has_same_causes or found.stage == "model")):
            return None
        return Sighting(found, seen, errors.worst if errors and found.stage in ("pixels", "model") else None)

    def forget(self, plan: CheckPlan) -> None:
        """So that it runs again. It still counts against the budget."""
        self._run = [(None if known == plan else known, evidence) for known, evidence in self._run]

    def _evidence(self, plan: CheckPlan) -> Evidence | None:
        evidence = next((evidence for known, evidence in self._run if known == plan), None)
        if evidence is None and self.count < self.budget:
            self._run.append((plan, evidence := self.executor.execute(plan)))
        return evidence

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
