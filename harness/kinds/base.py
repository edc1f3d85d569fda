"""What a kind of check gives the planner, the executor and the judge.

A `Kind` makes the jobs. Its `Method` says how they are run and compared: `pairs`, `probe` and `further_jobs`
serve the executor, and the rest is pure and serves the judge.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.checkpoints.checkpoint import Checkpoint
from harness.compare.guards import Guard, mostly_refused, routing_doubt
from harness.compare.judgement import Judgement
from harness.compare.noise import Limit, case_limits, choose_allowance, run_mean
from harness.compare.values import Errors, measure
from harness.core.errors import EngineError, InputError
from harness.core.evidence import Evidence, Observation, Pair
from harness.core.job import Job
from harness.core.options import Options
from harness.core.request import Request
from harness.core.result import Allowance, Figures, Finding, Remark, Result, Stage
from harness.core.trace import Trace
from harness.engines.base import Engine, Preset, Session, Side
from harness.engines.context_limit import beyond_limit
from harness.families import Family

Rounds = Sequence[Sequence[Job]]
Pairs = Iterator[tuple[Job, Pair]]
Traced = Sequence[tuple[Job, Trace]]


@dataclass(frozen=True)
class Brief:
    """What the planner has settled by the time that it asks for jobs."""

    options: Options
    family: Family
    candidate: Checkpoint
    engines: tuple[Engine, Engine]
    """The reference's and the candidate's."""
    recorded: Preset
    """That of a recording among the sides, or an empty one."""
    processor_args: dict[str, Any]
    is_merged: bool
    """The candidate has no adapter of its own, so it is taken to have the reference's merged."""
    folder: Path
    """For the cases' files."""
    notes: list[str]


class Kind(ABC):
    task: str
    """What the engines are started for."""

    @abstractmethod
    def jobs(self, brief: Brief) -> list[Job]: ...

    def fitted(self, brief: Brief, jobs: Sequence[Job]) -> list[Job]:
        """Of its own jobs or a recording's, those to run. Raises InputError for what cannot be checked."""
        return list(jobs)

    @abstractmethod
    def method(self, options: Options, jobs: Sequence[Job]) -> Method: ...

    def carried(self, jobs: Sequence[Job]) -> list[str]:
        """The engine arguments that the jobs themselves take to every side."""
        return []

    def review(self, brief: Brief, jobs: Sequence[Job], reference: Side, candidate: Side) -> Iterator[str]:
        """The plan's notes. Raises InputError if a side cannot run the jobs."""
        return iter(())


@dataclass(frozen=True)
class Sessions:
    """Both sides at work."""

    reference: Session
    candidate: Session
    spool: Path
    show: Callable[[str, int], None]
    """Takes what is going on, and how many cases of these rounds it has finished."""
    compared: frozenset[int] | None = None
    """See `CheckPlan.compared`."""

    def generate(self, side: str, rounds: Rounds, into: dict[int, Trace]) -> dict[int, Trace]:
        """`into` keeps what was finished if the engine fails."""
        session: Session = getattr(self, side)
        for jobs in filter(None, rounds):
            self.show(f"The {side} generates", len(into))
            too_long = []
            for job, trace in session.generate(jobs, self.spool):
                if beyond_limit(session.side, [(job, trace)]):
                    too_long.append((job, trace))
                else:
                    into[job.index] = trace
                self.show(f"The {side} generates", len(into))
            if problem := beyond_limit(session.side, too_long):
                raise EngineError(problem)
        return into


