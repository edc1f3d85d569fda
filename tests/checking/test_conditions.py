"""What a difference is said to depend on. A rule stands for the engine."""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest
from made_up import evidence, pair

from harness.core.result import Coverage
from harness.diagnose.conditions import find_conditions
from harness.diagnose.retry import Retrier
from harness.kinds.registry import METHODS
from harness.report.worded import result_of


@dataclass(frozen=True)
class Side:
    engine_args: dict = field(default_factory=dict)
    engine = SimpleNamespace(preset=SimpleNamespace(patched=False))

    def can(self, _capability):
        return True


@dataclass(frozen=True)
class Plan:
    jobs: tuple
    candidate: Side
    reference, method, is_retry = Side(), METHODS["greedy"], True

    def retry(self, jobs, **engine_args):
        return Plan(tuple(jobs), Side(self.candidate.engine_args | engine_args))


def is_batched(plan):
    is_together = len(plan.jobs) > 1 and plan.jobs[0].schedule == "batch"
    return is_together and plan.candidate.engine_args.get("max_num_seqs") != 1


def is_cached(plan):
    """Only a request that has finished leaves anything in this cache."""
    is_on = plan.candidate.engine_args.get("enable_prefix_caching", True)
    return is_on and len(plan.jobs) > 1 and not is_batched(plan)


def looked_into(shows, largest_batch=None, **engine_args):
    def execute(plan):
        made = evidence([pair(), pair(0.1 * shows(plan))])
        return replace(made, observations=made.observations[-len(plan.jobs) :])

    plan = Plan(tuple(evidence([pair(), pair()]).jobs), Side(engine_args))
    result = replace(result_of(execute(plan)), coverage=Coverage(largest_batch=largest_batch))
    progress, session = SimpleNamespace(show=lambda _: None), SimpleNamespace(grown_arguments=dict)
    retrier = Retrier(
        SimpleNamespace(execute=execute, progress=progress, session=lambda _: session), plan, result
    )
    retrier.name_conditions()
    return retrier.finding_of(1).causes[-1], find_conditions(retrier, 1, retrier.least_jobs(1))


@pytest.mark.parametrize("largest_batch", [1, None])
def test_a_batch_that_ran_one_by_one_needs_its_cache_and_no_setting(largest_batch):
    cause, found = looked_into(is_cached, largest_batch, max_num_seqs=1)
    assert cause.startswith("It shows only on a warm cache")
    assert found.causes == []
    assert "With vLLM's caches off, it goes away." in found.evidence
    assert "It still shows without each of these engine arguments: max_num_seqs." in found.evidence


def test_a_batch_is_named_only_if_the_same_cases_agree_one_by_one():
    assert looked_into(is_batched, 2)[0].startswith("It shows only in a batch")
    assert looked_into(lambda plan: len(plan.jobs) > 1, 2)[0].startswith("It shows only on a warm cache")


@pytest.mark.parametrize(("name", "is_blamed"), [("max_num_batched_tokens", False), ("kv_cache_dtype", True)])
def test_a_setting_that_only_schedules_is_not_called_the_cause(name, is_blamed):
    found = looked_into(lambda plan: is_batched(plan) and name in plan.candidate.engine_args, **{name: 8})[1]
    assert any(line.startswith(f"It goes away without --engine-arg {name}") for line in found.evidence)
    assert bool(found.causes) == is_blamed
