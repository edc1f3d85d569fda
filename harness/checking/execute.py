"""Runs a plan on its engines. This is the only step of a check that uses them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from harness.checking.observe import Observer
from harness.checking.plan import CheckPlan
from harness.checking.prompts import cases_to_probe, prompt_plan
from harness.checking.rounding import NoiseMeter
from harness.compare.guards import responds
from harness.core.capture import Capture
from harness.core.errors import EngineError, out_of_memory
from harness.core.evidence import COARSEST_FIRST, Evidence, Noise
from harness.core.job import Job, rounds
from harness.core.progress import Progress
from harness.core.result import Setup
from harness.core.trace import Logprobs, Target, Trace
from harness.engines.base import Capability, Session, Side
from harness.kinds.base import Sessions
from harness.kinds.generate.videos import probe_video
from harness.media import media_of
from harness.runtime.pool import shared_pool
from harness.runtime.scratch import spool

CHANGED = (
    "{} changed while the check ran, so its results may be of two versions, and none was kept. Run it again "
    "once nothing is writing there."
)


class CutShort(KeyboardInterrupt):
    """Ctrl-C, with what had been gathered."""

    def __init__(self, evidence: Evidence) -> None:
        super().__init__()
        self.evidence = evidence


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
        return next((CHANGED.format(path) for path in changed if path), None)

    def generate(self, side: Side, jobs: Sequence[Job]) -> tuple[Setup, list[Trace]]:
        """One side alone, with its tensors kept."""
        session, traces = self.session(side), {}
        self.progress.show("Starting the engine")
        session.prepare(jobs)
        setup = session.setup()
        for some in rounds(jobs):
            for job, trace in session.generate(some, self._spool):
                traces[job.index] = trace
                self.progress.show("The engine generates", len(traces), len(jobs))
        return setup, [traces.get(job.index, Trace(failure="it gave no answer")) for job in jobs]

    def capture(
        self, side: Side, jobs: Sequence[Job], target: Target | None = None, perturbed: bool = False
    ) -> Capture:
        return self.session(side).capture(jobs, target, self._spool, perturbed)

    def inspect(self, side: Side, jobs: Sequence[Job], target: Target | None, **how: Any) -> Capture:
        return self.session(side).inspect(jobs, target, self._spool, **how)

    def measure_noise(self, plan: CheckPlan, cases: Sequence[tuple[Job, Target]]) -> Noise:
        return NoiseMeter(plan, self.session, self.progress).measure(cases)

    def probe_media(self, side: Side, traced: Sequence[tuple[Job, Trace]]) -> tuple[Trace, Trace] | None:
        """Two traces of one prompt with different images or clips. None if no such case ran."""
        traced = [(job, trace) for job, trace in traced if trace.ran and job.request.has_image_or_audio]
        if not traced:
            return None
        # Two cases with the same tokens and other pixels will do, unless a batch could explain their gap.
        first_with: dict[tuple[int, ...], Trace] = {}
        without_video = [trace for job, trace in traced if not job.request.videos]
        for trace in without_video if side.can(Capability.REPEATABLE) else ():
            other = first_with.setdefault((*trace.prompt_ids, -1, *(trace.encoder_ids or ())), trace)
            if responds(trace, other):
                return trace, other
        self.progress.show("Seeing that the images or audio matter")
        job, _ = min(traced, key=lambda item: len(item[1].prompt_ids))
        plain = replace(job.request.for_one_token(), allowed_ids=[], stop=[])
        altered = {path: path for path in plain.videos}
        for medium, files in media_of(replace(plain, videos=[])):
            altered |= {path: str(medium.altered(path, self._spool)) for path in files}
        probes = [
            replace(job, request=r, schedule="alone") for r in (plain, plain.with_files(altered.__getitem__))
        ]
        one, other = (
            trace for probe in probes for _, trace in list(self.session(side).generate([probe], None))
        )
        return one, other

    def probe_video(self, side: Side, traced: Sequence[tuple[Job, Trace]]) -> list[Trace] | None:
        return probe_video(self.session(side), traced, self._spool)

    def probe_text(self, plan: CheckPlan, traced: Sequence[tuple[Job, Trace]]) -> tuple[Trace, Trace] | None:
        """The reference's traces of the method's two contrasting inputs, if it has those."""
        session = self.session(plan.reference)
        probes = [probe for job, _ in traced[:1] for probe in plan.method.contrast(job)]
        traces = [trace for probe in probes for _, trace in list(session.generate([probe], None))]
        return (traces[0], traces[1]) if traces else None

    def session(self, side: Side) -> Session:
        """Opening one loads nothing yet."""
        if not any(known == side for known, _ in self._sessions):
            self._sessions.append((side, self._stack.enter_context(side.engine.start(side))))
        return next(session for known, session in self._sessions if known == side)

    def _ask_dtype(self, side: Side) -> tuple[str, list[str]]:
        with side.engine.start(side) as session:
            if (dtype := session.setup().dtype) not in COARSEST_FIRST:
                raise EngineError(f"An engine gives {dtype!r} as its dtype. State it with --dtype.")
            return dtype, session.notes

    def _gather(self, plan: CheckPlan, evidence: Evidence) -> None:
        candidate, reference = self.session(plan.candidate), self.session(plan.reference)
        noise_sides = (plan.float32_reference, plan.low_precision_reference) if plan.measures_noise else ()
        for_noise = [self.session(side) for side in noise_sides if side]
        self.progress.show("Starting the engines")
        # The reference loads while the candidate does. What measures noise for another reference waits.
        for session in dict.fromkeys([candidate, reference, *(for_noise if reference in for_noise else ())]):
            session.prepare(plan.jobs)
        evidence.candidate = candidate.setup()

        def show(activity: str, done: int) -> None:
            self.progress.show(activity, finished + done, len(plan.jobs))

        sessions, observer = Sessions(reference, candidate, self._spool, show), Observer(plan, evidence)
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
        if evidence.terms.probes_media:
            ran = [(seen.job, seen.pair.reference) for seen in evidence.observations if seen.pair.ran]
            evidence.video_probe = self.probe_video(plan.reference, ran)
            evidence.media_probe = self.probe_media(plan.reference, ran) or self.probe_text(plan, ran)
        if evidence.terms.adapters and plan.method.runs_model:
            evidence.adapter_probes = self._probe_adapters(plan, evidence)
        if further := prompt_plan(plan, evidence):
            evidence.prompts = Evidence(further.terms, list(further.jobs), tokens=evidence.tokens)
            self._gather(further, evidence.prompts)

    def _probe_adapters(self, plan: CheckPlan, evidence: Evidence) -> dict[int, tuple[Logprobs, Logprobs]]:
        """One side scores a few cases of each adapter with it and without it."""
        sides = (side for side in (plan.reference, plan.candidate, plan.float32_reference) if side)
        able = (s for s in sides if s.can(Capability.SCORE) and s.checkpoint.adapters and not s.served_name)
        side, chosen = next(able, None), cases_to_probe(plan, evidence)
        if side is None or not chosen:
            return {}
        self.progress.show("Seeing that the adapters matter")
        targets = [
            Target(seen.pair.tokens, [*map(sorted, seen.pair.candidate_rows.rows())]) for seen in chosen
        ]

        def scored(**changes: Any) -> dict[int, Logprobs]:
            jobs = [replace(s.job, request=replace(s.job.request, sampling={}, **changes)) for s in chosen]
            return {job.index: trace.logprobs for job, trace in self.session(side).score(jobs, targets, None)}

        adapted, without = scored(), scored(adapter=None)
        return {at: (rows, without[at]) for at, rows in adapted.items() if len(rows) == len(without[at]) > 0}


def _groups(jobs: Sequence[Job], sessions: set[Session]) -> Iterator[list[list[Job]]]:
    """Engines that fit in memory together take turns round by round. Others each run everything once."""
    together = shared_pool().fit_together([session.footprint for session in sessions])
    return ([one] for one in rounds(jobs)) if together else iter([rounds(jobs)])


def describe_failure(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{error}. Free some disk space, or set TMPDIR to a folder that has some."
    return str(out_of_memory("The run") if isinstance(error, MemoryError) else error)
