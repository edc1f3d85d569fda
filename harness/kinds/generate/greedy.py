"""The candidate generates greedily, and both sides' logprobs are compared at every position."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from harness.checkpoints.checkpoint import Checkpoint
from harness.compare import guards
from harness.compare.adapters import idle_adapter
from harness.compare.noise import Limit
from harness.compare.outputs import model_finding, sampling_finding, text_finding
from harness.compare.pairing import generated_pair, parting, scored_pair
from harness.compare.values import Errors, measure
from harness.core.evidence import Observation, Pair
from harness.core.job import Job
from harness.core.options import Options
from harness.core.result import Allowance, Finding, Remark, Stage
from harness.core.trace import Request, Target, Trace
from harness.engines.base import Capability, Session, Side, Traces
from harness.kinds.base import Method, Pairs, Rounds, Sessions

# Each key of generation_config.json with the value at which it does nothing.
ONLY_TRANSFORMERS = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "typical_p": 1.0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "forced_eos_token_id": None,
    "stop_strings": [],
}
CONFIG_ARGUMENTS = ("generation_config", "override_generation_config")
SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}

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

    def is_chosen(self, options: Options, jobs: Sequence[Job]) -> bool:
        return True

    def notes(self, checkpoint: Checkpoint, candidate: Side) -> Iterator[str]:
        yield from dict.fromkeys([*_generation_notes(checkpoint), *_generation_notes(candidate.checkpoint)])
        if names := [name for name in CONFIG_ARGUMENTS if candidate.engine_args.get(name, "vllm") != "vllm"]:
            yield (
                f"The sampling defaults in {' and '.join(names)} were not checked. Each request here "
                "sets its own sampling."
            )
        ours, theirs = checkpoint.generation_config, candidate.checkpoint.generation_config
        if changed := sorted(k for k in ours | theirs if ours.get(k) != theirs.get(k) and "version" not in k):
            yield (
                f"The candidate's generation config differs in {', '.join(changed)}. Only its end tokens "
                "apply here, so its users' outputs can differ where this check's do not."
            )

    def answer(self, sessions: Sessions, rounds: Rounds, candidate: dict[int, Trace]) -> Pairs:
        can_score = sessions.reference.side.can(Capability.EXACT_SCORES)
        return (_by_scoring if can_score else _by_generating)(sessions, rounds, candidate, self.target)

    def target(self, request: Request, trace: Trace) -> Target:
        """What a side is given in order to score the other's output."""
        return Target.of(trace)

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
        if not pair.ran or request.allowed_ids or self.failure(pair):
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


def _generation_notes(checkpoint: Checkpoint) -> Iterator[str]:
    config = checkpoint.generation_config
    if only := _active(config, ONLY_TRANSFORMERS):
        yield (
            f"By default Transformers applies the checkpoint's {', '.join(only)} and vLLM does "
            "not, so users' "
            "outputs can differ. This check sets them aside on both sides."
        )
    if (sampling := _active(config, SAMPLING)) and not config.get("do_sample"):
        yield (
            f"The checkpoint sets {', '.join(sampling)} without do_sample, so by default vLLM samples and "
            "Transformers is greedy. This check uses only each case's own settings."
        )
    if _active(config, {"repetition_penalty": 1.0}):
        yield "The checkpoint's repetition_penalty was set aside on both sides."
    tokenizer_config = checkpoint.read("tokenizer_config.json")
    end = tokenizer_config.get("eos_token")
    end_id = checkpoint.tokenizer.token_to_id(end) if checkpoint.tokenizer and isinstance(end, str) else None
    if end_id is not None and checkpoint.end_tokens and end_id not in checkpoint.end_tokens:
        yield (
            f"vLLM also stops at the tokenizer's {end!r}, which the generation config does not list for "
            "Transformers."
        )


def _active(config: dict[str, Any], neutral: dict[str, Any]) -> list[str]:
    return [key for key, value in neutral.items() if config.get(key) not in (None, value)]
