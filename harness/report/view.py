"""What the HTML report shows of a result, and in which order."""

from __future__ import annotations

import base64
import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from harness.core.result import (
    IN_PROMPT,
    STAGES,
    CaseResult,
    Explanation,
    Finding,
    Reduced,
    Result,
    RolloutFigures,
    Setup,
    Stage,
    StageSummary,
    Verdict,
)
from harness.core.serial import plain
from harness.report.lead import leading_findings
from harness.report.wording import side_names
from harness.report.wording.reducing import extent, offered

VERDICTS: tuple[Verdict, ...] = ("different", "error", "equivalent")
"""Worst first."""
IF_CHECKED = ("response",)
"""The stages that most checks cannot have, and that are shown only where they were checked."""

_PICTURE = re.compile(r"data:image/(png|jpeg);base64,[A-Za-z0-9+/]+={0,2}")
# Controls, lone surrogates, and the marks that hide or reorder text. Tabs and line feeds can be seen.
_UNSEEN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff]"
)


def visible(text: str) -> str:
    """Text with each character that a browser would drop or obey spelled as its escape."""
    return _UNSEEN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def number(value: float | None) -> str:
    """Three significant digits, spelled as `number` in page/dom.js spells them."""
    if value is None or not math.isfinite(value):
        return "not finite"
    if value and not 1e-3 <= abs(value) < 1e6:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{float(f'{value:.3g}'):g}"


def percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{(share * 1000 + 1e-6) // 1 / 10:g}%" if math.isfinite(share) else "not finite"


def label(setup: Setup | None, role: str) -> str:
    return setup.label if setup and setup.engine else role


def _stage_rank(stage: str | None) -> int:
    return next((rank for rank, known in enumerate(STAGES) if known == stage), len(STAGES))


def _size(error: float) -> float:
    return float(error) if math.isfinite(error) else math.inf


def worst_error(case: CaseResult) -> float:
    """Infinite if any position is not finite, and negative if none was compared."""
    summary = -1.0 if case.worst_error is None else _size(case.worst_error)
    return max([summary, *map(_size, case.errors)])


def _severity(verdict: Verdict, stage: Stage | None, error: float) -> tuple[int, float, int]:
    return VERDICTS.index(verdict), -error, _stage_rank(stage)


def ranking_error(result: Result) -> tuple[bool, float]:
    """Whether its worst error counts in allowances, and that error. Tests differ in dtype."""
    error = max(map(worst_error, result.cases), default=-1.0)
    if 0 <= error < math.inf and result.allowance and 0 < result.allowance.worst < math.inf:
        return True, error / result.allowance.worst
    return False, error


def result_severity(result: Result) -> tuple[bool, int, bool, float, int]:
    """Sorts the worst first. An error with no allowance cannot be set against those with one, and follows."""
    is_multiple, error = ranking_error(result)
    follows = not is_multiple and error < math.inf
    return result.passes, VERDICTS.index(result.verdict), follows, -error, _stage_rank(result.stage)


def _leading_case(result: Result) -> int | None:
    """The one that the page calls the worst. It comes first in every list."""
    return next((finding.case for finding in leading_findings(result)), None)


def is_ranked(result: Result) -> bool:
    """Whether the leading case has the worst error too. It may lead by its stage, or by another measure."""
    first, errors = _leading_case(result), dict(enumerate(map(worst_error, result.cases)))
    return first is None or first not in errors or errors[first] == max(errors.values())


def largest(errors: Iterable[float]) -> int | None:
    """Its index. None if none is above 0."""
    sizes = [*map(_size, errors)]
    return sizes.index(max(sizes)) if any(size > 0 for size in sizes) else None


def point_marks(explanation: Explanation | None) -> dict[int, str]:
    """By a point's index: whether its error is the `first` to jump, the `largest`, or both."""
    if explanation is None:
        return {}
    named = {"first": explanation.first, "largest": largest(point.error for point in explanation.points)}
    marked = (index for index in range(len(explanation.points)) if index in named.values())
    return {index: " and ".join(name for name, at in named.items() if at == index) for index in marked}


def ordered_findings(result: Result) -> list[Finding]:
    """The earliest stage first, since later ones inherit it; then the whole run's; then by case."""
    worst, first = dict(enumerate(map(worst_error, result.cases))), _leading_case(result)
    return sorted(
        result.findings,
        key=lambda item: (
            item.known,
            _stage_rank(item.stage),
            item.case is not None,
            item.case != first,
            -worst.get(item.case or 0, 0.0),
        ),
    )


def summary_of(finding: Finding) -> str:
    """Its message, less the lines that its excerpts show better."""
    return finding.message.partition("\n")[0] if finding.excerpts else finding.message


def case_name(result: Result, index: int | None) -> str | None:
    """None if there is no such case."""
    if index is None or not 0 <= index < len(result.cases):
        return None
    return result.cases[index].name or f"case {index}"


def worst_position(case: CaseResult) -> int | None:
    sizes = [*map(_size, case.errors)][: len(case.token_ids)]
    return sizes.index(max(sizes)) if sizes else None


def token_of(result: Result, finding: Finding) -> int | None:
    """Which of its case's generated tokens a finding is about, if any."""
    if finding.case is None or not case_name(result, finding.case) or finding.position is None:
        return None
    case = result.cases[finding.case]
    if finding.stage == "model" and finding.code != IN_PROMPT:
        return worst_position(case)  # A rollout's positions also count tokens that were not compared.
    position = finding.position - (finding.code == "stop")
    return position if finding.stage == "sampling" and 0 <= position < len(case.token_ids) else None


def stages_of(result: Result) -> dict[str, StageSummary]:
    """In the order in which data meets them. A file without summaries still says which stage differs."""
    stages = dict(result.stages)
    if result.stage and stages.get(result.stage, StageSummary()).status == "not checked":
        stages[result.stage] = StageSummary("differs")
    shown = (
        name for name, stage in stages.items() if name not in IF_CHECKED or stage.status != "not checked"
    )
    return {name: stages[name] for name in sorted(shown, key=_stage_rank)}


def stages_of_run(results: Sequence[Result]) -> dict[str, StageSummary]:
    """The stages over a whole run, counted in checks."""
    each = [stages_of(result) for result in results]
    totals = {}
    for stage in sorted(dict.fromkeys(name for stages in each for name in stages), key=_stage_rank):
        statuses = [stages[stage].status for stages in each if stage in stages]
        same, differing = statuses.count("same"), statuses.count("differs")
        totals[stage] = StageSummary(
            "differs" if differing else "same" if same else "not checked", same + differing, differing
        )
    return totals


def setup_rows(result: Result) -> list[tuple[str, str, str]]:
    """Each fact's name, and its value for the reference and for the candidate."""
    reference, candidate = _facts(result.reference, result), _facts(result.candidate, result)
    return [(name, reference.get(name, ""), candidate.get(name, "")) for name in reference | candidate]


def _facts(setup: Setup | None, result: Result) -> dict[str, str]:
    if setup is None:
        return {}
    facts = {name: getattr(setup, name) for name in ("model", "checkpoint", "dtype", "device")}
    facts |= {f"setting {name}": value for name, value in setup.settings.items()}
    if isinstance(ends := setup.settings.get("end tokens"), list):
        texts = ((end, result.tokens.get(end) if isinstance(end, int) else None) for end in ends)
        facts["setting end tokens"] = (
            ", ".join(f"{end} {text!r}" if text else str(end) for end, text in texts) or "none"
        )
    facts |= {f"argument {name}": value for name, value in setup.arguments.items()}
    facts |= {f"package {name}": value for name, value in setup.packages.items()}
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
        for name, value in facts.items()
        if value != ""
    }


