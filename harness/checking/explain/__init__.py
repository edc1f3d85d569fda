"""Explains a result's worst case: where it parts, what it depends on, and how to see it again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness.checking.explain.locate import Placement, locate, rms, row_errors
from harness.checking.explain.pooling import locate_pooled
from harness.checking.explain.reproduce import reproduction
from harness.checking.retry import Retrier
from harness.compare.setups import differing_settings
from harness.compare.values import measure
from harness.core.result import Explanation
from harness.core.trace import Target
from harness.engines.base import Capability
from harness.report.markdown import bug_report

CACHES_OFF = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}


def explain(retrier: Retrier) -> None:
    result = retrier.result
    if not retrier.worst_cases():
        summary = f"The sides part at the {result.stage} stage, over all cases, so no module is named."
        command, reproduced = reproduction(retrier, None)
        result.explanation = Explanation(summary, reproduce=command, reproduced=reproduced)
        result.explanation.bug_report = bug_report(result, result.explanation)
        return
    number = retrier.worst_cases()[0]
    finding = next(f for f in result.findings if f.case == number and f.stage == result.stage)
    retrier.executor.progress.show("Explaining the worst case")
    inquiry = Inquiry(retrier, number)
    conditions = [] if retrier.only_in_prompts else list(inquiry.conditions())
    if retrier.only_in_prompts:
        placement = Placement(
            "Only the logprobs of the prompt's own tokens differ, and the generated positions agree, so no "
            f"module is named. {inquiry.job.name}: {finding.message}"
        )
    elif result.stage == "model":
        placement = inquiry.place()
    else:
        placement = Placement(
            f"The sides part at the {result.stage} stage, so no module is named. {inquiry.job.name}: "
            f"{finding.message}"
        )
    explanation = Explanation(placement.summary, number, placement.points, placement.first)
    explanation.evidence = [*inquiry.settings(), *conditions]
    explanation.reproduce, explanation.reproduced = reproduction(retrier, finding)
    result.explanation, result.location = explanation, placement.location
    explanation.bug_report = bug_report(result, explanation)


class Inquiry:
    def __init__(self, retrier: Retrier, number: int) -> None:
        self.retrier, self.plan, self.result, self.number = retrier, retrier.plan, retrier.result, number
        self.job, self.alone = self.plan.jobs[number], retrier.alone.get(number)
        self.jobs = [replace(self.job, schedule="alone")] if self.alone else retrier.round_of(self.job)
        """The least that is known to show the difference."""
        self.candidate = self.plan.candidate
        """In eager mode where it can be, since hooks see nothing in a compiled model."""
        self._settings = [
            dict(setup.settings) if setup else {} for setup in (self.result.reference, self.result.candidate)
        ]
        self._needs_compiling = False

    def conditions(self) -> Iterator[str]:
        if self.alone is not None:
            yield f"Alone and on cold caches, it {'still shows' if self.alone else 'goes away'}."
        if not self.candidate.can(Capability.ENGINE_ARGS) or not self.plan.method.runs_model:
            return
        is_eager = self._settings[1].get("eager")
        if is_eager:
            yield "It shows in eager mode, so compilation and CUDA graphs are not the cause."
        if self.candidate.engine.preset.patched:
            self._needs_compiling = is_eager is False
            yield "The candidate was changed with apply_model, which the command below does not repeat."
            return
        if self.alone is False:
            differs = self.retrier.differs(self.plan.retry(self.jobs, **CACHES_OFF), self.number)
            yield f"With vLLM's caches off, it {'still shows' if differs else 'goes away'}."
        if not is_eager and self.job.request.samples:
            self._needs_compiling = True
        elif not is_eager:
            eager = self.plan.retry(self.jobs, enforce_eager=True)
            differs = self.retrier.differs(eager, self.number)
            self.candidate, self._needs_compiling = eager.candidate, not differs
            outcome = "still shows" if differs else "goes away: compilation or CUDA graphs cause it"
            yield f"In eager mode, it {outcome}."

    def settings(self) -> Iterator[str]:
        found = differing_settings(*self._settings)
        for name, ours, theirs in found:
            verb = "are" if name == "end tokens" else "is"
            yield f"The {name} {verb} {ours} in the reference and {theirs} in the candidate."
        if (dtype := self.plan.reference.dtype) != self.candidate.dtype:
            yield f"The candidate ran in {self.candidate.dtype}, and the reference in {dtype}."
        if not found and "activation" in self._settings[0].keys() & self._settings[1].keys():
            yield "Both sides resolved the same rope, norm epsilon, window, activation and soft caps."

    def place(self) -> Placement:
        plan, job, capture = self.plan, self.job, self.retrier.executor.capture
        if not (self.candidate.can(Capability.ACTIVATIONS) and plan.reference.can(Capability.ACTIVATIONS)):
            return Placement("Unsure: a server or a recording shows no activations. Use two local engines.")
        reference = plan.reference
        if self._settings[0].get("eager") is False:
            self._needs_compiling |= reference.engine.preset.patched
            reference = replace(reference, engine_args=reference.engine_args | {"enforce_eager": True})
        if self._needs_compiling:
            return Placement("Unsure: activations can be seen only in eager mode.")
        if job.schedule == "warm" and not self.alone:
            return Placement(
                "Unsure: it shows only on a warm cache, where the cached steps are not computed again."
            )
        if (float32 := plan.float32_reference) is None:
            return Placement(
                f"Unsure: the noise in the activations cannot be measured, since {plan.unmeasured}."
            )

        if job.request.pooling and not self.alone:
            return Placement("Unsure: it does not show when the case runs alone, which is how it is traced.")
        if job.request.document is not None and float32.task == "embed":
            return Placement("Unsure: this score is of two embeddings. Check those, with --task embed.")

        batch = sorted(self.jobs, key=lambda other: other.index != job.index)
        theirs = capture(self.candidate, batch)
        if not (theirs.trace.output_ids or theirs.trace.pooled):
            return Placement("Unsure: the candidate did not run the case again.")
        target, coarse = Target.of(theirs.trace), plan.low_precision_reference
        ours = capture(reference, [job], target)
        for known, seen in zip(self._settings, (ours, theirs), strict=True):
            known.update(seen.settings)
        exact = ours if float32 == plan.reference else capture(float32, [job], target)
        noisy = capture(coarse or float32, [job], target, perturbed=coarse is None)
        scale = 2**0.5 if self.candidate.dtype == plan.reference.dtype != "float32" else 1.0
        noise = {
            name: scale * rms(row_errors(values, noisy.values[name]))
            for name, values in exact.values.items()
            if name in noisy.values
        }
        if job.request.pooling:
            at_output = scale * plan.method.noise_errors(job.request, exact.trace, noisy.trace).mean
            at_output = max(at_output, (self.result.allowance and self.result.allowance.noise) or 0.0)
            return locate_pooled(job.request, ours, theirs, noise, at_output, coarse is None)
        errors = measure(
            ours.trace.logprobs, theirs.trace.logprobs, job.request.num_logprobs, target.output_ids
        )
        allowance = self.result.allowance
        placeholders = (plan.family.placeholder_id(), plan.family.checkpoint.video_token_id)
        return locate(
            ours,
            theirs,
            noise,
            is_float32=coarse is None,
            is_image=np.array([token in placeholders for token in ours.trace.prompt_ids], bool),
            logprobs_differ=bool(
                allowance and (errors.worst > allowance.worst or errors.mean > allowance.mean)
            ),
            batched=len(batch) > 1,
        )
