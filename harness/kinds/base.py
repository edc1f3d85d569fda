"""A method has two halves. `pairs` uses the engines, and the rest is pure and serves the judge."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoints.checkpoint import Checkpoint
from harness.compare.guards import Guard, mostly_refused
from harness.compare.noise import Limit, case_limits, choose_allowance
from harness.compare.values import Errors, measure
from harness.core.errors import EngineError
from harness.core.evidence import Evidence, Observation, Pair
from harness.core.job import Job
from harness.core.options import Options
from harness.core.result import Allowance, Finding, Remark, Result, Stage
from harness.core.trace import Request, Trace
from harness.engines.base import Session, Side
from harness.engines.context_limit import beyond_limit

Rounds = Sequence[Sequence[Job]]
Pairs = Iterator[tuple[Job, Pair]]


@dataclass(frozen=True)
class Sessions:
    """Both sides at work."""

    reference: Session
    candidate: Session
    spool: Path
    show: Callable[[str, int], None]
    """Takes what is going on, and how many cases of these rounds it has finished."""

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


class Method(ABC):
    """The `prompt` and `pixels` stages are the same for every method. It supplies the later ones."""

    name: str
    runs_model = True
    """If so, it needs weights, and its values need an allowance."""
    guards: Sequence[Guard] = (mostly_refused,)
    has_logprobs = True
    float32_noise_cases = 2
    """Each costs a forward pass, so only so many are measured."""

    @abstractmethod
    def is_chosen(self, options: Options, jobs: Sequence[Job]) -> bool: ...

    def accept(self, side: Side) -> None:  # noqa: B027
        """Raise InputError if the side lacks a capability that this method needs."""

    @abstractmethod
    def notes(self, checkpoint: Checkpoint, candidate: Side) -> Iterator[str]:
        """What the method leaves out, for the result to say."""

    def pairs(self, sessions: Sessions, rounds: Rounds) -> Pairs:
        """The candidate goes first. If it fails, the cases that it had finished are still compared."""
        generated: dict[int, Trace] = {}
        failure = None
        try:
            sessions.generate("candidate", rounds, generated)
        except EngineError as error:
            failure = error
        finished = [[job for job in jobs if job.index in generated] for jobs in rounds]
        yield from self.answer(sessions, finished, generated)
        if failure:
            raise failure

    @abstractmethod
    def answer(self, sessions: Sessions, rounds: Rounds, candidate: dict[int, Trace]) -> Pairs:
        """The reference's part, given the candidate's traces by case index."""

    def failure(self, pair: Pair) -> Remark | None:
        """Why a case can have no verdict."""
        for side, trace in (("candidate", pair.candidate), ("reference", pair.reference)):
            if trace.failure is not None:
                return Remark("broke", {"side": side, "words": trace.failure})
            if trace.skipped is not None:
                return Remark("skipped", {"words": trace.skipped})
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

    def contrast(self, job: Job) -> list[Job]:
        """Two jobs like this one that the reference must tell apart, if the method asks for that."""
        return []

    def causes(self, seen: Observation, stage: Stage) -> Iterator[Remark]:
        """What is known to make such a case differ at a stage."""
        return iter(())

    def summarise(self, result: Result, evidence: Evidence) -> None:  # noqa: B027
        """Add the method's own figures to a result."""

    def compare(
        self, seen: Observation, errors: Errors | None, allowance: Allowance, limit: Limit
    ) -> dict[Stage, Finding | None]:
        """The later stages that apply to a case that ran, each with its difference if it has one."""
        return {}

    def over_run(self, observations: Sequence[Observation]) -> Finding | None:
        """A difference that only all of the cases together show."""
        return None

    def remarks(self, observations: Sequence[Observation]) -> Iterator[Remark]:
        """What these cases left unchecked."""
        return iter(())
