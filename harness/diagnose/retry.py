"""Runs differing cases again under other conditions, to see what a difference depends on."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from harness.checking.execute import Executor
from harness.checking.plan import CheckPlan
from harness.compare.settings.resolved import SETTING
from harness.core.job import Job, rounds
from harness.core.result import IN_PROMPT, Finding, Remark, Result
from harness.diagnose.trial import Answer, Trials
from harness.engines.base import Capability
from harness.report.wording import sentence

CASES_RETRIED = 3


@dataclass
class Retrier:
    executor: Executor
    plan: CheckPlan
    result: Result
    alone: dict[int, bool] = field(default_factory=dict)
    """By case number, whether it still differs alone and on cold caches."""

    in_turn: set[int] = field(default_factory=set)
    """The numbers of the cases that ran in a batch, and need only what the others leave in the caches."""

    @cached_property
    def trial(self) -> Trials:
        return Trials(self.executor, self.result)

    def worst_cases(self) -> list[int]:
        """The numbers of the cases that differ at the result's stage, worst first."""
        found = [f for f in self.result.findings if f.stage == self.result.stage and f.case is not None]
        found.sort(key=lambda finding: (finding.code == IN_PROMPT, -(finding.size or 0)))
        return list(dict.fromkeys(finding.case or 0 for finding in found))

    @property
    def only_in_prompts(self) -> bool:
        """Running a case again shows nothing of such a difference."""
        found = (f for f in self.result.findings if f.stage == self.result.stage and f.code != SETTING)
        return {finding.code for finding in found} == {IN_PROMPT}

    def round_of(self, job: Job) -> list[Job]:
        return next(jobs for jobs in rounds(self.plan.jobs) if job in jobs)

    def least_jobs(self, number: int) -> list[Job]:
        """The least that is known to show the difference in the case of this number."""
        job = self.plan.jobs[number]
        if self.alone.get(number):
            return [replace(job, schedule="alone")]
        return self._one_by_one(job) if number in self.in_turn else self.round_of(job)

    def name_conditions(self) -> None:
        """Add to the worst findings whether they need their batch, their warm cache or their split."""
        if not self.plan.candidate.can(Capability.GENERATE) or self.result.stage == "response":
            return
        generated = {finding.case for finding in self.result.findings if finding.code != IN_PROMPT}
        # A sampled case may draw other tokens when it runs again, and agree for that reason alone.
        generated -= {number for number, job in enumerate(self.plan.jobs) if job.request.samples}
        for number in [number for number in self.worst_cases() if number in generated][:CASES_RETRIED]:
            job = self.plan.jobs[number]
            was_alone = job.schedule != "split" and len(self.round_of(job)) == 1
            self.executor.progress.show("Running a differing case alone")
            self.alone[number] = was_alone or not self.is_gone(
                self.plan.retry([replace(job, schedule="alone")]), number
            )
            if self.alone[number]:
                return
            needs = self._batch_or_cache(number) if job.schedule == "batch" else job.schedule
            self.in_turn |= {number} if (job.schedule, needs) == ("batch", "warm") else set()
            for finding in self.result.findings:
                if finding.case == number:
                    finding.remarks.append(Remark(f"only_{needs}"))
                    finding.causes.append(sentence(finding.remarks[-1]))

    def finding_of(self, number: int | None) -> Finding:
        """The first at the result's stage in the case of this number."""
        return next(f for f in self.result.findings if (f.case, f.stage) == (number, self.result.stage))

    def is_gone(self, retry: CheckPlan, number: int) -> bool:
        return self.trial(retry, self.finding_of(number)) is Answer.GONE

    def _batch_or_cache(self, number: int) -> str:
        """The cases of a batch also fill the caches for each other, and an engine may run them one by one."""
        if self.result.coverage and self.result.coverage.largest_batch == 1:
            return "warm"
        retry = self.plan.retry(self._one_by_one(self.plan.jobs[number]))
        answer = self.trial(retry, self.finding_of(number))
        return {Answer.SAME: "warm", Answer.GONE: "batch", Answer.UNKNOWN: "traffic"}[answer]

    def _one_by_one(self, job: Job) -> list[Job]:
        return [replace(other, schedule="warm") for other in self.round_of(job)]