def script_data(results: Sequence[Result]) -> dict[str, Any]:
    """What the page's script draws from. A picture that several results share is kept once."""
    pictures: dict[str, int] = {}
    drawn = [_result_data(result, pictures) for result in results]
    return {"results": plain(drawn), "pictures": list(pictures)}


def _result_data(result: Result, pictures: dict[str, int]) -> dict[str, Any]:
    safe = ((key, url) for key, url in result.pictures.items() if _PICTURE.fullmatch(url))
    numbers = {key: pictures.setdefault(url, len(pictures)) for key, url in safe}
    findings = defaultdict(list)
    for finding in result.findings:
        findings[finding.case].append(finding)
    first = _leading_case(result)
    order = sorted(
        enumerate(result.cases),
        key=lambda item: (item[0] != first, _severity(item[1].verdict, item[1].stage, worst_error(item[1]))),
    )
    explanation, allowance, rollouts = (
        result.explanation,
        result.allowance,
        result.rollouts or RolloutFigures(),
    )
    spans = rollouts.error_by_position if rollouts.tokens else []
    return {
        "names": [*map(visible, side_names(result))],
        "allowed": {"mean": allowance.mean, "worst": allowance.worst} if allowance else {},
        "pools": result.pooling is not None,
        "positions": [] if result.rollouts or result.pooling else _by_position(result.cases),
        "spans": [{"error": error, "start": at * rollouts.position_step} for at, error in enumerate(spans)],
        "points": [
            {"label": visible(point.label), "error": point.error, "threshold": point.threshold}
            for point in (explanation.points if explanation else [])
        ],
        "pointers": [{"index": index, "name": name} for index, name in point_marks(explanation).items()],
        "ranked": is_ranked(result),
        "tokens": {token: visible(text) for token, text in result.tokens.items()},
        "cases": [_case_data(index, case, findings[index], numbers) for index, case in order],
    }


def _by_position(cases: Iterable[CaseResult]) -> list[dict[str, Any]]:
    """The worst error at each position over all cases, and the case that has it."""
    columns = zip_longest(*(map(_size, case.errors) for case in cases), fillvalue=-math.inf)
    return [{"error": max(column), "case": column.index(max(column))} for column in columns]


def _case_data(
    index: int, case: CaseResult, findings: list[Finding], pictures: dict[str, int]
) -> dict[str, Any]:
    worst = worst_error(case)
    detail = {
        **{
            name: None if (text := getattr(case, name)) is None else visible(text)
            for name in ("reference_text", "reference_own_text", "candidate_text", "error", "note")
        },
        "findings": [
            {
                "stage": item.stage,
                "message": visible(summary_of(item)),
                "excerpts": [[*map(visible, (name, *parts))] for name, parts in item.excerpts.items()],
                "prompts": [[*map(visible, (name, *parts))] for name, parts in item.prompts.items()],
                "causes": [*map(visible, item.causes)],
            }
            for item in findings
        ],
        "gap": next((number(item.size) for item in findings if item.code == "pixel_values"), "most"),
        "views": {name: pictures[key] for name, key in case.pixel_views.items() if key in pictures},
        "ids": case.token_ids,
        "errors": case.errors,
        "reference": case.reference_top,
        "candidate": case.candidate_top,
    }
    return {
        "index": index,
        "name": visible(case.name or f"case {index}"),
        "verdict": case.verdict,
        "stage": case.stage,
        "prompt": visible(case.prompt),
        "images": [visible(name) for name in case.images],
        "factor": case.size_factor,
        "thumbnails": [pictures[key] for key in case.thumbnails if key in pictures],
        "compared": worst >= 0,
        "worst": worst,
        "at": worst_position(case),
        "mean": case.mean_error,
        # The bulk of a report. The browser unpacks it only for a case that is opened.
        "detail": base64.b64encode(
            zlib.compress(json.dumps(plain(detail), separators=(",", ":")).encode())
        ).decode(),
    }


def reduction(reduced: Reduced) -> list[str]:
    return [extent(reduced), f"Script: {offered(reduced)}"]
