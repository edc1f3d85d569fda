"""A survey as text, and as one HTML table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from harness.core.result import Verdict
from harness.known.survey import Row, Surveyed
from harness.report import view, wording
from harness.report.html import render_page
from harness.report.terminal import IMPLEMENTATIONS, one_line

REASON_SHOWN = 200
STATUSES = ("new", "fixed", "known", "agrees", "left out")
"""In the order of interest."""


def verdict_of(rows: Sequence[Row]) -> Verdict:
    """Of all that is not known. A survey that compared nothing has none."""
    new = {row.verdict for row in rows if row.status == "new"}
    if "different" in new:
        return "different"
    return "error" if new or all(row.verdict == "error" for row in rows) else "equivalent"


def title(rows: Sequence[Row], verdict: Verdict, known: str | None) -> str:
    if verdict == "equivalent":
        return "Nothing new" if any(row.status == "known" for row in rows) else "Equivalent"
    count = sum(row.verdict == verdict and row.status == "new" for row in rows)
    return verdict.capitalize() + (f" in {count} {'new ' * bool(known)}of {len(rows)} rows" if count else "")


def sides(rows: Sequence[Row]) -> str:
    return " against ".join(rows[0].versions.values())


def counts(rows: Sequence[Row]) -> str:
    ran = [row for row in rows if row.status != "left out"]
    verdicts, statuses = Counter(row.verdict for row in ran), Counter(row.status for row in rows)
    parts = [f"{verdicts['equivalent']} equivalent", f"{verdicts['different']} different"]
    parts.append(f"{verdicts['error']} without a verdict")
    parts += [f"{statuses[name]} {name}" for name in ("left out", "known", "fixed") if statuses[name]]
    return ", ".join(parts)


def back_end_note(rows: Sequence[Row]) -> str:
    count = sum(row.verdict == "equivalent" and row.implementation == "transformers" for row in rows)
    note = f"In {count} of the equivalent rows vLLM ran Transformers' own code, which is no second opinion."
    return note if count else ""


def place(row: Row) -> str:
    where = wording.place(row.location) if row.location else None
    return ", ".join(filter(None, [row.stage, where]))


def severity(row: Row) -> tuple[int, int]:
    return STATUSES.index(row.status or "new"), view.VERDICTS.index(row.verdict)


def as_text(rows: Sequence[Row], verdict: Verdict, known: str | None) -> str:
    lines = [f"{title(rows, verdict, known).upper()}: {sides(rows)}"]
    width = max(len(row.name) for row in rows)
    for row in sorted((row for row in rows if row.status != "left out"), key=severity):
        status = f"({row.status})" if known and row.status != "agrees" else ""
        code = IMPLEMENTATIONS.get(row.implementation or "")
        unit = "" if row.kind == "pooling" else " nats"
        size = f"mean {row.mean_error:.2g}{unit}" if row.stage == "model" and row.mean_error else ""
        facts = "; ".join(filter(None, [place(row), size, code]))
        lines.append(f"  {row.name:<{width}}  {row.verdict:<10}  {facts} {status}".rstrip())
        reason = None if row.stage == "model" else row.reason
        for detail in filter(None, [reason, row.remark]):
            lines.append(f"      {one_line(detail)[:REASON_SHOWN]}")
    for reason in dict.fromkeys(row.reason for row in rows if row.status == "left out"):
        names = [row.name for row in rows if row.status == "left out" and row.reason == reason]
        lines.append(f"  Left out: {', '.join(names)}. {one_line(reason or '')}")
    return "\n".join(filter(None, [*lines, f"{counts(rows)}.", back_end_note(rows)]))


def as_html(found: Sequence[Surveyed], verdict: Verdict, known: str | None) -> str:
    ordered = sorted(found, key=lambda one: severity(one.row))
    rows, results = [one.row for one in ordered], [one.result for one in ordered if one.result is not None]
    numbers = iter(range(len(results)))
    return render_page(
        "survey",
        results,
        entries=[(one.row, one.result, None if one.result is None else next(numbers)) for one in ordered],
        verdict=verdict,
        title=title(rows, verdict, known),
        summary=[sides(rows), counts(rows), back_end_note(rows)],
        place=place,
        implementations=IMPLEMENTATIONS,
        has_known=bool(known),
    )
