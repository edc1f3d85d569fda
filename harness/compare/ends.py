"""Names the end tokens that only one side has, under the findings that they explain."""

from __future__ import annotations

from collections.abc import Iterator

from harness.compare.settings.resolved import SETTING
from harness.core.evidence import Evidence
from harness.core.result import Finding, Remark


def end_token_remarks(finding: Finding, evidence: Evidence) -> Iterator[Remark]:
    setups = {"reference": evidence.reference, "candidate": evidence.candidate}
    ends = {side: setup.settings.get("end tokens") if setup else None for side, setup in setups.items()}
    reference, candidate = ends.values()
    if reference is None or candidate is None:
        return
    for side, own, others in (("reference", reference, candidate), ("candidate", candidate, reference)):
        for token in own:
            if token not in others and _explains(finding, side, token):
                yield Remark(f"{side}_end_token", {"token": token})
                if side == "candidate" and token in evidence.unlisted_end_tokens:
                    yield Remark("tokenizers_end_token")


def _explains(finding: Finding, side: str, token: int) -> bool:
    if finding.code == "stop":
        return bool(tuple(finding.facts[side]) == ("end token", finding.position, token))
    return finding.code == SETTING and finding.facts["name"] == "end tokens"
