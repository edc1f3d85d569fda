"""The fault that is sought, and whether another check shows that very fault."""

from __future__ import annotations

from dataclasses import dataclass

from harness.compare.judgement import leading_stage
from harness.compare.settings.resolved import SETTING
from harness.core.result import STAGES, Finding, Location, Result
from harness.diagnose.blocks import is_within
from harness.diagnose.trial import Answer, Fault
from harness.known.symptoms import leader
from harness.report.lead import leading_findings


@dataclass(frozen=True)
class Sought:
    result: Result
    """The check of the bad end."""
    finding: Finding

    @classmethod
    def in_result(cls, result: Result) -> Sought:
        """The finding that its report leads with."""
        return cls(result, leader(leading_findings(result)[0], result))

    @property
    def fault(self) -> Fault:
        return _fault(self.finding, self.result)

    def answer(self, result: Result) -> Answer:
        """Another difference decides nothing, unless it leaves the fault's own case in plain view."""
        if result.verdict == "error":
            return Answer.UNKNOWN
        if self.match(result):
            return Answer.SAME
        return Answer.GONE if self._is_ruled_out(result) else Answer.UNKNOWN

    def match(self, result: Result) -> Finding | None:
        ours, theirs = self.result.location, self.place_in(result)
        if ours and theirs and not (is_within(ours, theirs) or is_within(theirs, ours)):
            return None
        near = self._near(result)
        if leading_stage(near) != self.fault.stage:
            return None  # A stage inherits the difference of an earlier one.
        same = (one for one in near if _fault(one, result) == self.fault)
        return next((one for one in same if _detail(one) == _detail(self.finding)), None)

    def place_in(self, result: Result) -> Location | None:
        return result.location if result.stage == self.fault.stage else None

    def _near(self, result: Result) -> list[Finding]:
        """The findings that bear on the fault's case."""
        name = self.fault.case
        return [one for one in result.findings if name is None or _fault(one, result).case in (None, name)]

    def _is_ruled_out(self, result: Result) -> bool:
        fault = self.fault
        assert fault.stage
        if not result.stages[fault.stage].checked and self.result.stages[fault.stage].checked:
            return False
        if fault.case is None:  # Any other finding may stand in the place of one about the whole run.
            return result.verdict == "equivalent" and (_judged(result) or not _judged(self.result))
        outcome = next((case.outcome for case in result.cases if case.name == fault.case), None)
        if outcome != "compared" and (outcome, fault.code) != ("refused", "refusal"):
            return False
        up_to = STAGES[: STAGES.index(fault.stage) + 1]
        elsewhere = (_fault(one, result) for one in result.findings)
        return not (
            any(one.stage in up_to for one in self._near(result))
            or any((other.stage, other.code) == (fault.stage, fault.code) for other in elsewhere)
        )


def _fault(finding: Finding, result: Result) -> Fault:
    return Fault.of(finding, [case.name for case in result.cases])


def _detail(finding: Finding) -> object:
    """The place of a finding that has none in the model: a setting, a side that refuses, a prompt's token."""
    if finding.code in (SETTING, "refusal"):
        return finding.facts.get("name"), finding.facts.get("side")
    return finding.position if finding.stage == "prompt" else None


def _judged(result: Result) -> bool:
    return bool(result.blocks and result.blocks.judged)
