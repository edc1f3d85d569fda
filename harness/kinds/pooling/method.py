"""Both sides turn each input into a vector or scores, which are compared row by row. Nothing is generated."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.tasks import PoolingModel
from harness.compare import guards
from harness.compare.noise import Limit
from harness.compare.values import Errors
from harness.core.errors import InputError
from harness.core.evidence import Evidence, Observation, Pair
from harness.core.request import Request
from harness.core.result import Allowance, Finding, Remark, Result, Stage
from harness.core.trace import Trace
from harness.engines.base import Capability, Session, Side
from harness.kinds.base import Method, Pairs, Rounds, Sessions, Traced, run_alone
from harness.kinds.pooling import compare as pooled
from harness.kinds.pooling.rankings import Outputs, pooled_figures
from harness.kinds.pooling.suites import CONTRAST

VALUES_SHOWN = 6
LABELS_SHOWN = 3
TOKENS_SHOWN = 64


class Pooling(Method):
    name = "pooling"
    guards = (guards.mostly_refused, pooled.too_noisy, pooled.ignores_input)
    has_logprobs = False
    float32_noise_cases = 32
    allowance = staticmethod(pooled.pooled_allowance)
    limits = staticmethod(pooled.pooled_limits)

    def accept(self, side: Side) -> None:
        if side.can(Capability.GENERATE) and not side.can(Capability.POOL):
            raise InputError("One of the engines cannot run a pooling model. Use vllm, hf or a vLLM server.")

    def labels(self, checkpoint: Checkpoint) -> tuple[str, ...]:
        return tuple(PoolingModel(checkpoint).labels)

    def answer(self, sessions: Sessions, rounds: Rounds, candidate: dict[int, Trace]) -> Pairs:
        for job, pair in super().answer(sessions, rounds, candidate):
            one, other = pair.reference, pair.candidate
            if one.pooled and other.pooled and (one.pooled.tokens or other.pooled.tokens):
                pair = Pair(_counted(job.request, one, other), _counted(job.request, other, one))
            yield job, pair

    def probe(self, session: Session, traced: Traced, folder: Path, evidence: Evidence) -> None:
        for job, _ in traced[:1]:
            asked, pool = replace(job.request, prompt_ids=None), job.request.pooling
            requests = [
                replace(asked, prompt=text, ask=replace(pool, document=pool.document and other))
                for text, other in CONTRAST
            ]
            first, second = run_alone(session, job, requests)
            evidence.media_probe = first, second

    def blindness(self, evidence: Evidence, traced: Traced) -> Remark | None:
        return pooled.unresponsive([(traced[0][0].request, trace) for trace in evidence.media_probe or ()])

    def doubt(self, evidence: Evidence, errors: Mapping[int, Errors], result: Result) -> Remark | None:
        found = super().doubt(evidence, errors, result)
        return found and replace(found, code="pooled_routing")

    def failure(self, pair: Pair) -> Remark | None:
        if (broke := super().failure(pair)) or not pair.ran:
            return broke
        for side, trace in (("candidate", pair.candidate), ("reference", pair.reference)):
            if trace.pooled is None or not trace.pooled.values.size:
                return Remark("no_output", {"side": side})
        return None

    def measure(self, seen: Observation) -> Errors | None:
        """Outputs of different prompts say nothing about the model."""
        ours, theirs = seen.pair.reference, seen.pair.candidate
        if self.failure(seen.pair) or not (ours.pooled and theirs.pooled):
            return None
        if (ours.prompt_ids, ours.pooled.tokens) != (theirs.prompt_ids, theirs.pooled.tokens):
            return None
        return pooled.row_errors(seen.job.request, ours.pooled.values, theirs.pooled.values)

    def noise_errors(self, request: Request, exact: Trace, noisy: Trace) -> Errors:
        """The noisy side gives several runs of the case, one after another."""
        assert exact.pooled
        assert noisy.pooled
        ours, theirs = exact.pooled.values, noisy.pooled.values
        draws = len(theirs) // len(ours)
        found = pooled.row_errors(request, np.tile(ours, (draws, 1)), theirs)
        by_draw = found.means.reshape(draws, -1)
        return replace(found, means=by_draw.mean(axis=0), worsts=by_draw.max(axis=0))

    def compare(
        self, seen: Observation, errors: Errors | None, allowance: Allowance, limit: Limit
    ) -> dict[Stage, Finding | None]:
        ours, theirs = seen.pair.reference.pooled, seen.pair.candidate.pooled
        if not (ours and theirs):
            return {}
        if ours.tokens != theirs.tokens:
            counts = {"reference": ours.tokens, "candidate": theirs.tokens}
            return {"prompt": Finding("prompt", code="token_count", facts=counts)}
        if errors is None:
            return {}
        return {"model": pooled.pooled_finding(seen.job.request, ours.values, theirs.values, errors, limit)}

    def causes(self, seen: Observation, stage: Stage) -> Iterator[Remark]:
        given, ours, theirs = seen.job.request.pooling, seen.pair.reference, seen.pair.candidate
        if stage != "prompt":
            return
        if ours.ran and theirs.refused and "maximum context length" in theirs.why:
            yield Remark("not_truncated")
        elif given.document == "" and seen.pair.ran and _lacks_only_separators(ours, theirs):
            yield Remark("empty_document")
        elif given.truncation_side and seen.pair.ran:
            yield Remark("truncation_side")
        elif given.default_prompt and seen.pair.ran:
            yield Remark("default_prompt", {"prompt": given.default_prompt})

    def remarks(self, evidence: Evidence, result: Result) -> Iterator[Remark]:
        outputs = (seen.pair.candidate.pooled for seen in evidence.observations)
        if any(output and output.tokens for output in outputs):
            yield Remark("counted_tokens")

    def summarise(self, result: Result, evidence: Evidence) -> None:
        numbers, outputs = {job.index: at for at, job in enumerate(evidence.jobs)}, []
        for seen in evidence.observations:
            request, case = seen.job.request, result.cases[numbers[seen.job.index]]
            ours, theirs = seen.pair.reference.pooled, seen.pair.candidate.pooled
            case.reference_text = _shown(request, ours.values, evidence.terms.labels) if ours else None
            case.candidate_text = _shown(request, theirs.values, evidence.terms.labels) if theirs else None
            if ours and theirs and case.mean_error is not None and ours.values.shape == theirs.values.shape:
                outputs.append(Outputs(request, ours.values, theirs.values))
                if pooled.is_vector(request):
                    case.cosine = float(pooled.cosines(ours.values, theirs.values).min())
        tasks = dict.fromkeys(job.request.pooling.task for job in evidence.jobs)
        result.pooling = pooled_figures(" and ".join(tasks), outputs)
        if result.figures and not result.pooling.labels:
            result.figures.top1_agreement = float("nan")
        for stage in ("pixels", "sampling", "text"):
            result.stages[stage].detail = "a pooling model has none"


def _lacks_only_separators(reference: Trace, candidate: Trace) -> bool:
    """Whether the candidate's ids are the reference's, less the one or two that close a pair."""
    counts = [(t.pooled and t.pooled.tokens) or len(t.prompt_ids) for t in (reference, candidate)]
    is_start = reference.prompt_ids[: len(candidate.prompt_ids)] == candidate.prompt_ids
    return is_start and counts[0] - counts[1] in (1, 2)


def _counted(request: Request, trace: Trace, other: Trace) -> Trace:
    """With only the number of its tokens, which is all that a server tells."""
    assert trace.pooled
    count = trace.pooled.tokens or len(trace.prompt_ids)
    # A local engine shows two embedded texts with a pad between them, which a server does not count.
    if request.pooling.by_cosine and trace.prompt_ids and other.pooled and other.pooled.tokens == count - 1:
        count -= 1
    return replace(trace, prompt_ids=[], pooled=replace(trace.pooled, tokens=count))


def _shown(request: Request, values: np.ndarray, labels: Sequence[str]) -> str:
    """An output in brief, as its users would print it."""
    if not values.size:
        return ""
    first, names = values[0], dict(enumerate(labels))
    if pooled.is_vector(request):
        start = ", ".join(f"{value:.4f}" for value in first[:VALUES_SHOWN])
        return f"{'x'.join(map(str, values.shape))}: [{start}, ...]"
    if len(first) == 1:
        return " ".join(f"{value:.6g}" for value in values[:TOKENS_SHOWN, 0])
    if len(values) == 1:
        return ", ".join(f"{names.get(at, at)} {first[at]:.6g}" for at in np.argsort(-first)[:LABELS_SHOWN])
    best = [str(names.get(at, at)) for at in values[:TOKENS_SHOWN].argmax(axis=1)]
    return " ".join(best + ["..."] * (len(values) > TOKENS_SHOWN))