class Method:
    """The `prompt` and `pixels` stages are the same for every method. It supplies the later ones."""

    name: str
    runs_model = True
    """If so, it needs weights, and its values need an allowance."""
    guards: Sequence[Guard] = (mostly_refused,)
    has_logprobs = True
    float32_noise_cases = 2
    """Each costs a forward pass, so only so many are measured."""

    def accept(self, side: Side) -> None:
        """Raise InputError if the side lacks a capability that this method needs."""

    def labels(self, checkpoint: Checkpoint) -> tuple[str, ...]:
        return ()

    def pairs(self, sessions: Sessions, rounds: Rounds) -> Pairs:
        """The candidate goes first. If it fails, the cases that it had finished are still compared."""
        generated: dict[int, Trace] = {}
        failure = None
        try:
            sessions.generate("candidate", rounds, generated)
        except EngineError as error:
            failure = error
        wanted = generated.keys() & (sessions.compared or generated.keys())
        finished = [[job for job in jobs if job.index in wanted] for jobs in rounds]
        yield from self.answer(sessions, finished, generated)
        if failure:
            raise failure

    def answer(self, sessions: Sessions, rounds: Rounds, candidate: dict[int, Trace]) -> Pairs:
        """The reference's part, given the candidate's traces by case index."""
        reference = sessions.generate("reference", rounds, {})
        for job in (job for jobs in rounds for job in jobs if job.index in reference):
            yield job, Pair(reference[job.index], candidate[job.index])

    def probe(self, session: Session, traced: Traced, folder: Path, evidence: Evidence) -> None:
        """Add to the evidence what shows that the model depends on its input. `traced` all ran."""

    def blindness(self, evidence: Evidence, traced: Traced) -> Remark | None:
        """What that probe says against a recording."""
        return None

    def question(self, server: Session, evidence: Evidence) -> None:
        """Add what a client of the candidate receives."""

    def probe_adapters(self, session: Session, evidence: Evidence) -> None:
        """Add what shows that each adapter changes the output."""

    def further_jobs(self, evidence: Evidence, reference: Side, candidate: Side) -> list[Job]:
        """What is run after the cases, and judged apart from them."""
        return []

    def failure(self, pair: Pair) -> Remark | None:
        """Why a case can have no verdict."""
        for side, trace in (("candidate", pair.candidate), ("reference", pair.reference)):
            if not (trace.ran or trace.refused):
                return Remark(
                    "broke" if trace.outcome == "failed" else "skipped", {"side": side, "words": trace.why}
                )
        return None

    def measure(self, seen: Observation) -> Errors | None:
        """None where the `model` stage does not apply to the case."""
        return None

    def noise_errors(self, request: Request, exact: Trace, noisy: Trace) -> Errors:
        """Between the reference's scores of one case, with and without rounding."""
        return measure(exact.logprobs, noisy.logprobs, request.num_logprobs, noisy.output_ids)

    def allowance(self, evidence: Evidence, errors: Mapping[int, Errors]) -> Allowance:
        return choose_allowance(evidence, errors)

    def limits(
        self, evidence: Evidence, errors: Mapping[int, Errors], allowance: Allowance
    ) -> dict[int, Limit]:
        return case_limits(evidence, errors, allowance)

    def figures(self, evidence: Evidence, errors: Mapping[int, Errors], allowance: Allowance) -> Figures:
        worsts = np.concatenate([found.worsts for found in errors.values()])
        return Figures(
            positions=len(worsts),
            over=int((worsts > allowance.worst).sum()),
            mean=run_mean(evidence, errors),
            p99=float(np.quantile(worsts, 0.99, method="higher")),
            worst=float(worsts.max()),
            top1_agreement=float(np.concatenate([found.agreements for found in errors.values()]).mean()),
            kl=float(np.concatenate([found.divergences for found in errors.values()]).mean()),
            detectable=allowance.mean,
        )

    def judge_whole(self, judgement: Judgement, evidence: Evidence, errors: Mapping[int, Errors]) -> None:
        """Add the findings and figures of all cases together, once each has been judged."""

    def doubt(self, evidence: Evidence, errors: Mapping[int, Errors], result: Result) -> Remark | None:
        """Why the differences in its values are to be taken back."""
        means = [found.means for found in errors.values()]
        return routing_doubt(evidence, float(np.median(np.concatenate(means))), result) if means else None

    def undecided(self, evidence: Evidence, errors: Mapping[int, Errors], result: Result) -> Remark | None:
        """The last reason against a pass, after the guards."""
        return None

    def causes(self, seen: Observation, stage: Stage) -> Iterator[Remark]:
        """What is known to make such a case differ at a stage."""
        return iter(())

    def summarise(self, result: Result, evidence: Evidence) -> None:
        """Add the method's own figures to a result."""

    def compare(
        self, seen: Observation, errors: Errors | None, allowance: Allowance, limit: Limit
    ) -> dict[Stage, Finding | None]:
        """The later stages that apply to a case that ran, each with its difference if it has one."""
        return {}

    def over_run(self, observations: Sequence[Observation]) -> Finding | None:
        """A difference that only all of the cases together show."""
        return None

    def remarks(self, evidence: Evidence, result: Result) -> Iterator[Remark]:
        """What these cases left unchecked."""
        return iter(())


def run_alone(session: Session, job: Job, requests: Sequence[Request]) -> list[Trace]:
    probes = (replace(job, request=request, schedule="alone") for request in requests)
    return [trace for probe in probes for _, trace in list(session.generate([probe], None))]


def select(jobs: Sequence[Job], names: Sequence[str]) -> list[Job]:
    known = [job.name for job in jobs]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"No case is named {unknown[0]!r}. Give --only one such as {known[0]!r}.")
    return [job for job in jobs if not names or job.name in names]
