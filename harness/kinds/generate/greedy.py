"""The candidate generates greedily, and both sides' logprobs are compared at every position."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from harness.compare import guards
from harness.compare.adapters import idle_adapter, only_base_differs
from harness.compare.judgement import Judgement
from harness.compare.noise import Limit
from harness.compare.outputs import model_finding, sampling_finding, text_finding
from harness.compare.pairing import generated_pair, parting, scored_pair
from harness.compare.values import Errors, measure
from harness.core.evidence import Evidence, Observation, Pair
from harness.core.job import Job
from harness.core.request import Request
from harness.core.result import Allowance, Finding, Remark, Result, Stage
from harness.core.trace import Target, Trace
from harness.engines.base import Capability, Session, Side, Traces
from harness.kinds.base import Method, Pairs, Rounds, Sessions, Traced
from harness.kinds.generate import probes
from harness.kinds.generate.compare.closeness import closeness, gate_findings, undecided_gate
from harness.kinds.generate.compare.coverage import coverage_of, idle_feature
from harness.kinds.generate.compare.decoding import decode_findings, undecided_decoding
from harness.kinds.generate.compare.repeats import variant_findings
from harness.kinds.generate.prompts import prompt_jobs
from harness.kinds.serving.questions import question
from harness.kinds.serving.verdict import judge_responses

KEPT_UNDER_GATE = 10
"""A gate compares hundreds of tokens at each position. The result keeps so many of them."""

Targeting = Callable[[Request, Trace], Target]


class Greedy(Method):
    name = "greedy"
    guards = (
        guards.mostly_refused,
        guards.too_few_positions,
        guards.routed_noise,
        guards.too_noisy,
        guards.flat_logits,
        guards.blind_to_media,
        idle_adapter,
    )

    def answer(self, sessions: Sessions, rounds: Rounds, candidate: dict[int, Trace]) -> Pairs:
        can_score = sessions.reference.side.can(Capability.EXACT_SCORES)
        return (_by_scoring if can_score else _by_generating)(sessions, rounds, candidate, self.target)

    def target(self, request: Request, trace: Trace) -> Target:
        """What a side is given in order to score the other's output."""
        return Target.of(trace)

    def probe(self, session: Session, traced: Traced, folder: Path, evidence: Evidence) -> None:
        evidence.video_probe = probes.probe_video(session, traced, folder)
        evidence.media_probe = probes.probe_media(session, traced, folder)

    def blindness(self, evidence: Evidence, traced: Traced) -> Remark | None:
        probe, has_images = evidence.media_probe, any(job.request.images for job, _ in traced)
        blind = probe and guards.blindness(*probe, has_images=has_images)
        return blind or guards.video_blindness(evidence.video_probe or [])

    def probe_adapters(self, session: Session, evidence: Evidence) -> None:
        evidence.adapter_probes = probes.probe_adapters(
            session, [*filter(self.measure, evidence.observations)]
        )

    def question(self, server: Session, evidence: Evidence) -> None:
        evidence.serving = question(server, evidence)

    def further_jobs(self, evidence: Evidence, reference: Side, candidate: Side) -> list[Job]:
        return prompt_jobs(evidence, reference, candidate)

    def failure(self, pair: Pair) -> Remark | None:
        if (broke := super().failure(pair)) or not pair.ran:
            return broke
        sides = {
            "candidate": (pair.candidate, pair.candidate_rows),
            "reference": (pair.reference, pair.reference_rows),
        }
        for side, (trace, rows) in sides.items():
            if not _is_whole(trace) or len(rows) != len(pair.tokens) or not all(rows.rows()):
                return Remark("logprobs_missing", {"side": side})
        if pair.unscored is not None:
            return Remark("unscored", {"words": pair.unscored})
        return None if pair.tokens else Remark("no_tokens")

    def measure(self, seen: Observation) -> Errors | None:
        pair, request = seen.pair, seen.job.request
        # Steered tokens lie far from the model's own choice, and old vLLMs report them after the steering.
        if not pair.ran or request.generation.allowed_ids or self.failure(pair):
            return None
        return measure(pair.reference_rows, pair.candidate_rows, request.num_logprobs, pair.tokens)

    def compare(
        self, seen: Observation, errors: Errors | None, allowance: Allowance, limit: Limit
    ) -> dict[Stage, Finding | None]:
        pair, request = seen.pair, seen.job.request
        found: dict[Stage, Finding | None] = {}
        if errors:
            found["model"] = model_finding(pair, errors, limit, request.num_logprobs)
        if request.generates and not request.has_rule:
            found["sampling"] = sampling_finding(pair, request, limit)
        if seen.texts:
            found["text"] = text_finding(*seen.texts)
        return found

    def judge_whole(self, judgement: Judgement, evidence: Evidence, errors: Mapping[int, Errors]) -> None:
        """With no gate, the figures are given where another checkpoint or a quantisation may be the cause."""
        result, terms = judgement.result, evidence.terms
        result.coverage = coverage_of(evidence)
        result.findings += variant_findings(evidence)
        judge_responses(judgement, evidence)
        may_be_meant = (terms.requantised or terms.other_checkpoint) and result.stages["model"].differing
        if errors and (terms.gates or may_be_meant):
            result.closeness = closeness(evidence, errors)
            for case in result.cases if terms.gates else ():
                case.reference_top = case.reference_top.best(KEPT_UNDER_GATE, case.token_ids)
                case.candidate_top = case.candidate_top.best(KEPT_UNDER_GATE, case.token_ids)
            failed = list(gate_findings(result.closeness, terms.gates))
            result.findings += failed or decode_findings(evidence, errors)

    def undecided(self, evidence: Evidence, errors: Mapping[int, Errors], result: Result) -> Remark | None:
        gated = undecided_gate(result.closeness, result.gates) or undecided_decoding(evidence, errors)
        return gated or idle_feature(evidence, result.coverage)

    def remarks(self, evidence: Evidence, result: Result) -> Iterator[Remark]:
        observations = evidence.observations
        as_ids = [
            s for s in observations if s.job.request.prompt_ids and s.job.request.generates and s.pair.tokens
        ]
        if broken := sum(None in (seen.pair.reference.text, seen.pair.candidate.text) for seen in as_ids):
            yield Remark("inside_character", {"count": broken})
        if evidence.terms.gates and not any(job.request.generates for job in evidence.jobs):
            yield Remark("no_decoding")
        in_prompts = any(job.request.scoring.prompt_positions for job in evidence.jobs)
        if result.figures and not (
            in_prompts or evidence.prompts or evidence.failure or evidence.terms.gates
        ):
            yield Remark("no_prompts")
        yield from filter(None, [only_base_differs(evidence, result)])


