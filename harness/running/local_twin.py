"""Explains the difference of a server that `--serve` started, by running its arguments in a local vLLM."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from harness.checking.plan import CheckPlan
from harness.core.errors import InputError
from harness.core.options import Options
from harness.core.result import Result
from harness.engines.server.serve_option import as_local
from harness.report.markdown import bug_report
from harness.report.wording.explaining import said
from harness.report.wording.reducing import WHY_NOT


def explain_locally(
    plan: CheckPlan, result: Result, run_check: Callable[[Options], Result], repro: str | Path | None = None
) -> None:
    """A server shows no activations. What its clients receive has no local counterpart."""
    engine, explanation = plan.candidate.engine, result.explanation
    if not explanation:
        return
    from harness.engines.server.started import StartedEngine  # It brings httpx, which is slow to import.

    if not isinstance(engine, StartedEngine):
        return
    if result.stage == "response":
        result.notes += [WHY_NOT["served"]] * bool(repro)
        return
    try:
        local = run_check(replace(as_local(plan.options, engine), repro=repro))
    except InputError as error:
        local = Result(errors=[str(error)])
    names = [case.name for case in result.cases]
    if local.stage == result.stage and local.explanation:
        case = None if local.explanation.case is None else local.cases[local.explanation.case].name
        explanation = replace(local.explanation, case=names.index(case) if case in names else None)
        explanation.evidence.insert(0, said("local_twin"))
        result.explanation, result.location, result.reduced = explanation, local.location, local.reduced
    elif local.verdict == "error":
        explanation.evidence.append(said("local_twin_failed", words=local.errors[0].partition("\n")[0]))
    else:
        explanation.evidence.append(said("only_served"))
    result.notes += [WHY_NOT["served"]] * bool(repro and not result.reduced)
    explanation.bug_report = bug_report(result, explanation)
