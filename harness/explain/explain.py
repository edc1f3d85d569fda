"""Explains a result's worst case: where it parts, what it depends on, and how to see it again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from harness.cases.job import Job
from harness.compare.values import measure
from harness.engines.local import LocalEngine
from harness.explain.locate import Capture, Placement, locate, rms, row_errors
from harness.report.markdown import bug_report
from harness.result import Explanation, Finding
from harness.run.guards import FEWEST_POSITIONS
from harness.run.notes import differing_settings
from harness.run.opener import local_part, name_of
from harness.run.retry import Retrier
from harness.run.sides import add_noise_engines
from harness.trace import Target, Trace, load_array

CACHES_OFF = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}


def explain(retrier: Retrier) -> None:
    result, sides = retrier.result, retrier.sides
    number = retrier.worst_cases()[0]
    job = sides.jobs[number]
    finding = next(f for f in result.findings if f.case == number and f.stage == result.stage)
    retrier.progress.show("Explaining the worst case")
    inquiry = Inquiry(retrier, job, alone=retrier.alone.get(number))
    evidence = list(inquiry.conditions())
    if result.stage == "model":
        placement = inquiry.place()
    else:
        placement = Placement(
            f"The sides part at the {result.stage} stage, so no module is named. {job.name}: "
            f"{finding.message}"
        )
    explanation = Explanation(placement.summary, number, placement.points, placement.first)
    explanation.evidence = [*inquiry.settings(), *evidence]
    explanation.reproduce = inquiry.smallest_command(finding)
    explanation.bug_report = bug_report(result, explanation)
    result.explanation, result.location = explanation, placement.location


class Inquiry:
    def __init__(self, retrier: Retrier, job: Job, alone: bool | None) -> None:
        self.retrier, self.job, self.alone = retrier, job, alone
        self.sides, self.result = retrier.sides, retrier.result
        self.jobs = [replace(job, schedule="alone")] if alone else retrier.round_of(job)
        """The least that is known to show the difference."""
        self.candidate = local_part(self.sides.candidate)
        self._settings = [
            dict(setup.settings) if setup else {} for setup in (self.result.reference, self.result.candidate)
        ]
        self._hidden_by_eager = False

    def conditions(self) -> Iterator[str]:
        if self.alone is not None:
            yield f"Alone and on cold caches, it {'still shows' if self.alone else 'goes away'}."
        if self.candidate is None or self.candidate.kind != "vllm" or self.sides.options.inputs_only:
            return
        is_eager = self._settings[1].get("eager")
        if is_eager:
            yield "It shows in eager mode, so compilation and CUDA graphs are not the cause."
        if self.candidate.patched:
            yield "The candidate was changed with apply_model, which the command below does not repeat."
            return
        if self.alone is False:
            yield (
                "With vLLM's caches off, it "
                f"{'still shows' if self._differs_with(CACHES_OFF)[0] else 'goes away'}."
            )
        if not is_eager:
            differs, self.candidate = self._differs_with({"enforce_eager": True})
            self._hidden_by_eager = not differs
            yield (
                "In eager mode, it "
                f"{'still shows' if differs else 'goes away: compilation or CUDA graphs cause it'}."
            )

    def settings(self) -> Iterator[str]:
        found = differing_settings(*self._settings)
        for name, ours, theirs in found:
            yield f"The {name} is {ours} in the reference and {theirs} in the candidate."
        if self.sides.dtype != self.sides.reference_dtype:
            yield (
                f"The candidate ran in {self.sides.dtype}, and the reference in {self.sides.reference_dtype}."
            )
        if not found and "activation" in self._settings[0].keys() & self._settings[1].keys():
            yield "Both sides resolved the same rope, norm epsilon, window, activation and soft caps."

    def place(self) -> Placement:
        sides, job = self.sides, self.job
        reference = local_part(sides.reference)
        if self.candidate is None or reference is None:
            return Placement("Unsure: a server or a recording shows no activations. Use two local engines.")
        if self._hidden_by_eager or (self._settings[1].get("eager") is False and self.candidate.patched):
            return Placement("Unsure: activations can be seen only in eager mode.")
        if job.schedule == "warm" and not self.alone:
            return Placement(
                "Unsure: it shows only on a warm cache, where the cached steps are not computed again."
            )
        if sides.truth is None:
            add_noise_engines(sides, name_of(sides.options.reference))
        truth, rounded = local_part(sides.truth), local_part(sides.rounded)
        if truth is None:
            return Placement(
                f"Unsure: the noise in the activations cannot be measured, since {sides.unmeasured}."
            )

        others = [other.request for other in self.jobs if other.index != job.index]
        schedule = {"schedule": self.jobs[0].schedule} if self.candidate.kind == "vllm" else {}
        theirs, their_trace = self._capture(self.candidate, 1, [job.request, *others], None, **schedule)
        if not their_trace.output_ids:
            return Placement("Unsure: the candidate did not run the case again.")
        targets = [Target.of(their_trace)]
        ours, our_trace = self._capture(reference, 0, [job.request], targets)
        exact = ours if truth is reference else self._capture(truth, None, [job.request], targets)[0]
        shaken = self._capture(rounded or truth, None, [job.request], targets, shaken=rounded is None)[0]
        scale = 2**0.5 if sides.dtype == sides.reference_dtype != "float32" else 1.0
        noise = {
            name: scale * rms(row_errors(values, shaken.values[name]))
            for name, values in exact.values.items()
            if name in shaken.values
        }
        errors = measure(our_trace.logprobs, their_trace.logprobs, job.request.num_logprobs)
        allowance = self.result.allowance
        return locate(
            ours,
            theirs,
            noise,
            is_float32=rounded is None,
            is_image=np.array(our_trace.prompt_ids) == sides.family.placeholder_id(),
            logprobs_differ=bool(
                allowance and (errors.worst > allowance.worst or errors.mean > allowance.mean)
            ),
            batched=bool(others),
        )

    def smallest_command(self, finding: Finding) -> str:
        """Each step down is tried before it is offered."""
        options, sides = self.sides.options, self.sides
        # In 16 bits one case may be too little to judge by its mean, unless its worst error decides.
        by_mean = finding.stage == "model" and (finding.size or 0) <= (finding.allowance or 0)
        if not self.alone or (by_mean and sides.noisy_dtype != "float32"):
            return options.command()
        options = replace(options, only=[self.job.name])
        tokens = max(
            FEWEST_POSITIONS[sides.noisy_dtype],
            0 if finding.stage == "prompt" else (finding.position or 0) + 1,
        )
        if tokens < self.job.request.max_tokens and "recording" not in (
            sides.reference.kind,
            sides.candidate.kind,
        ):
            shorter = replace(self.jobs[0], request=replace(self.job.request, max_tokens=tokens))
            if self.retrier.differs([shorter], shorter):
                options.max_tokens = tokens
        return options.command()

    def _differs_with(self, arguments: dict[str, Any]) -> tuple[bool, LocalEngine]:
        assert self.candidate is not None
        plan = self.candidate.plan
        engine = self.sides.opener.lease(replace(plan, engine_args={**plan.engine_args, **arguments}))
        engine.prepare(self.jobs)
        return self.retrier.differs(self.jobs, self.job, replace(self.sides, candidate=engine)), engine

    def _capture(
        self, engine: LocalEngine, side: int | None, requests: list[Any], targets: Any, **options: Any
    ) -> tuple[Capture, Trace]:
        found = engine.call(
            "capture", requests=requests, targets=targets, spool=str(self.retrier.spool), **options
        )
        if side is not None:
            self._settings[side].update(found["settings"])
        points = found["points"]
        values = {name: load_array(point["file"]) for name, point in points.items()}
        return Capture(values, {name: point["module"] for name, point in points.items()}), Trace.from_json(
            found["trace"]
        )
