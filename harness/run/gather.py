"""Runs jobs on both sides, and keeps of each only what the verdict needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.cases.job import Job, rounds
from harness.compare.noise import CaseNoise
from harness.compare.pairing import Pair, generated_pair, parting, scored_pair
from harness.compare.values import Errors, measure
from harness.engines.base import Engine, Traces
from harness.engines.pool import shared_pool
from harness.engines.recording import Recording
from harness.errors import EngineError
from harness.progress import Progress
from harness.run.inputs import InputReport, compare_inputs
from harness.run.sides import Sides
from harness.trace import Target, Trace

FLOAT32_NOISE_CASES = 2
VIEWS = 20
"""So many cases get pictures of their differing pixels."""


@dataclass
class Observation:
    job: Job
    pair: Pair
    inputs: InputReport
    failure: str | None
    errors: Errors | None
    """None where the `model` stage does not apply."""

    @property
    def target(self) -> Target:
        return Target(self.pair.tokens, [sorted(row) for row in self.pair.candidate_rows.rows()])


@dataclass
class Gatherer:
    """What was gathered stays here if a run is cut short."""

    sides: Sides
    spool: Path
    progress: Progress
    observations: list[Observation] = field(default_factory=list)
    noise: dict[int, CaseNoise] = field(default_factory=dict)
    views_left: int = VIEWS

    def run(self, jobs: Sequence[Job]) -> None:
        """Engines that fit in memory together take turns round by round. Others each run everything once."""
        all_rounds = rounds(jobs)
        together = shared_pool().fit_together(self.sides.local_engines)
        for group in [[one] for one in all_rounds] if together else [all_rounds]:
            generated: dict[int, Trace] = {}
            try:
                self._generate(self.sides.candidate, "candidate", group, generated, len(jobs))
            except EngineError:
                self._answer(group, generated, len(jobs))
                raise
            self._answer(group, generated, len(jobs))
            if not any(isinstance(side, Recording) for side in (self.sides.reference, self.sides.candidate)):
                for tensor in self.spool.glob("*.npy"):
                    tensor.unlink()

    def measure_noise(self) -> None:
        """Raises EngineError if Transformers cannot run the model."""
        sides = self.sides
        distinct = {seen.job.request.key(): seen for seen in self.observations if seen.errors}
        chosen = list(distinct.values())
        if sides.truth is None or not chosen:
            return
        if sides.rounded is not None:
            self.noise = self._noise_of(chosen)
            return
        # Each case costs a forward pass, and the allowance matters most where the error is largest.
        largest = sorted(chosen, key=lambda seen: -seen.errors.worst if seen.errors else 0)
        self.noise = self._noise_of(largest[:FLOAT32_NOISE_CASES])

    def _noise_of(self, chosen: list[Observation]) -> dict[int, CaseNoise]:
        cases = {seen.job.index: (seen.job, seen.target) for seen in chosen}
        known = {seen.job.index: seen.pair.reference for seen in chosen}
        is_truth = self.sides.truth is self.sides.reference
        return measure_noise(self.sides, cases, self.progress, known if is_truth else None)

    def _generate(
        self, engine: Engine, side: str, group: list[list[Job]], into: dict[int, Trace], total: int
    ) -> None:
        for jobs in filter(None, group):
            self.progress.show(f"The {side} generates", len(self.observations) + len(into), total)
            for job, trace in engine.generate(jobs, self.spool):
                into[job.index] = trace
                self.progress.show(f"The {side} generates", len(self.observations) + len(into), total)

    def _answer(self, group: list[list[Job]], candidate: dict[int, Trace], total: int) -> None:
        group = [[job for job in jobs if job.index in candidate] for jobs in group]
        if self.sides.reference.kind != "hf" or self.sides.options.inputs_only:
            self._answer_by_generating(group, candidate, total)
            return
        for jobs in filter(None, group):
            self.progress.show("The reference scores", len(self.observations), total)
            targets = [Target.of(_scorable(candidate[job.index])) for job in jobs]
            for job, trace in score_once(self.sides.reference, jobs, targets, self.spool):
                self._observe(job, scored_pair(trace, candidate[job.index]))
                self.progress.show("The reference scores", len(self.observations), total)

    def _answer_by_generating(self, group: list[list[Job]], candidate: dict[int, Trace], total: int) -> None:
        sides = self.sides
        reference: dict[int, Trace] = {}
        self._generate(sides.reference, "reference", group, reference, total)
        jobs = [job for jobs in group for job in jobs]
        parted = [job for job in jobs if parting(reference[job.index], candidate[job.index]) is not None]
        by_candidate = _scores(sides.candidate, parted, reference)
        unscored = [
            job for job in parted if by_candidate[job.index].ran and not by_candidate[job.index].logprobs
        ]
        by_reference = _scores(sides.reference, unscored, candidate)
        for job in jobs:
            at = job.index
            scores = by_reference.get(at), by_candidate.get(at)
            pair = generated_pair(_scorable(reference[at]), _scorable(candidate[at]), *scores)
            failed = next((t.failure or t.refusal for t in scores if t and not t.ran), None)
            self._observe(job, pair, failed and f"its tokens could not be scored: {failed}")

    def _observe(self, job: Job, pair: Pair, failure: str | None = None) -> None:
        request, with_model = job.request, not self.sides.options.inputs_only
        for side, trace in (("reference", pair.reference), ("candidate", pair.candidate)):
            if with_model and pair.ran:
                trace = _scorable(trace)
            if trace.failure:
                failure = f"the {side} broke on it: {trace.failure}"
        if pair.ran and with_model and not pair.tokens:
            failure = failure or "it gave no tokens"
        # Steered tokens lie far from the model's own choice, and old vLLMs report them after the steering.
        judged = pair.ran and not failure and with_model and not request.allowed_ids
        errors = measure(pair.reference_rows, pair.candidate_rows, request.num_logprobs) if judged else None
        inputs = compare_inputs(job, pair, self.sides, with_views=self.views_left > 0)
        self.views_left -= bool(inputs.views)
        self.observations.append(Observation(job, pair, inputs, failure, errors))


def score_once(
    engine: Engine, jobs: Sequence[Job], targets: Sequence[Target], spool: Path | None, shaken: bool = False
) -> Traces:
    """Repeats with the same tokens are scored once."""
    alike: dict[str, list[Job]] = {}
    distinct = []
    for job, target in zip(jobs, targets, strict=True):
        same = alike.setdefault(job.request.key() + repr(target), [])
        same.append(job)
        if len(same) == 1:
            distinct.append((job, target, same))
    repeats = {job.index: same for job, _, same in distinct}
    for job, trace in engine.score([d[0] for d in distinct], [d[1] for d in distinct], spool, shaken):
        for repeat in repeats[job.index]:
            yield repeat, trace


def measure_noise(
    sides: Sides,
    cases: dict[int, tuple[Job, Target]],
    progress: Progress,
    truths: dict[int, Trace] | None = None,
) -> dict[int, CaseNoise]:
    assert sides.truth is not None
    progress.show("Measuring the rounding noise")
    batches = [list(cases.values())[start : start + 32] for start in range(0, len(cases), 32)]

    def scored(engine: Engine, shaken: bool = False) -> Traces:
        for batch in batches:
            yield from engine.score([job for job, _ in batch], [target for _, target in batch], None, shaken)

    truths = truths or {job.index: trace for job, trace in scored(sides.truth)}
    noise = {}
    for job, trace in scored(sides.rounded or sides.truth, shaken=sides.rounded is None):
        if trace.failure:
            raise EngineError(f"Transformers in {sides.noisy_dtype} broke on {job.name}: {trace.failure}")
        if trace.ran and truths[job.index].ran:
            errors = measure(truths[job.index].logprobs, trace.logprobs, job.request.num_logprobs)
            noise[job.index] = CaseNoise.of(errors)
        progress.show("Measuring the rounding noise", len(noise), len(cases))
    return noise


def _scores(engine: Engine, jobs: list[Job], outputs: dict[int, Trace]) -> dict[int, Trace]:
    targets = [Target.of(outputs[job.index]) for job in jobs]
    return {job.index: trace for job, trace in engine.score(jobs, targets, None)} if jobs else {}


def _scorable(trace: Trace) -> Trace:
    """A trace that lacks logprobs for some of its tokens counts as the engine's failure."""
    if len(trace.logprobs) == len(trace.output_ids) and all(trace.logprobs.rows()):
        return trace
    return Trace(failure="it did not give logprobs for all of its tokens")
