"""One question for every search: is the same fault still there?"""

from types import SimpleNamespace

import pytest
from made_up import evidence, pair, trace

from harness.compare.pairing import scored_pair
from harness.core.trace import Trace
from harness.diagnose.trial import Answer, Trials
from harness.kinds.registry import METHODS
from harness.report.worded import result_of

RUNS = {
    "healthy": trace(),
    "longer": trace(prompt_ids=[9, 9, 9, 9]),
    "refused": Trace(refusal="no"),
    "broken": Trace.failed("it crashed"),
}


def run(name):
    return evidence([scored_pair(trace(), RUNS[name])])


def plan(name, is_retry=True):
    return SimpleNamespace(name=name, is_retry=is_retry, method=METHODS["greedy"], jobs=run(name).jobs)


@pytest.fixture
def ask():
    def answer(*arguments):
        return trials(plan(*arguments), result.findings[0])

    result, answer.executed = result_of(run("longer")), []
    answer.trials = trials = Trials(
        SimpleNamespace(execute=lambda p: answer.executed.append(p.name) or run(p.name)), result
    )
    return answer


@pytest.mark.parametrize("is_retry", [True, False])
@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("longer", Answer.SAME),
        ("healthy", Answer.GONE),
        ("refused", Answer.UNKNOWN),
        ("broken", Answer.UNKNOWN),
    ],
)
def test_another_fault_at_the_same_stage_is_not_the_same(ask, name, answer, is_retry):
    assert ask(name, is_retry) is answer


def test_a_plan_runs_once_and_none_runs_past_the_budget(ask):
    ask.trials.budget = 1
    assert [ask("longer"), ask("longer"), ask("healthy")] == [Answer.SAME, Answer.SAME, Answer.UNKNOWN]
    assert ask.executed == ["longer"]


@pytest.mark.parametrize(
    ("error", "is_seen"), [(0.2, True), (0.05, True), (0.01, False), (2.5, False), (0, False)]
)
def test_a_search_does_not_slide_to_an_error_of_another_size(error, is_seen):
    result = result_of(evidence([pair(0.2)]))
    trials = Trials(SimpleNamespace(execute=lambda _: evidence([pair(error)])), result)
    retry = SimpleNamespace(method=METHODS["greedy"], compared={0})
    assert bool(trials.sighting(retry, result.findings[0], is_like=True)) == is_seen
