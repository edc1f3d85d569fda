"""`--known` for a check: which of its findings a file lists, and whether that leaves it a pass."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from harness.checking.judge import shortfall_of
from harness.compare.blocks.verdict import BLOCK
from harness.core.errors import InputError
from harness.core.evidence import Evidence
from harness.core.result import CaseResult, Finding, Remark, Result
from harness.core.trace import common_length
from harness.kinds.registry import METHODS
from harness.known.entries import SAME_SIZE, Cause, Entry, Known, row_of
from harness.known.files import read_known
from harness.known.fitting import Scene, fitting_entries
from harness.known.history import against
from harness.known.symptoms import content, kind, leader
from harness.report.stored import load_results, read_json
from harness.report.wording import in_words, sentence, side_names

SURVEY_SLACK = 1.5
"""A survey ran other cases, so one fault's mean error may be this many times larger or smaller there."""
REMEDY = "Give --known the --json of an earlier check, pytest run or survey, or `default`."


@dataclass(frozen=True)
class Listing:
    """What a `--known` file holds: the results of earlier checks, or a survey's rows."""

    results: list[Result] = field(default_factory=list)
    survey: Known = field(default_factory=lambda: Known([]))

    def mark(self, result: Result, scene: Scene) -> None:
        """Set `known` on each finding."""
        earlier = [old for old in self.results if old.verdict == "different" and _same_model(old, result)]
        leaders = [finding for finding in result.findings if leader(finding, result) is finding]
        row = row_of(result, "")
        for finding in leaders:
            is_named = finding.known_cause in self.survey.recognised(row) and _has_control(
                finding, result, scene
            )
            finding.known = is_named or any(_is_repeated(finding, result, old) for old in earlier)
        rest = [finding for finding in leaders if not finding.known]
        for entry, cause in fitting_entries(self.survey, result, scene) if scene.is_as_surveyed else ():
            for finding in _covered(entry, cause, rest, result, scene):
                finding.known = True
                facts = {"name": entry.cause or entry.name, "versions": against(row.versions)}
                if (
                    not entry.was_seen_with(row)
                    and (note := sentence(Remark("unseen", facts))) not in result.notes
                ):
                    result.notes.append(note)
        for finding in result.findings:
            finding.known = leader(finding, result).known and not _fails_gate(finding, result)

    def needs_location(self, result: Result, scene: Scene) -> bool:
        """Whether a row of the survey would fit, if the difference were found at that row's place."""
        fitting = fitting_entries(self.survey, result, scene) if scene.is_as_surveyed else ()
        differs = any(finding.stage == "model" and not finding.known_cause for finding in result.findings)
        return differs and any(entry.location for entry, _ in fitting)


def read_listing(given: str | Path | None) -> Listing:
    if given is None or given == "default":
        return Listing(survey=read_known(given))
    path = Path(given).expanduser()
    data = read_json(path, REMEDY)
    if isinstance(data, dict) and "architectures" in data:
        return Listing(survey=read_known(path))
    try:
        return Listing(load_results(path))
    except InputError as error:
        raise InputError(f"{error} {REMEDY}") from None


def settle(result: Result, evidence: Evidence) -> None:
    """Let a result whose findings are all known pass, if it would have earned a pass without them."""
    if new := [finding for finding in result.findings if not finding.known]:
        facts = {"count": len(new), "total": len(result.findings)}
        code = "gate_not_listed" if any(_fails_gate(finding, result) for finding in new) else "not_listed"
        result.notes.append(sentence(Remark(code, facts)))
    elif objection := next(_objections(result, evidence), None):
        result.verdict = "error"
        result.errors.append(sentence(Remark("known_but_unearned", {"why": objection})))
    else:
        result.nothing_new = bool(result.findings)


def _objections(result: Result, evidence: Evidence) -> Iterator[str]:
    """The judge asks no guard once something differs, so a fault could hide behind a known difference."""
    method = METHODS[evidence.terms.method]
    if result.figures and result.stages["model"].status == "not checked":
        yield sentence(Remark("model_unjudged"))
    observed = {seen.job.index: seen for seen in evidence.observations}
    errors = {index: found for index, seen in observed.items() if (found := method.measure(seen))}
    if shortfall := shortfall_of(replace(result, stage=None), evidence, observed, errors):
        yield sentence(shortfall)
    moved = {
        evidence.jobs[f.case].index for f in result.findings if f.stage == "model" and f.case is not None
    }
    draws = method.over_run([seen for seen in evidence.observations if seen.job.index not in moved])
    if draws and not any(finding.code == draws.code for finding in result.findings):
        yield in_words(draws, result.tokens, side_names(result)).message


def _fails_gate(finding: Finding, result: Result) -> bool:
    """A gate already states how much is accepted."""
    return (
        bool(result.gates) and finding.case is None and finding.stage == "model" and finding.size is not None
    )


