"""Measures the rounding noise that a run's cases are judged by. See docs/verdict.md."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from harness.checking.plan import CheckPlan
from harness.compare.noise import Limit, is_suspect
from harness.compare.peers import length_class, narrowest_limits
from harness.compare.values import Errors
from harness.core import rope
from harness.core.errors import EngineError
from harness.core.evidence import CaseNoise, Evidence, Noise, Observation
from harness.core.job import BATCH_SIZE, Job
from harness.core.result import Setup
from harness.core.system.progress import Progress
from harness.core.trace import Target, Trace
from harness.engines.base import Session, Side

BEYOND_FLOAT32 = 3e-4
"""A mean noise, in nats, from which a quantised model is taken to round its activations."""
REPEATS_WITHIN = 3
"""Noise is confirmed if a second measurement is no more than this many times smaller."""
AFTER_A_DIFFERENCE = 4
"""Once a case differs by its own noise, at most so many longer ones are still measured."""

Cases = Sequence[tuple[Job, Target]]


@dataclass(frozen=True)
class NoiseMeter:
    plan: CheckPlan
    session: Callable[[Side], Session]
    progress: Progress

    def for_run(self, evidence: Evidence) -> tuple[Noise | None, str]:
        """The noise, or why there is none."""
        plan, is_reference = self.plan, self.plan.float32_reference == self.plan.reference
        for side in () if is_reference or plan.follows else (plan.reference, plan.candidate):
            recorded = side.engine.preset.noise
            is_doubted = recorded and plan.float32_reference and is_suspect(recorded, plan.terms)
            if recorded and recorded.dtype == plan.noisy_dtype and not is_doubted:
                return _between(recorded, evidence), ""
        if plan.float32_reference is None:
            return None, plan.unmeasured
        try:
            return self._as_needed(evidence), ""
        except EngineError as error:
            if is_reference:
                raise
            return None, f"the installed Transformers cannot run the model ({str(error).splitlines()[0]})"

    def measure(self, cases: Cases, exact: Mapping[int, Trace] | None = None) -> Noise:
        """`exact` has the float32 reference's scores of the cases, if those are known."""
        float32 = self.plan.float32_reference
        assert float32 is not None
        self.progress.show("Measuring the rounding noise")
        exact = exact or dict(self._scored(float32, cases))
        side = self.plan.low_precision_reference or float32
        noise = self._noise_of(side, cases, exact)
        is_exact = noise.dtype == "float32" and noise.usable
        if is_exact and self.plan.family.checkpoint.quantised and noise.mean > BEYOND_FLOAT32:
            # One float32 step tips a few activations to the next level, by chance. bfloat16 tips them all.
            side = replace(float32, dtype="bfloat16")
            noise = self._noise_of(side, cases, exact)
        if is_suspect(noise, self.plan.terms):
            return replace(noise, repeats=self._repeats(noise, side, float32, cases))
        return noise

    def _as_needed(self, evidence: Evidence) -> Noise:
        """Each case costs a forward pass. So in float32 a few stand for all whose error they explain."""
        plan, method = self.plan, self.plan.method
        errors = {seen.job.index: found for seen in evidence.observations if (found := method.measure(seen))}
        measured = [seen for seen in evidence.observations if seen.job.index in errors]
        worst_first = sorted(measured, key=lambda seen: -errors[seen.job.index].worst)
        left = list({seen.job.request.key(): seen for seen in worst_first[::-1]}.values())
        if plan.noisy_dtype != "float32" or plan.family.checkpoint.quantised:
            return self._of_observed(sorted(left, key=lambda seen: seen.job.index), evidence)
        left.sort(key=lambda seen: (length_class(seen), -errors[seen.job.index].worst))
        shortest = [seen for seen in left if length_class(seen) == length_class(left[0])]
        noise = self._of_observed(shortest[: method.float32_noise_cases], evidence)
        spare, tried = AFTER_A_DIFFERENCE, {seen.job.index for seen in shortest[: method.float32_noise_cases]}
        while noise.usable and noise.repeats is not False and spare:
            limits = narrowest_limits(replace(evidence, noise=noise), errors, method)
            over = [seen for seen in left if _is_over(errors[seen.job.index], limits[seen.job.index])]
            # A difference needs no second proof, but a longer case must not be blamed for its own noise.
            settled = {length_class(seen) for seen in over if seen.job.index in tried}
            wanted = [s for s in over if s.job.index not in tried and length_class(s) not in settled]
            if not wanted:
                break
            spare, tried = spare - bool(settled), tried | {wanted[0].job.index}
            more = self._of_observed(wanted[:1], evidence)
            repeats = noise.repeats if more.repeats is None else more.repeats
            noise = replace(noise, cases=noise.cases | more.cases, repeats=repeats)
        return noise

    def _of_observed(self, chosen: Sequence[Observation], evidence: Evidence) -> Noise:
        cases = [(s.job, Target(s.pair.tokens, [*map(sorted, s.pair.candidate_rows.rows())])) for s in chosen]
        is_reference = self.plan.float32_reference == self.plan.reference
        exact = {seen.job.index: seen.pair.reference for seen in chosen} if is_reference else None
        return _between(self.measure(cases, exact), evidence)

    def _scored(self, side: Side, cases: Cases, perturbed: bool = False) -> Iterator[tuple[int, Trace]]:
        for start in range(0, len(cases), BATCH_SIZE):
            jobs, targets = zip(*cases[start : start + BATCH_SIZE], strict=True)
            for job, trace in self.session(side).score(jobs, targets, None, perturbed):
                yield job.index, trace

    def _noise_of(self, side: Side, cases: Cases, exact: Mapping[int, Trace], perturb: bool = True) -> Noise:
        jobs, found, is_float32 = {job.index: job for job, _ in cases}, {}, side.dtype == "float32"
        for index, trace in self._scored(side, cases, perturbed=perturb and is_float32):
            if trace.outcome == "failed":
                raise EngineError(f"Transformers in {side.dtype} broke on {jobs[index].name}: {trace.why}")
            if trace.ran and exact[index].ran:
                request = jobs[index].request
                errors = self.plan.method.noise_errors(request, exact[index], trace)
                length = len(trace.prompt_ids) + (
                    0 if request.scoring.prompt_positions else len(trace.output_ids)
                )
                drift = rope.drift_left_out(length) if is_float32 else 1.0
                found[index] = CaseNoise(errors.mean, errors.worst, len(errors), drift)
            self.progress.show("Measuring the rounding noise", len(found), len(cases))
        return Noise(side.dtype, found)

    def _repeats(self, noise: Noise, noisy: Side, float32: Side, cases: Cases) -> bool:
        """Whether the noisiest case has such noise again with nothing cached, and only when rounded."""
        index, first = max(noise.cases.items(), key=lambda item: item[1].mean)
        case = [(job, target) for job, target in cases if job.index == index]
        noisy, float32 = replace(noisy, cached=False), replace(float32, cached=False)
        exact = dict(self._scored(float32, case))
        unrounded = self._noise_of(float32, case, exact, perturb=False).mean
        again = self._noise_of(noisy, case, exact).mean
        return unrounded <= first.mean / REPEATS_WITHIN <= again


def may_drift(reference: Setup | None, candidate: Setup | None) -> bool:
    """Whether the model has a rope that the two sides are not known to round alike."""
    sides = [side for side in (reference, candidate) if side]
    said = [side.settings for side in sides if side.engine != "vllm server"]
    if said and not any(s.get("rope theta") or s.get("rope scaling") or rope.ROUNDING in s for s in said):
        return False
    return not all(map(_rounds_as_transformers, sides))


def _rounds_as_transformers(side: Setup) -> bool:
    runs_its_code = side.facts.implementation == "transformers" and side.device == "cpu"
    said = side.facts.rope_rounding or (rope.ALIKE if runs_its_code else None)
    return side.engine == "transformers" or said == rope.ALIKE


def _between(noise: Noise, evidence: Evidence) -> Noise:
    """The noise that these two sides may have between them."""
    if not may_drift(evidence.reference, evidence.candidate):
        return noise
    cases = {at: replace(c, mean=c.mean * c.drift, worst=c.worst * c.drift) for at, c in noise.cases.items()}
    return replace(noise, cases=cases)


def _is_over(errors: Errors, limit: Limit) -> bool:
    return not (errors.mean <= limit.mean and errors.worst <= limit.worst)
