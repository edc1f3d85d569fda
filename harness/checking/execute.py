"""Runs a plan on its engines. This is the only step of a check that uses them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from harness.checking.blocks import BlockRun
from harness.checking.observe import Observer
from harness.checking.plan import CheckPlan
from harness.checking.rounding import NoiseMeter
from harness.core.capture import Capture
from harness.core.errors import EngineError, changed_under_run, describe_failure
from harness.core.evidence import COARSEST_FIRST, CutShort, Evidence, Noise
from harness.core.job import BATCH_SIZE, Job, rounds
from harness.core.result import Setup
from harness.core.system.progress import Progress
from harness.core.trace import Target, Trace
from harness.engines.base import Capability, Session, Side
from harness.kinds.base import Sessions, Traced
from harness.runtime.pool import shared_pool
from harness.runtime.scratch import spool


class Executor:
    """Runs a check's plan and those that follow from it. They share engines, until `stack` closes."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._sessions: list[tuple[Side, Session]] = []
        self._spool = stack.enter_context(spool())
        self.progress = stack.enter_context(Progress())

    def with_dtypes(self, plan: CheckPlan) -> CheckPlan:
        """The plan with no dtype left at `auto`. An engine that has its own, like a server, is asked.

        This is the first that the engines hear of the plan, so one that cannot run its model says so here.
        """
        self.progress.show("Starting the engines")
        for role in ("candidate", "reference"):
            side = getattr(plan, role)
            side.engine.refuse_unsupported(side)
            if side.dtype == "auto":
                asked = plan.candidate if side.can(Capability.LOAD) else side
                dtype, notes = (asked.dtype, []) if asked.dtype != "auto" else self._ask_dtype(asked)
                plan = replace(plan, **{role: replace(side, dtype=dtype)}, notes=(*plan.notes, *notes))
        return plan

    def execute(self, plan: CheckPlan) -> Evidence:
        """An engine's failure ends the run early, and what was gathered by then is kept."""
        evidence = Evidence(plan.terms, list(plan.jobs), notes=list(plan.notes))
        try:
            self._gather(plan, evidence)
        except (EngineError, OSError, MemoryError) as error:
            evidence.failure = describe_failure(error)
        except KeyboardInterrupt:
            raise CutShort(evidence) from None
        if change := self.changed_input():
            return Evidence(plan.terms, list(plan.jobs), failure=change)
        evidence.incidents = self.incidents(plan)
        evidence.notes += dict.fromkeys(
            n for _, s in self._sessions for n in s.notes if n not in evidence.notes
        )
        return evidence

    def incidents(self, plan: CheckPlan) -> list[str]:
        sessions = (session for side, session in self._sessions if side in (plan.candidate, plan.reference))
        return [incident for session in dict.fromkeys(sessions) for incident in session.incidents]

    def changed_input(self) -> str | None:
        """Why nothing that the engines have given so far can be used, if a file changed under them."""
        changed = [session.changed_input() for _, session in self._sessions]
        return next((changed_under_run(path) for path in changed if path), None)

    def generate(
        self, side: Side, jobs: Sequence[Job], later: Sequence[Job] = ()
    ) -> tuple[Setup, list[Trace]]:
        """One side alone, with its tensors kept. It starts large enough for the `later` jobs too."""
        session, traces = self.session(side), {}
        self.progress.show("Starting the engine")
        session.prepare([*jobs, *later])
        setup = session.setup()
        for some in rounds(jobs):
            for job, trace in session.generate(some, self._spool):
                traces[job.index] = trace
                self.progress.show("The engine generates", len(traces), len(jobs))
        return setup, [traces.get(job.index, Trace.failed("it gave no answer")) for job in jobs]

    def capture(
        self, side: Side, jobs: Sequence[Job], target: Target | None = None, perturbed: bool = False
    ) -> Capture:
        return self.session(side).capture(jobs, target, self._spool, perturbed)

    def inspect(self, side: Side, jobs: Sequence[Job], target: Target | None, **how: Any) -> Capture:
        return self.session(side).inspect(jobs, target, self._spool, **how)

    def measure_noise(self, plan: CheckPlan, cases: Sequence[tuple[Job, Target]]) -> Noise:
        return NoiseMeter(plan, self.session, self.progress).measure(cases)

    def probe(self, plan: CheckPlan, side: Side, traced: Traced, evidence: Evidence) -> None:
        ran = [(job, trace) for job, trace in traced if trace.ran]
        if any(job.request.files for job, _ in ran):
            self.progress.show("Seeing that the images or audio matter")
        plan.method.probe(self.session(side), ran, self._spool, evidence)

    def session(self, side: Side) -> Session:
        """Opening one loads nothing yet."""
        if not any(known == side for known, _ in self._sessions):
            self._sessions.append((side, self._stack.enter_context(side.engine.start(side))))
        return next(session for known, session in self._sessions if known == side)

    def _ask_dtype(self, side: Side) -> tuple[str, list[str]]:
        session = self._stack.enter_context(side.engine.start(side))
        if (dtype := session.setup().dtype) not in COARSEST_FIRST:
            raise EngineError(f"An engine gives {dtype!r} as its dtype. State it with --dtype.")
        return dtype, session.notes

    def _gather(self, plan: CheckPlan, evidence: Evidence) -> None:
        candidate, reference = self.session(plan.candidate), self.session(plan.reference)
        noise_sides = (plan.float32_reference, plan.low_precision_reference) if plan.measures_noise else ()
        for_noise = [self.session(side) for side in noise_sides if side]
        self.progress.show("Starting the engines")
        # The reference loads while the candidate does. What measures noise for another reference waits.
        early = dict.fromkeys([candidate, reference, *(for_noise if reference in for_noise else ())])
        for session in early:
            session.prepare(plan.jobs)
        for session in early if plan.method.runs_model and not plan.follows else ():
            if session is not candidate and session.side.can(Capability.EXACT_SCORES):
                session.look_ahead(plan.jobs[:BATCH_SIZE])
        evidence.candidate = candidate.setup()
        if plan.candidate.can(Capability.RESPONDS) and not plan.follows:
            self.progress.show("Asking the server as a client does")
            plan.method.question(candidate, evidence)

        def show(activity: str, done: int) -> None:
            self.progress.show(activity, finished + done, len(plan.jobs))

        sessions = Sessions(reference, candidate, self._spool, show, plan.compared)
        observer = Observer(plan, evidence)
        with candidate.counting() as evidence.coverage:
            for group in _groups(plan.jobs, {candidate, reference, *for_noise}):
                finished = len(evidence.observations)
                for job, pair in plan.method.pairs(sessions, group):
                    observer.add(job, pair)
                for tensor in self._spool.glob("*.npy"):
                    tensor.unlink()
        evidence.reference = reference.setup()
        observer.name_end_tokens()
        observer.compare_weights()
        if plan.measures_noise:
            meter = NoiseMeter(plan, self.session, self.progress)
            evidence.noise, evidence.unmeasured = meter.for_run(evidence)
        if plan.method.runs_model and not plan.follows:
            evidence.blocks = BlockRun(plan, self.session, self.progress).gather(evidence)
        if evidence.terms.probes_media:
            self.probe(
                plan,
                plan.reference,
                [(s.job, s.pair.reference) for s in evidence.observations if s.pair.ran],
                evidence,
            )
        sides = filter(None, (plan.reference, plan.candidate, plan.float32_reference))
        able = [s for s in sides if s.can(Capability.SCORE) and s.checkpoint.adapters and not s.served_name]
        if evidence.terms.adapters and plan.method.runs_model and able:
            self.progress.show("Seeing that the adapters matter")
            plan.method.probe_adapters(self.session(able[0]), evidence)
        if not plan.follows and (jobs := plan.method.further_jobs(evidence, plan.reference, plan.candidate)):
            further = replace(plan, jobs=tuple(jobs), notes=(), follows=True)
            evidence.prompts = Evidence(further.terms, jobs, tokens=evidence.tokens)
            self._gather(further, evidence.prompts)


def _groups(jobs: Sequence[Job], sessions: set[Session]) -> Iterator[list[list[Job]]]:
    """Engines that fit in memory together take turns round by round. Others each run everything once."""
    together = shared_pool().fit_together([session.footprint for session in sessions])
    return ([one] for one in rounds(jobs)) if together else iter([rounds(jobs)])
