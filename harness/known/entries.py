"""Differences that have been seen before. Each says whether a survey's row is the same one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from harness.core.result import Location, Result
from harness.known.history import History, against
from harness.known.survey import Row, Symptom
from harness.known.symptoms import symptoms

SAME_SIZE = 0.1
"""Checkpoints are seeded, so one fault gives one mean error. A second fault behind it changes that."""
SAME_SIZE_UNSEEN = 0.01
"""In versions where it has not been seen, the size is all that tells it from another fault at its place."""
ROUNDING = 5e-6
"""What float32 alone may add to a mean error."""
CLEAR = 3
"""Agreement shows that a difference is gone only if it was this many times the error that is left."""


@dataclass(frozen=True)
class Account:
    """A cause's section of docs/known-differences.md, as Markdown. No verdict depends on it."""

    section: str
    """The heading that it stands under."""
    what: str
    types: str = ""
    """Which models have it, and what shows it. By default that is told from the cause's rows."""
    published: str = ""
    """Whether published checkpoints have it."""
    check: str = ""
    """What was done to confirm the cause."""
    accepted: str = ""
    """Any limit on what `--known default` accepts."""


@dataclass(frozen=True)
class Cause:
    title: str
    side: str = ""
    """Whose it is: `vllm`, `transformers`, `chosen` or `not found`."""
    needs: dict[str, Any] | None = None
    """What a real checkpoint's config must have for it to apply, or None if that is not known."""
    beyond: str | None = None
    """A key of the config. It shows only in a text of more tokens than that."""
    cases: list[str] = field(default_factory=list)
    """The names of cases of the `edge` suite that show it, if a few short prompts or photos do not."""
    in_any_case: bool = False
    """Once one text is longer than `beyond`, short ones show it too, since the engine's context decides."""
    unloaded: str | None = None
    """What vLLM reads and never loads: a name in `supply` of engines/hf/worker/tiny.py. The error is then
    another in each run, so an entry is known by its `control`."""
    remark: str | None = None
    """For a cause that has no rows: the code of the remark that a finding gets if its evidence shows it."""
    versions: dict[str, str] = field(default_factory=dict)
    device: Literal["cpu", "gpu"] | None = None
    history: History = field(default_factory=History)
    """These three are for a cause with a `remark`, and are as in an entry."""
    account: Account | None = None

    def applies_to(self, row: Row) -> bool:
        return self.device in (None, row.device) and not self.history.objection(self.versions, _as_local(row))

    def was_seen_with(self, row: Row) -> bool:
        return self.history.has_seen(self.versions, _as_local(row))


@dataclass
class Entry(Row):
    """A row that is listed. Its `versions` are those in which its figures were taken."""

    history: History = field(default_factory=History)

    def was_seen_with(self, row: Row) -> bool:
        return self.history.has_seen(self.versions, row)

    def would_show_in(self, agreeing: Row) -> bool:
        """In 16 bits, a small difference is lost in the rounding."""
        return (self.mean_error or math.inf) > CLEAR * (agreeing.mean_error or 0)

    def objection(self, row: Row) -> str | None:
        """Why a survey's row of its type is not this difference, as the end of "It is listed, but"."""
        slack = SAME_SIZE if self.was_seen_with(row) else SAME_SIZE_UNSEEN
        return next(_mismatches(self, row, slack), None) or self.history.objection(self.versions, row)


@dataclass(frozen=True)
class Known:
    architectures: list[Entry]
    causes: dict[str, Cause] = field(default_factory=dict)
    format: Literal[2] = 2
    unlisted: dict[str, Cause] = field(default_factory=dict)
    """Causes that neither a row nor a remark shows. They are described, and never accepted."""

    def mark(self, row: Row) -> Row:
        """The row with its `status`, and with what is known about it."""
        listed = [
            entry
            for entry in self.architectures
            if (entry.model_type, entry.variant) == (row.model_type, row.variant)
            and entry.verdict != "equivalent"
            and entry.status != "left out"
            and not (row.dtype == "bfloat16" and "requires BF16" in (entry.reason or ""))
            and (None in (entry.device, row.device) or entry.device == row.device)
        ]
        if row.status == "left out":
            return row
        if row.verdict == "equivalent":
            is_news = any(entry.would_show_in(row) and not entry.history.end(row) for entry in listed)
            return replace(row, status="fixed" if is_news else "agrees", cause=None, remark=None)
        names = {symptom.cause for symptom in row.findings or ()}
        if row.verdict == "different" and names and names <= self.recognised(row).keys():
            name = min(filter(None, names))
            return self._as_known(row, name, self.causes[name].was_seen_with(row))
        for entry in listed:
            if not entry.objection(row):
                return self._as_known(row, entry.cause, entry.was_seen_with(row))
        # The entry that fits but for its versions has the most to say.
        closest = min(listed, key=lambda entry: any(_mismatches(entry, row, SAME_SIZE)), default=None)
        remark = f"It is listed, but {closest.objection(row)}." if closest else None
        return replace(row, status="new", cause=None, remark=remark)

    def _as_known(self, row: Row, name: str | None, was_seen: bool) -> Row:
        title = self.causes.get(name or "", Cause("")).title
        words = [title, "" if was_seen else f"It had not been seen with {against(row.versions)}."]
        return replace(row, status="known", cause=name, remark=". ".join(filter(None, words)) or None)

    def recognised(self, row: Row) -> dict[str, Cause]:
        """The causes that a finding's own evidence shows, in any model, on the row's engines."""
        return {name: cause for name, cause in self.causes.items() if cause.remark and cause.applies_to(row)}

    def unloaded(self, row: Row) -> str | None:
        """What the `control` of a row of this type and variant must supply, if it needs one."""
        names = [entry.cause for entry in self.architectures if entry.name == row.name and entry.control]
        return next((cause.unloaded for name, cause in self.causes.items() if name in names), None)


