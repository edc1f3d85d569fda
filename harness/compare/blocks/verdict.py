"""From the spans of a run to its result's blocks, finding and place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from harness.compare.blocks.rule import Excess, Tested, tested
from harness.compare.guards import ROUTED_CODES
from harness.compare.judgement import Judgement
from harness.compare.values import Errors
from harness.core.blocks import Span
from harness.core.evidence import Evidence
from harness.core.result import IN_PROMPT, Block, Blocks, Finding, Location, Remark

BLOCK = "block"
UNROUTED_SHARE = 0.75
UNROUTED_FACTOR = 2.0
"""A case with unknown routes agrees if this share of its positions is within twice the mean allowed."""


def judge_blocks(judgement: Judgement, evidence: Evidence) -> None:
    """Adds the result's blocks and their first difference."""
    result, terms, found = judgement.result, evidence.terms, evidence.blocks
    if found is None:
        return
    fine = [one for one in tested(found.spans, terms) if one.span.is_fine]
    fine = [one for one in fine if one.errors.is_measured or not terms.judges_blocks]
    if not fine:
        if terms.judges_blocks and result.figures:
            facts = {"why": Remark(found.unseen or "blocks_unmatched", {"words": found.words})}
            judgement.notes.append(Remark("no_blocks", {**facts, "detectable": result.figures.detectable}))
        return
    differing = [one for one in fine if one.differs and terms.judges_blocks]
    result.blocks = _summary(fine, differing, evidence)
    if differing:
        result.location, judgement.block_finding = _location(differing[0]), _finding(differing, evidence)
    elif terms.judges_blocks and terms.has_experts and _has_all_routes(found.spans):
        result.blocks.routes_matched = not any(place.part == "decoder" for place in result.blocks.unseen)


def _summary(fine: Sequence[Tested], differing: Sequence[Tested], evidence: Evidence) -> Blocks:
    assert evidence.blocks
    seen = {block for one in fine for block in one.span.blocks}
    named = [*(block for span in evidence.blocks.spans for block in span.blocks), *evidence.blocks.left_over]
    unseen = [_place(block) for block in dict.fromkeys(named) if block not in seen]
    unseen += [] if "head//" in named else [Location("head")]
    in_layers = (one.span.columns for one in fine if one.span.end.startswith(("decoder", "encoder")))
    widest = max(in_layers, key=_rows, default={})
    touched = {case for one in differing for case in _cases_touched(one)}
    return Blocks(
        judged=len(seen) * evidence.terms.judges_blocks,
        differing=len({block for one in differing for block in one.span.blocks}),
        differing_cases=[at for at, job in enumerate(evidence.jobs) if job.index in touched],
        cases=len({case for one in fine for case in one.span.columns["case"].tolist()}),
        tokens=_rows(widest),
        decode_steps=int(np.count_nonzero(widest.get("decode", 0))),
        unseen=[place for at, place in enumerate(unseen) if place not in unseen[:at]],
        on_eager_twin=evidence.blocks.on_eager_twin,
        table=[
            Block(_location(one), *_shares(one), any(one is other for other in differing)) for one in fine
        ],
    )


def _cases_touched(one: Tested) -> set[int]:
    """Those that differ by themselves, or else all of them."""
    own = {test.facts["case"] for test in one.tests if test.severity > 1 and "case" in test.facts}
    return own or set(one.span.columns["case"].tolist())


def _shares(one: Tested) -> tuple[float, float | None]:
    error, noise = one.errors.shares
    return error, noise if one.errors.is_measured else None


def _rows(columns: Mapping[str, np.ndarray]) -> int:
    return len(columns.get("error", ()))


def _place(block: str) -> Location:
    part, layer, kind = block.split("/")
    return (
        Location(part, int(layer), None if kind == "layer" else kind) if layer.isdigit() else Location(part)
    )


def _location(one: Tested) -> Location:
    """Of blocks that run side by side, one is named only if its output alone explains the error."""
    place, *others = map(_place, one.span.blocks)
    cause = one.cause.test if one.differs else None
    if others:
        kinds = [place.block, *(other.block for other in others)]
        shown_by = {"sharpness": "attention", "gelu": "mlp", "quick_gelu": "mlp", "tie": "mlp"}
        block = shown_by.get(cause or "", cause)
        place = Location(place.part, place.layer, block if block in kinds else None)
    return Location(place.part, place.layer, place.block, "router") if cause == "tie" else place


def _finding(differing: Sequence[Tested], evidence: Evidence) -> Finding:
    first, names = differing[0], {job.index: job.name for job in evidence.jobs}
    cause = first.cause
    facts = {"place": _location(first), "error": first.errors.shares[0], "noise": first.errors.shares[1]}
    remarks = list(_remarks(cause, names))
    remarks += [Remark("requantised")] * evidence.terms.requantised
    if len(differing) > 1:
        remarks.append(Remark("more_blocks", {"count": len(differing) - 1, "next": _location(differing[1])}))
    return Finding(
        "model", size=abs(cause.size), allowance=cause.allowed, code=BLOCK, facts=facts, remarks=remarks
    )


def _remarks(cause: Excess, names: Mapping[int, str]) -> Iterator[Remark]:
    facts = {**cause.facts, "value": cause.size, "factor": 1 + cause.size, "allowed": cause.allowed}
    facts["name"] = names.get(facts.get("case", -1))
    is_a_block = cause.test in ("attention", "mlp", "mixer")
    yield Remark("block_scale" if is_a_block else f"block_{cause.test}", facts)
    if group := facts.get("group"):
        yield Remark(f"block_in_{group}", facts)


def _has_all_routes(spans: Sequence[Span]) -> bool:
    routed = [span for span in spans if span.routes]
    return any(span.is_fine and "tie" in span.columns for span in routed) and all(
        span.routes == "seen" for span in routed
    )


def excuse_routing(
    judgement: Judgement, evidence: Evidence, errors: Mapping[int, Errors], in_prompts: bool = False
) -> None:
    """If the blocks agree and route only on near ties, a case's larger errors may come from those."""
    result, excused = judgement.result, []
    allowance = result.prompt_allowance if in_prompts else result.allowance
    if not (evidence.blocks and result.blocks and result.blocks.routes_matched and allowance):
        return
    for finding in result.findings:
        is_routed = finding.code in ROUTED_CODES and (finding.code == IN_PROMPT) == in_prompts
        if is_routed and finding.case is not None and np.isfinite(finding.size or 0):
            index = evidence.jobs[finding.case].index
            is_retraced = index in evidence.blocks.retraced and not in_prompts
            allowed = UNROUTED_FACTOR * allowance.mean
            if is_retraced or np.quantile(errors[index].means, UNROUTED_SHARE) <= allowed:
                excused.append((finding, is_retraced))
    if excused:
        judgement.drop([finding for finding, _ in excused])
        for code, wanted in (("routes_retraced", True), ("routes_assumed", False)):
            if some := [finding for finding, is_retraced in excused if is_retraced is wanted]:
                facts = {"count": len({f.case for f in some}), "worst": max(f.size or 0 for f in some)}
                judgement.notes.append(Remark(code, facts))