def _has_control(finding: Finding, result: Result, scene: Scene) -> bool:
    """A named cause has no fixed size. So a like case must be free of it, for another fault to show in."""
    affected = {other.case for other in result.findings if other.known_cause}
    if finding.stage == "model" and result.blocks and not affected.issuperset(result.blocks.differing_cases):
        return False
    return finding.stage != "model" or any(
        case.mean_error is not None and (number in scene.videos) == (finding.case in scene.videos)
        for number, case in enumerate(result.cases)
        if number not in affected
    )


def _same_model(old: Result, new: Result) -> bool:
    """By its name, or by its files, since a folder may lie elsewhere in each run."""
    files = [result.reference.checkpoint if result.reference else "" for result in (old, new)]
    return old.model == new.model or files[0] == files[1] != ""


def _is_repeated(finding: Finding, result: Result, old: Result) -> bool:
    """Whether the earlier result has the same difference in the same case."""
    case = _case_of(finding, result)
    if finding.stage == "model" and old.blocks and not _differing_blocks(result) <= _differing_blocks(old):
        return False  # A second fault may be far too small for the logprobs to show.
    for listed in old.findings:
        before = _case_of(listed, old)
        if (listed.stage, _name(before)) != (finding.stage, _name(case)):
            continue
        # The first release stored no codes.
        if listed.code not in ("", finding.code) or not _same_size(finding, listed):
            continue
        if not (case and before):
            return True
        if finding.stage == "text" and case.candidate_text != before.candidate_text:
            continue  # The finding quotes only the first place at which the texts part.
        if finding.stage != "model" or _same_errors(case, before, result):
            return True
    return False


def _differing_blocks(result: Result) -> set[tuple[object, ...]]:
    places = (row.location for row in (result.blocks.table if result.blocks else ()) if row.differs)
    return {(place.part, place.layer, place.block) for place in places if place}


def _case_of(finding: Finding, result: Result) -> CaseResult | None:
    number = finding.case
    return result.cases[number] if number is not None and 0 <= number < len(result.cases) else None


def _name(case: CaseResult | None) -> tuple[str, str] | None:
    return (case.name, case.prompt) if case else None


def _same_size(finding: Finding, listed: Finding) -> bool:
    if finding.size is None or not math.isfinite(finding.size):  # Either is stored as null.
        return listed.size is None and content(finding) == content(listed)
    if listed.size is None:
        return False
    rounding = finding.allowance if finding.allowance and math.isfinite(finding.allowance) else 0.0
    return math.isclose(finding.size, listed.size, rel_tol=SAME_SIZE, abs_tol=rounding)


def _same_errors(case: CaseResult, before: CaseResult, result: Result) -> bool:
    """Position by position, which shows a second fault that is far smaller than the known one."""
    if case.mean_error is None or before.mean_error is None or result.allowance is None:
        return before.mean_error is None and not math.isfinite(case.mean_error or math.nan)
    allowance, shared = result.allowance, min(len(case.errors), len(before.errors))
    if not math.isclose(case.mean_error, before.mean_error, rel_tol=SAME_SIZE, abs_tol=allowance.noise or 0):
        return False
    if case.token_ids != before.token_ids:
        shared = min(shared, common_length(case.token_ids, before.token_ids))
    return not shared or not np.abs(case.errors[:shared] - before.errors[:shared]).mean() > allowance.worst


def _covered(
    entry: Entry, cause: Cause, findings: Sequence[Finding], result: Result, scene: Scene
) -> list[Finding]:
    """Those that a survey's row accounts for. Its checkpoint and cases were others, so sizes are rough."""
    if entry.control or not entry.mean_error:
        return []  # It has no size to hold them to.
    row = row_of(result, entry.model_type)
    is_seen = entry.was_seen_with(row)
    where, places = entry.location, {(part, block) for part, _, block in _differing_blocks(result)}
    if not all(where and part == where.part and where.block in (None, block) for part, block in places):
        return []
    if blocks := [finding for finding in findings if finding.code == BLOCK]:
        # A row that is too small for 16 bits to show end to end may still show in blocks of its own kind.
        return blocks if is_seen and result.allowance and entry.mean_error < result.allowance.mean else []
    limit = -math.inf if cause.in_any_case else scene.limit(cause)
    cases = {
        number: case
        for number, case in enumerate(result.cases)
        if (case.images or entry.kind != "vision") and scene.lengths.get(number, 0) > limit
    }
    listed = entry.findings or [symptom for symptom in row.findings or () if entry.implies(symptom)]
    kinds = {(symptom.stage, symptom.code) for symptom in listed if symptom.stage == "model"}
    found = [f for f in findings if f.case in cases and (f.stage, kind(f)) in kinds]
    if not found or not all(math.isfinite(f.size or math.nan) for f in found):
        return []
    ratio = np.mean([cases[f.case or 0].mean_error or 0.0 for f in found]) / entry.mean_error
    signs = [bool(entry.location and result.location), ratio >= 1 / SURVEY_SLACK]
    # In other versions a new fault may have taken its place, so both signs are needed there.
    return found if ratio <= SURVEY_SLACK and (any(signs) if is_seen else all(signs)) else []
