"""Runs the passes, and has a whole check confirm that what they leave is still the same fault."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.checking.execute import Executor
from harness.checking.plan import CheckPlan
from harness.core.evidence import Evidence
from harness.core.request import WHOLE_PROMPT, Score
from harness.core.result import IN_PROMPT, Finding, Location, Result
from harness.diagnose.explain import place_of
from harness.diagnose.retry import Retrier
from harness.diagnose.trial import LIKE_SIZE, Trials, kind_of, size_of
from harness.engines.local.engine import LocalSession
from harness.report.worded import result_of
from harness.repro import content, requests, tokens
from harness.repro.models import Recipe, built, recipes
from harness.repro.search import Search
from harness.repro.settings import fewer_settings

BUDGET = 400
"""The most trials on one model."""
ROOM_IN_A_TWIN = 512
SHORTEST_PROMPTS = (1, 2, 4)
"""Tried in turn. With one token, queries and keys have no say, so a fault may be placed at a later step."""


@dataclass
class Checked:
    """A whole check, with an allowance of its own."""

    plan: CheckPlan
    evidence: Evidence
    result: Result


@dataclass
class Reduction:
    search: Search
    checked: Checked
    """Of the search's plan."""
    recipe: Recipe | None = None
    other_settings: list[dict[str, Any]] = field(default_factory=list)
    trials: int = 0
    is_complete: bool = True