def _by_scoring(sessions: Sessions, rounds: Rounds, candidate: dict[int, Trace], target: Targeting) -> Pairs:
    """The reference scores the candidate's tokens in one pass."""
    done = 0
    for jobs in filter(None, rounds):
        sessions.show("The reference scores", done)
        for job, trace in _scores(sessions.reference, jobs, candidate, target, sessions.spool):
            yield job, scored_pair(trace, candidate[job.index])
            sessions.show("The reference scores", done := done + 1)


def _by_generating(
    sessions: Sessions, rounds: Rounds, candidate: dict[int, Trace], target: Targeting
) -> Pairs:
    """The reference generates too. Where the outputs part, a side that can scores the other's."""
    reference = sessions.generate("reference", rounds, {})
    jobs = [job for job in chain(*rounds) if job.index in reference]
    parted = [job for job in jobs if parting(reference[job.index], candidate[job.index]) is not None]
    # Given tokens are scored as a prompt is, with logprobs that are neither processed nor masked.
    parted = [job for job in parted if not job.request.reports_masked]
    by_candidate = {job.index: trace for job, trace in _scores(sessions.candidate, parted, reference, target)}
    left = [
        job for job in parted if (trace := by_candidate.get(job.index, Trace())).ran and not trace.logprobs
    ]
    by_reference = {job.index: trace for job, trace in _scores(sessions.reference, left, candidate, target)}
    for job in jobs:
        at = job.index
        yield job, generated_pair(reference[at], candidate[at], by_reference.get(at), by_candidate.get(at))


def _scores(
    session: Session,
    jobs: Sequence[Job],
    outputs: dict[int, Trace],
    target: Targeting,
    spool: Path | None = None,
) -> Traces:
    """The session's scores of another's outputs. Repeats with the same tokens are scored once."""
    if not jobs or not session.side.can(Capability.SCORE):
        return
    traces = ((job, outputs[job.index]) for job in jobs)
    targets = {
        job.index: target(job.request, trace if _is_whole(trace) else Trace()) for job, trace in traces
    }
    alike: dict[str, list[Job]] = {}
    for job in jobs:
        alike.setdefault(job.request.key() + repr(targets[job.index]), []).append(job)
    repeats = {same[0].index: same for same in alike.values()}
    firsts = [same[0] for same in repeats.values()]
    for job, trace in session.score(firsts, [targets[job.index] for job in firsts], spool):
        yield from ((repeat, trace) for repeat in repeats[job.index])


def _is_whole(trace: Trace) -> bool:
    """Whether it has logprobs for each of its tokens."""
    return len(trace.logprobs) == len(trace.output_ids) and all(trace.logprobs.rows())
