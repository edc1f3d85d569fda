"""Explains a result's worst case: where it parts, what it depends on, and how to see it again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness.checking.rounding import may_drift
from harness.compare.settings.resolved import SETTING
from harness.compare.settings.setups import differing_settings
from harness.compare.values import measure
from harness.core.capture import Capture
from harness.core.result import Explanation, Location
from harness.core.rope import drift_left_out
from harness.core.trace import Target
from harness.diagnose.blocks import by_blocks, is_within
from harness.diagnose.conditions import Conditions, find_conditions
from harness.diagnose.confirm import confirmed
from harness.diagnose.locate import Placement, errors_between, locate, rms, row_errors
from harness.diagnose.pooling import locate_pooled
from harness.diagnose.reproduce import reproduction
from harness.diagnose.retry import Retrier
from harness.engines.base import Capability
from harness.report.markdown import bug_report
from harness.report.wording.explaining import said


def explain(retrier: Retrier) -> None:
    result = retrier.result
    if not retrier.worst_cases():
        summary = f"The sides part at the {result.stage} stage, over all cases, so no module is named."
        if found := [f.message for f in result.findings if f.stage == result.stage and f.code == SETTING]:
            summary = f"No single case differs, so no module is named. But {'; and '.join(found)}."
        placement = by_blocks(result) or Placement(summary)
        whole = Explanation(placement.summary, None, placement.points, placement.first, placement.evidence)
        whole.reproduce, whole.reproduced = reproduction(retrier, retrier.finding_of(None))
        result.explanation, whole.bug_report = whole, bug_report(result, whole)
        return
    number = retrier.worst_cases()[0]
    finding = retrier.finding_of(number)
    retrier.executor.progress.show("Explaining the worst case")
    inquiry = Inquiry(retrier, number)
    if retrier.only_in_prompts:
        placement = Placement(
            "Only the logprobs of the prompt's own tokens differ, and the generated positions agree, so no "
            f"module is named. {inquiry.job.name}: {finding.message}"
        )
    elif result.stage == "model" and finding.code != "adapter_refused":
        placement = inquiry.place()
        # A block that differs on vLLM's own input is at fault, and needs no trial. A trial may add the step.
        if (sure := by_blocks(result)) and not is_within(placement.location, sure.location):
            placement = sure
    else:
        placement = Placement(
            f"The sides part at the {result.stage} stage, so no module is named. {inquiry.job.name}: "
            f"{finding.message}"
        )
    placement = placement if placement.location else by_blocks(result) or placement
    summary = " ".join([*inquiry.conditions.causes, placement.summary])
    explanation = Explanation(summary, number, placement.points, placement.first)
    explanation.evidence = [*placement.evidence, *inquiry.settings(placement), *inquiry.conditions.evidence]
    explanation.reproduce, explanation.reproduced = reproduction(retrier, finding)
    result.explanation, result.location = explanation, placement.location
    explanation.bug_report = bug_report(result, explanation)


def place_of(retrier: Retrier) -> Location | None:
    """That of the worst case, with its company and its settings taken as they are."""
    plan, result, worst = retrier.plan, retrier.result, retrier.worst_cases()
    if result.location or not worst or retrier.only_in_prompts:
        return result.location
    is_eager = result.candidate and result.candidate.facts.eager
    candidate = plan.candidate if is_eager else plan.retry([], enforce_eager=True).candidate
    retrier.alone[worst[0]] = len(plan.jobs) == 1 and plan.jobs[0].schedule == "batch"
    return Inquiry(retrier, worst[0], Conditions(candidate)).place().location


class Inquiry:
    def __init__(self, retrier: Retrier, number: int, conditions: Conditions | None = None) -> None:
        """With `conditions` given, none is tried."""
        self.retrier, self.plan, self.result, self.number = retrier, retrier.plan, retrier.result, number
        self.job, self.alone = self.plan.jobs[number], retrier.alone.get(number)
        self.jobs = retrier.least_jobs(number)
        if conditions is None and not retrier.only_in_prompts:
            conditions = find_conditions(retrier, number, self.jobs)
        self.conditions = conditions or Conditions(self.plan.candidate)
        self.candidate = self.conditions.candidate
        self._settings = [
            setup.settings if setup else {} for setup in (self.result.reference, self.result.candidate)
        ]

    def settings(self, placement: Placement) -> Iterator[str]:
        """Only what was read on both sides. What a layer's modules compute with wins over a config."""
        ours, theirs = placement.settings if self.plan.reference.can(Capability.NOISE) else ({}, {})
        read = sorted(ours.keys() & theirs.keys())
        found = differing_settings({**self._settings[0], **ours}, {**self._settings[1], **theirs})
        yield from _in_words(found)
        if (dtype := self.plan.reference.dtype) != self.candidate.dtype:
            yield said("dtypes", ours=dtype, theirs=self.candidate.dtype)
        if same := [name for name in read if name not in {change[0] for change in found}]:
            yield said("same_settings", names=", ".join(same))

    def differing_settings(self, placement: Placement) -> list[str]:
        """Only those that the suspect layer's modules compute with."""
        is_read = self.plan.reference.can(Capability.NOISE)
        return _in_words(differing_settings(*map(dict, placement.settings))) if is_read else []

    def place(self) -> Placement:
        plan, job, capture = self.plan, self.job, self.retrier.executor.capture
        if not (self.candidate.can(Capability.ACTIVATIONS) and plan.reference.can(Capability.ACTIVATIONS)):
            return Placement("Unsure: a server or a recording shows no activations. Use two local engines.")
        reference, needs_compiling = plan.reference, self.conditions.needs_compiling
        if self.result.reference and self.result.reference.facts.eager is False:
            needs_compiling |= reference.engine.preset.patched
            reference = replace(reference, engine_args=reference.engine_args | {"enforce_eager": True})
        if needs_compiling:
            return Placement("Unsure: activations can be seen only in eager mode.")
        if self.jobs[0].schedule == "warm" and not self.alone:
            return Placement(
                "Unsure: it shows only on a warm cache, where the cached steps are not computed again."
            )
        if job.schedule == "traffic" and not self.alone:
            return Placement("Unsure: it shows only among other requests, where a case cannot be traced.")
        if (float32 := plan.float32_reference) is None:
            return Placement(
                f"Unsure: the noise in the activations cannot be measured, since {plan.unmeasured}."
            )

        if job.request.pools and not self.alone:
            return Placement("Unsure: it does not show when the case runs alone, which is how it is traced.")
        if job.request.pools and job.request.pooling.document is not None and float32.task == "embed":
            return Placement("Unsure: this score is of two embeddings. Check those, with --task embed.")

        batch = sorted(self.jobs, key=lambda other: other.index != job.index)
        theirs = capture(self.candidate, batch)
        if not (theirs.trace.output_ids or theirs.trace.pooled):
            return Placement("Unsure: the candidate did not run the case again.")
        target, coarse = Target.of(theirs.trace), plan.low_precision_reference
        ours = capture(reference, [job], target)
        exact = ours if float32 == plan.reference else capture(float32, [job], target)
        noisy = capture(coarse or float32, [job], target, perturbed=coarse is None)
        scale = 2**0.5 if self.candidate.dtype == plan.reference.dtype != "float32" else 1.0
        if coarse is None and may_drift(self.result.reference, self.result.candidate):
            scale = drift_left_out(len(exact.trace.prompt_ids) + len(target.output_ids))
        noise = {
            name: scale * rms(row_errors(values, noisy.values[name]))
            for name, values in exact.values.items()
            if name in noisy.values
        }

        def trial(point: str, threshold: float) -> tuple[Capture, Capture, Capture] | None:
            """Transformers is held against the side that is further from it: as a rule, the candidate."""
            inspect, apart = self.retrier.executor.inspect, partial(errors_between, exact, name=point)
            if apart(ours) > apart(theirs):
                other = inspect(reference, [job], target, focus=point)
            else:
                other = inspect(self.candidate, batch, None, focus=point)
            if other.trace.output_ids != target.output_ids or float32.streamed:
                return None
            logprobs = [list(row.items()) for row in other.trace.logprobs.rows()]
            asked = {"point": point, "focus": other.focus, "threshold": threshold, "logprobs": logprobs}
            wanted = Target.of(other.trace)
            return exact, other, inspect(float32, [job], wanted, trial=asked)

        if job.request.pools:
            at_output = scale * plan.method.noise_errors(job.request, exact.trace, noisy.trace).mean
            at_output = max(at_output, (self.result.allowance and self.result.allowance.noise) or 0.0)
            return locate_pooled(job.request, ours, theirs, noise, at_output, coarse is None, trial)
        errors = measure(
            ours.trace.logprobs, theirs.trace.logprobs, job.request.num_logprobs, target.output_ids
        )
        allowance = self.result.allowance
        placeholders = (plan.family.placeholder_id(), plan.family.checkpoint.video_token_id)
        is_image = np.array([token in placeholders for token in ours.trace.prompt_ids], bool)
        differ = bool(allowance and (errors.worst > allowance.worst or errors.mean > allowance.mean))
        search = partial(locate, ours, theirs, noise, is_float32=coarse is None, is_image=is_image)
        search = partial(search, logprobs_differ=differ, batched=len(batch) > 1)
        return confirmed(search, trial, job.request.num_logprobs)


def _in_words(settings: Iterable[Sequence[Any]]) -> list[str]:
    shown = (["off" if value is None else value for value in setting] for setting in settings)
    return [said("setting", name=name, ours=one, theirs=other) for name, one, other in shown]
