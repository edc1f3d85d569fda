"""What the judge found, before anything is put into words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.compare.settings.resolved import SETTING
from harness.core.result import STAGES, Finding, Remark, Result, Stage


@dataclass
class Judgement:
    result: Result
    """Its verdict, figures and findings. It has no sentence yet: `report.worded` makes those."""
    errors: list[Remark] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)
    changes: list[Remark] = field(default_factory=list)
    case_errors: dict[int, Remark] = field(default_factory=dict)
    case_notes: dict[int, Remark] = field(default_factory=dict)
    """These two are by the case's number."""

    block_finding: Finding | None = None
    """The first block that differs."""

    def drop(self, findings: Sequence[Finding]) -> None:
        """Take back findings of cases, which then agree unless they have others."""
        result = self.result
        result.findings = [kept for kept in result.findings if not any(kept is one for one in findings)]
        for finding in findings:
            assert finding.stage
            assert finding.case is not None
            result.stages[finding.stage].differing -= 1
            case = result.cases[finding.case]
            case.stage = next((kept.stage for kept in result.findings if kept.case == finding.case), None)
            if case.verdict == "different" and case.stage is None:
                case.verdict = "equivalent"

    def fail_case(self, number: int, why: Remark) -> None:
        self.result.cases[number].verdict, self.case_errors[number] = "error", why
        self.errors.append(Remark("in_case", {"name": self.result.cases[number].name, "why": why}))


def leading_stage(findings: Sequence[Finding]) -> Stage | None:
    """The earliest, since later ones inherit its difference.

    They inherit nothing from a prompt that is too long for one side, or from a setting that no case showed.
    So those lead only if nothing else differs.
    """
    shown = [finding for finding in findings if finding.code != SETTING and not finding.facts.get("too_long")]
    return next((stage for stage in STAGES if any(f.stage == stage for f in shown or findings)), None)


def quoted(words: str) -> Remark:
    """For what a plan or an engine has already put into words."""
    return Remark("quoted", {"words": words})
