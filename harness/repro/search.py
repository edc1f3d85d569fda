"""The smallest plan that is known to show a fault, and how a smaller one takes its place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from harness.checking.plan import CheckPlan
from harness.core.job import Job
from harness.core.result import Finding
from harness.diagnose.trial import Sighting, Trials


@dataclass
class Search:
    trial: Trials
    plan: CheckPlan
    """Its `compared` has the case with the fault. The other jobs are only its company."""
    first: Finding
    """What every later trial has to show too."""
    seen: Sighting

    @classmethod
    def begin(cls, trial: Trials, plan: CheckPlan, finding: Finding) -> Search | None:
        """None if the fault does not show again."""
        seen = trial.sighting(plan, finding)
        return cls(trial, plan, seen.finding, seen) if seen else None

    @property
    def jobs(self) -> list[Job]:
        return list(self.plan.jobs)

    def is_compared(self, job: Job) -> bool:
        return self.plan.compared is None or job.index in self.plan.compared

    def takes(self, plan: CheckPlan) -> bool:
        """Go on from this plan if it shows the same fault."""
        if plan == self.plan:
            return True
        seen = self.trial.sighting(plan, self.first, is_like=True)
        if seen and len(self.plan.jobs) > 1:  # It may have met what the trial before it left in the engine.
            self.trial.forget(plan)
            seen = self.trial.sighting(plan, self.first, is_like=True)
        if seen:
            self.plan, self.seen = plan, seen
        return bool(seen)

    def takes_jobs(self, jobs: Iterable[Job]) -> bool:
        return self.takes(replace(self.plan, jobs=tuple(jobs)))

    def change(self, how: Callable[[Job], Job]) -> None:
        """All jobs at once if the fault allows that, and otherwise each that it allows."""
        if not self.takes_jobs(map(how, self.jobs)):
            for index in [job.index for job in self.jobs]:
                self.takes_jobs(how(job) if job.index == index else job for job in self.jobs)
