"""What the judge found, before anything is put into words."""

from __future__ import annotations

from dataclasses import dataclass, field

from harness.core.result import Remark, Result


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

    def fail_case(self, number: int, why: Remark) -> None:
        self.result.cases[number].verdict, self.case_errors[number] = "error", why
        self.errors.append(Remark("in_case", {"name": self.result.cases[number].name, "why": why}))


def quoted(words: str) -> Remark:
    """For what a plan or an engine has already put into words."""
    return Remark("quoted", {"words": words})
