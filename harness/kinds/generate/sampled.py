"""The candidate samples, or is steered by penalties, and the reference scores what it chose.

A run may mix such cases with plainly greedy ones, which are compared as ever.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.compare.noise import Limit
from harness.compare.outputs import stop_finding
from harness.compare.pairing import among_allowed
from harness.compare.values import Errors
from harness.core.evidence import Evidence, Observation
from harness.core.request import Request
from harness.core.result import Allowance, Finding, Remark, Result, Stage
from harness.core.trace import Target, Trace
from harness.kinds.base import Pairs, Rounds, Sessions
from harness.kinds.generate.compare import draws
from harness.kinds.generate.compare.repeats import twin_finding
from harness.kinds.generate.greedy import Greedy


class Sampled(Greedy):
    name = "sampled"

    def target(self, request: Request, trace: Trace) -> Target:
        target = super().target(request, trace)
        if not request.has_rule:
            return target
        # Not the drawn token's own, unless it is among the best: what is expected must not depend on it.
        best = [list(row.items())[: request.num_logprobs] for row in trace.logprobs.rows()]
        return Target(target.output_ids, target.wanted, best)

    def answer(self, sessions: Sessions, rounds: Rounds, candidate: dict[int, Trace]) -> Pairs:
        for job, pair in super().answer(sessions, rounds, candidate):
            request = job.request
            if request.reports_processed:
                rows = pair.reference.processed_logprobs or pair.reference_rows
                pair = among_allowed(
                    replace(pair, reference_rows=rows), request.sampling.get("temperature", 1)
                )
            elif request.has_grammar and not pair.both_chose:
                pair = among_allowed(pair)
            yield job, pair

    def compare(
        self, seen: Observation, errors: Errors | None, allowance: Allowance, limit: Limit
    ) -> dict[Stage, Finding | None]:
        found, pair = super().compare(seen, errors, allowance, limit), seen.pair
        if not seen.job.request.has_rule:
            return found
        stray = draws.stray_finding(pair, replace(allowance, worst=limit.worst))
        found["sampling"] = stray or stop_finding(pair.reference, pair.candidate)
        if pair.reference.margins is None and not found["sampling"]:
            del found["sampling"]
        if errors and seen.job.request.reports_processed:
            found["model"] = found["model"] or draws.level_finding(seen, limit)
        if (differing := found.get("model")) and (remark := draws.mode_remark(seen, allowance)):
            differing.remarks.append(remark)
        return found

    def over_run(self, observations: Sequence[Observation]) -> Finding | None:
        return twin_finding(observations) or draws.fit_finding(observations)

    def remarks(self, evidence: Evidence, result: Result) -> Iterator[Remark]:
        yield from draws.unchecked(evidence.observations)
        yield from super().remarks(evidence, result)