class Reducer:
    def __init__(self, executor: Executor, first: Checked, folder: Path) -> None:
        self._executor, self._first, self._folder = executor, first, folder
        self._is_patched = first.plan.candidate.engine.preset.patched
        self._trials: list[Trials] = []

    def reduce(self) -> Reduction | None:
        """None if no single round of requests shows the fault again."""
        start = self._with_exact_sides()
        if not (search := self._begin(start)):
            return None
        self._executor.progress.show("Shrinking the difference")
        requests.fewer_requests(search)
        requests.plainer_order(search)
        if search.first.stage != "prompt":
            requests.as_ids(
                search, {seen.job.index: seen.pair.candidate for seen in start.evidence.observations}
            )
        requests.plainer_requests(search)
        others = [] if self._is_patched else fewer_settings(search)
        if max(map(len, tokens.prompts_of(search.jobs).values()), default=0) > ROOM_IN_A_TWIN:
            self._shorten(search)
        for found in filter(None, [self._on_smaller_model(search), Reduction(search, start)]):
            for shortest in (*SHORTEST_PROMPTS, None):
                each = replace(found.search)
                if shortest:
                    self._shorten(each, shortest)
                if checked := self._confirmed(each.plan, is_same_model=found.recipe is None):
                    counts = [trial.count for trial in self._trials]
                    return Reduction(each, checked, found.recipe, others, sum(counts), max(counts) < BUDGET)
        return None

    def _shorten(self, search: Search, shortest: int = 1) -> None:
        tokens.with_filler(search)
        requests.shorter_outputs(search)
        content.less_content(search, self._folder)
        tokens.shorter_prompts(search, shortest)
        requests.fewer_requests(search)
        tokens.fewer_tokens(search, shortest)

    def _with_exact_sides(self) -> Checked:
        """A script's reference is Transformers. In float32, a few tokens stand clear of the rounding."""
        plan = self._first.plan
        if self._is_patched or not plan.float32_reference:
            return self._first
        session = self._executor.session(plan.candidate)
        assert isinstance(session, LocalSession)
        plan = replace(plan, reference=plan.float32_reference)
        own = replace(plan.candidate, engine=session.engine)  # A test's runner cannot load another model.
        for candidate in (replace(own, dtype="float32"), own):
            if (candidate.dtype, plan.reference) == (plan.candidate.dtype, self._first.plan.reference):
                break
            if checked := self._confirmed(replace(plan, candidate=candidate), is_same_model=True):
                return checked
        return self._first

    def _begin(self, checked: Checked) -> Search | None:
        """From the shortest case among those that differ about as much as the worst."""
        result, seen = checked.result, {one.job.index: one for one in checked.evidence.observations}
        found = [f for f in result.findings if self._is_like(f) and f.code != "block"]
        worst = max(map(size_of, found), default=0.0)
        found = [finding for finding in found if size_of(finding) * LIKE_SIZE**0.5 >= worst]

        def cost(finding: Finding) -> tuple[bool, bool, int]:
            own = seen.get(checked.plan.jobs[finding.case or 0].index)
            length = len(own.pair.candidate.prompt_ids) if own else 0
            return finding.code == IN_PROMPT, bool(own and own.job.request.samples), length

        self._trials.append(trial := Trials(self._executor, result, BUDGET))
        retrier = Retrier(self._executor, checked.plan, result)
        for finding in sorted(found, key=cost)[:3]:
            names = finding.facts.get("names", ())
            job = next(
                (j for j in checked.plan.jobs if j.name in names), checked.plan.jobs[finding.case or 0]
            )
            jobs = retrier.round_of(job)
            if finding.code == IN_PROMPT and not job.request.files:
                ids = seen[job.index].pair.candidate.prompt_ids[: (finding.position or 0) + 1]
                scoring = replace(job.request.for_one_token(), ask=Score(None, [WHOLE_PROMPT]), length=None)
                scoring = replace(scoring, prompt_ids=ids, messages=None, prompt=None, chat={})
                schedule = job.schedule if job.schedule == "split" else "batch"
                jobs = [replace(job, request=scoring, schedule=schedule, arrival=None, sample=(0, 1))]
            compared = None if finding.case is None else frozenset({job.index})
            if search := Search.begin(trial, replace(checked.plan.retry(jobs), compared=compared), finding):
                return search
        return None

    def _on_smaller_model(self, search: Search) -> Reduction | None:
        if self._is_patched or search.plan.reference != search.plan.float32_reference:
            return None
        self._executor.progress.show("Trying a smaller model")
        for recipe in recipes(search.plan, self._first.result.location, self._folder):
            if not (plan := built(search.plan, recipe)):
                continue
            session = self._executor.session(search.plan.candidate)
            assert isinstance(session, LocalSession)
            plan = replace(plan, candidate=replace(plan.candidate, engine=session.engine))
            is_same = recipe.config == recipe.source.config or recipe.keeps_weights
            if checked := self._confirmed(plan, is_same or self._needs_the_same(plan)):
                self._trials.append(trial := Trials(self._executor, checked.result, BUDGET))
                if again := Search.begin(trial, plan, search.first):
                    return Reduction(again, checked, recipe)
        return None

    def _needs_the_same(self, plan: CheckPlan) -> bool:
        """Whether the model is healthy without the company and the settings that the fault needed."""
        alone = [
            replace(job, schedule="batch", arrival=None)
            for job in plan.jobs
            if job.index in (plan.compared or ())
        ]
        control = replace(plan, jobs=tuple(alone), candidate=replace(plan.candidate, engine_args={}))
        return control != plan and bool(alone) and not self._check(control).result.findings

    def _check(self, plan: CheckPlan) -> Checked:
        plan = replace(
            plan, is_retry=False, follows=plan.noisy_dtype == "float32" and plan.is_retry, compared=None
        )
        evidence = self._executor.execute(plan)
        evidence.incidents = []  # An earlier trial's.
        return Checked(plan, evidence, result_of(evidence))

    def _confirmed(self, plan: CheckPlan, is_same_model: bool) -> Checked | None:
        """On the same model, it is enough that the place is no other. On another, it must be the same."""
        checked, first = self._check(plan), self._first.result
        result = checked.result
        if (result.verdict, result.stage) != ("different", first.stage) or not any(
            map(self._is_like, result.findings)
        ):
            return None
        if first.stage != "model":
            return checked
        result.location = first.location and place_of(Retrier(self._executor, checked.plan, result))
        if not (first.location and result.location):
            return checked if is_same_model else None
        return (
            checked
            if is_same_place(first.location, result.location, plan.family is self._first.plan.family)
            else None
        )

    def _is_like(self, finding: Finding) -> bool:
        first = self._first.result
        leading = next(f for f in first.findings if f.stage == first.stage)
        return (finding.stage, kind_of(finding)) == (leading.stage, kind_of(leading))


def is_same_place(one: Location, other: Location, has_same_weights: bool) -> bool:
    """With other weights, a fault that is in every layer may first stand out in another."""
    steps = {one.step, other.step} - {None}
    is_same_layer = one.layer == other.layer or not has_same_weights
    return (one.part, one.block) == (other.part, other.block) and len(steps) < 2 and is_same_layer