def row_of(result: Result, model_type: str) -> Row:
    candidate, sides = result.candidate, {"candidate": result.candidate, "reference": result.reference}
    first = next((finding for finding in result.findings if finding.stage == result.stage), None)
    reason = next(iter([*result.errors, *([first.message] if first else [])]), "")
    mean = result.figures.mean if result.figures else math.nan
    return Row(
        model_type,
        verdict=result.verdict,
        stage=result.stage,
        location=result.location,
        reason=reason.partition("\nThe end of its log")[0] or None,
        mean_error=mean if math.isfinite(mean) else None,
        findings=symptoms(result),
        dtype=result.dtype,
        implementation=candidate.facts.implementation if candidate else None,
        device=None if candidate is None else "cpu" if candidate.device == "cpu" else "gpu",
        versions={role: f"{setup.engine} {setup.version}" for role, setup in sides.items() if setup},
    )


def _mismatches(entry: Row, row: Row, slack: float) -> Iterator[str]:
    if (entry.verdict, entry.stage) != (row.verdict, row.stage):
        yield f"as {entry.verdict}" + (f" at stage {entry.stage}" if entry.stage else "")
    if not has_reason(entry, row):
        yield "with another error"
    # What unwritten memory holds decides where it shows, so a control stands for the place and the size.
    control = entry.control if entry.control and entry.control.verdict != "error" else None
    if not control and not is_same_place(entry.location, row.location):
        yield "at another place"
    for symptom in row.findings or ():
        if not _lists(entry, symptom, row, slack):
            yield f"without this row's `{symptom.code}` at stage {symptom.stage}"
    is_measured = row.stage == "model" or any(found.stage == "model" for found in row.findings or ())
    if control and row.control:
        yield from (f"its control is listed {why}" for why in _mismatches(control, row.control, slack))
    elif control:
        yield "with a control, which this row lacks"
    elif is_measured and not _is_same_size(entry.mean_error, row.mean_error, slack):
        mean = entry.mean_error
        yield "with no `mean_error`" if mean is None else f"with a mean error of {mean:.3g}"


def _lists(entry: Row, symptom: Symptom, row: Row, slack: float) -> bool:
    if entry.findings is None:
        # Only the first finding was kept, as the reason.
        alike = [other for other in row.findings or () if other.stage == symptom.stage]
        is_first = len(alike) == 1 and (entry.reason or "") in (row.reason or "")
        return entry.implies(symptom) and (symptom.stage == "model" or is_first)
    return any(
        (listed.stage, listed.code, listed.digest) == (symptom.stage, symptom.code, symptom.digest)
        and (symptom.stage == "model" or _is_same_size(listed.size, symptom.size, slack))
        for listed in entry.findings
    )


def _is_same_size(listed: float | None, found: float | None, slack: float) -> bool:
    """None is for what is not finite, or has no size."""
    if listed is None or found is None:
        return listed == found
    return math.isclose(listed, found, rel_tol=slack, abs_tol=min(ROUNDING, SAME_SIZE * abs(listed)))


def is_same_place(listed: Location | None, found: Location | None) -> bool:
    """The step counts only if both name one."""
    if listed and found and not (listed.step and found.step):
        return replace(listed, step=None) == replace(found, step=None)
    return listed == found


def has_reason(entry: Row, row: Row) -> bool:
    return entry.verdict != "error" or (entry.reason or "") in (row.reason or "")


def _as_local(row: Row) -> Row:
    versions = {role: name.replace("vllm server ", "vllm ") for role, name in row.versions.items()}
    return replace(row, versions=versions)
