"""Names the known cause of a finding, where the evidence itself shows which it is."""

from __future__ import annotations

from collections.abc import Iterator

from harness.compare.adapters import got_an_adapter
from harness.core.evidence import Evidence
from harness.core.result import Remark, Result
from harness.known.entries import row_of
from harness.known.files import read_known
from harness.known.history import against
from harness.known.symptoms import leader
from harness.report.wording import sentence


def name_causes(result: Result, evidence: Evidence) -> Iterator[Remark]:
    """Set `known_cause` on each finding that has one, and give a note for each cause."""
    shipped, row = read_known("default"), row_of(result, "")
    causes = shipped.recognised(row)
    names = {cause.remark: name for name, cause in causes.items()}
    for finding in got_an_adapter(evidence, result) if "last_slot" in names else ():
        finding.remarks.append(Remark("last_slot"))
        finding.causes.append(sentence(finding.remarks[-1]))
    for finding in result.findings:
        remarks = leader(finding, result).remarks
        finding.known_cause = next((names[remark.code] for remark in remarks if remark.code in names), None)
    for name in dict.fromkeys(filter(None, (finding.known_cause for finding in result.findings))):
        yield Remark("recognised", {"name": name, "title": causes[name].title})
        if not causes[name].was_seen_with(row):
            yield Remark("unseen", {"name": name, "versions": against(row.versions)})


def suspected(result: Result) -> Iterator[Remark]:
    """Known faults of vLLM on a CPU that may end an engine, and so have no findings to be known by."""
    candidate = result.candidate
    if any("Generator does not use offset" in words for words in result.errors):
        yield Remark("seeded_split")
    drafts_on_cpu = (
        candidate
        and candidate.facts.speculates
        and (candidate.device, candidate.version) == ("cpu", "0.32.0")
    )
    if drafts_on_cpu and (
        result.stage == "sampling" or any("numel() == 0" in words for words in result.errors)
    ):
        yield Remark("drafts_lose_sampling")
