"""Runs differing cases again under other conditions, to see what a difference depends on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.cases.job import Job, rounds
from harness.progress import Progress
from harness.result import Allowance, Result
from harness.run.gather import Gatherer, Observation
from harness.run.judge import case_findings, mean_error
from harness.run.sides import Sides

CASES_RETRIED = 3
ONLY = {
    "batch": "It shows only in a batch: alone and on cold caches, this case agrees.",
    "warm": "It shows only on a warm cache: on cold caches, this case agrees.",
    "split": "It shows only when the prompt is split across steps: in one step, this case agrees.",
}


class Retrier:
    def __init__(
        self,
        result: Result,
        observations: Sequence[Observation],
        sides: Sides,
        spool: Path,
        progress: Progress,
    ) -> None:
        self.result, self.sides, self.spool, self.progress = result, sides, spool, progress
        self._first = {seen.job.index: seen for seen in observations}
        self.alone: dict[int, bool] = {}
        """By case number, whether it still differs alone and on cold caches."""

    def worst_cases(self) -> list[int]:
        """The numbers of the cases that differ at the result's stage, worst first."""
        found = [f for f in self.result.findings if f.stage == self.result.stage and f.case is not None]
        return [finding.case or 0 for finding in sorted(found, key=lambda finding: -(finding.size or 0))]

    def round_of(self, job: Job) -> list[Job]:
        return next(jobs for jobs in rounds(self.sides.jobs) if job in jobs)

    def name_conditions(self) -> None:
        """Add to the worst findings whether they need their batch, their warm cache or their split."""
        if self.sides.candidate.kind == "recording":
            return
        for number in self.worst_cases()[:CASES_RETRIED]:
            job = self.sides.jobs[number]
            was_alone = job.schedule != "split" and len(self.round_of(job)) == 1
            self.progress.show("Running a differing case alone")
            self.alone[number] = was_alone or self.differs([replace(job, schedule="alone")], job)
            if self.alone[number]:
                return
            for finding in self.result.findings:
                if finding.case == number:
                    finding.causes.append(ONLY[job.schedule])

    def differs(self, jobs: list[Job], watched: Job, sides: Sides | None = None) -> bool:
        """Whether `watched` still differs at the result's stage when `jobs` run. In doubt, it does."""
        gatherer = Gatherer(sides or self.sides, self.spool, self.progress)
        gatherer.run(jobs)
        seen = next(seen for seen in gatherer.observations if seen.job.index == watched.index)
        allowance: Allowance | None = self.result.allowance
        _, findings = case_findings(seen, self.sides, allowance, mean_is_over=True)
        if seen.failure or any(finding.stage == self.result.stage for finding in findings):
            return True
        # One case's mean is noisy, so dipping under the allowance is not yet going away.
        return self.result.stage == "model" and mean_error([seen]) > 0.6 * mean_error(
            [self._first[watched.index]]
        )
