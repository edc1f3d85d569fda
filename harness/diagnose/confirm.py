"""Puts a suspect place to the test, and says what the test showed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from harness.compare.values import measure
from harness.core.capture import Capture, Step
from harness.core.errors import EngineError
from harness.core.result import Location
from harness.diagnose.locate import (
    BLOCKS,
    Measured,
    Placement,
    describe,
    error_beside,
    errors_between,
    factor_between,
)
from harness.report.wording.explaining import said

HELPS = 0.7
HARMS = 1.5
"""Shares of the error at a later point, once the suspect point has the other side's values."""
MOST_CONVENTIONS = 3

Trial = Callable[[str, float], tuple[Capture, Capture, Capture] | None]
"""Given a point and its threshold: Transformers as it is, the side that it is held against, and Transformers
with that side's values at the point. None if that could not be run."""


@dataclass(frozen=True)
class Outcome:
    placement: Placement
    is_convention: bool = False
    """The other side's values made things worse, so the engines only divide their work differently there."""


def confirmed(search: Callable[..., Placement], trial: Trial, top_k: int) -> Placement:
    """`search` names the first suspect, given the points that have turned out to be conventions."""
    conventions: list[str] = []
    placement = search(conventions=conventions)
    while placement.location is not None:
        outcome = _confirm(placement, trial, top_k)
        if not outcome.is_convention or len(conventions) == MOST_CONVENTIONS:
            return outcome.placement
        conventions.append(placement.measured[placement.first or 0].name)
        placement = search(conventions=conventions)
    return placement


def _confirm(suspect: Placement, trial: Trial, top_k: int) -> Outcome:
    assert suspect.location is not None
    in_head = suspect.first is None
    at = len(suspect.measured) - 1 if suspect.first is None else suspect.first
    item = suspect.measured[at]
    try:
        captures = trial(item.name, item.point.threshold)
    except EngineError as error:
        return Outcome(replace(_unsure(suspect, "untested"), evidence=str(error).splitlines()[:1]))
    if captures is None or not (step := captures[2].step).substituted:
        return Outcome(_unsure(suspect, "untested"))
    plain, other, tried = captures
    before, after = (measure(c.trace.logprobs, other.trace.logprobs, top_k).mean for c in (plain, tried))
    if in_head:
        if after < HELPS * before:
            return Outcome(_unsure(suspect, "not_the_head"))
        lines = [said("in_the_head", before=before, after=after), *_weights(step)]
        return Outcome(replace(suspect, evidence=lines, causes=_causes(step)))
    later = [each for each in _later(suspect.measured, at) if each.name in tried.values]
    changes = [(m, errors_between(plain, other, m.name), errors_between(tried, other, m.name)) for m in later]
    helped = [(m.point.label, a, b) for m, a, b in changes if a > m.point.threshold and b < HELPS * a]
    if not later and after < HELPS * before:
        helped = [("logprobs", before, after)]
    is_harmed = any(b > max(HARMS * a, m.point.threshold) for m, a, b in changes)
    if (is_harmed or not helped) and (beside := _beside_blocks(later, captures)):
        helped = [beside]
    elif is_harmed:
        return Outcome(_unsure(suspect, "did_not_help"), is_convention=True)
    if not helped:
        return Outcome(_unsure(suspect, "did_not_help"))
    label, before, after = helped[0]
    location = _refined(suspect.location, step)
    lines = [said("helped", point=item.point.label, label=label, before=before, after=after)]
    factor = None if step.weights else factor_between(plain, other, item.name, item.point.threshold)
    scaled = [] if factor is None else [said("scaled", point=item.point.label, factor=factor)]
    lines += [*scaled, *_about(step), *_weights(step)]
    summary = f"The first difference is at {describe(location)}: {suspect.size}"
    placed = replace(
        suspect, summary=summary, location=location, evidence=lines, causes=scaled + _causes(step)
    )
    return Outcome(replace(placed, settings=(tried.settings, other.settings)))


def _later(measured: list[Measured], at: int) -> list[Measured]:
    """The points after this one, up to where the stream differs again in a later layer."""
    layer, found = measured[at].name.rpartition("/")[0], []
    is_stream = measured[at].name.endswith("/middle")  # The end of its layer was replaced.
    for item in measured[at + 1 :]:
        is_same_layer = item.name.rpartition("/")[0] == layer and not layer.endswith("/")
        found += [] if is_stream and is_same_layer else [item]
        if not is_same_layer and not item.name.endswith(BLOCKS) and item.point.error > item.point.threshold:
            break
    return found


def _beside_blocks(later: list[Measured], captures: tuple[Capture, ...]) -> tuple[str, float, float] | None:
    """A second fault, in a block before the stream is next seen, would hide that the first one has gone."""
    blocks = [item.name for item in takewhile(lambda item: item.name.endswith(BLOCKS), later)]
    if not 0 < len(blocks) < len(later):
        return None
    (plain, other, tried), stream = captures, later[len(blocks)]
    before, after = (error_beside(each, other, stream.name, blocks) for each in (plain, tried))
    is_gone = after <= stream.point.threshold < HELPS * before < math.inf
    return (said("beside_blocks", label=stream.point.label), before, after) if is_gone else None


def _refined(location: Location, step: Step) -> Location:
    if step.errors or step.name:
        return replace(location, block=step.block, step=step.name)
    return location if step.is_in_block or location.layer is None else replace(location, block=None)


def _about(step: Step) -> Iterator[str]:
    if any(facts["code"].endswith("swapped") for facts in step.weights):
        yield said("swap", before=step.errors[0], after=step.errors[1])
    elif step.name and step.errors:
        yield said("step", name=step.name, before=step.errors[0], after=step.errors[1])
    elif step.name:
        yield said(step.name)
    elif step.failure:
        yield said("steps_failed", words=step.failure)
    elif step.ruled_out:
        yield said("no_step", names=", ".join(step.ruled_out))
    if step.idle:
        yield said("idle_steps", names=", ".join(dict.fromkeys(step.idle)))
    if step.name and step.modules:
        yield said("step_modules", ours=step.modules[0], theirs=step.modules[1])
    if step.others:
        yield said("other_steps", names=", ".join(dict.fromkeys(step.others)))


def _weights(step: Step) -> Iterator[str]:
    return (said(**facts) for facts in step.weights)


def _causes(step: Step) -> list[str]:
    found = [said(**facts) for facts in step.weights if facts["code"] != "weight_same"]
    return found + [said("other_steps", names=", ".join(dict.fromkeys(step.others)))] * bool(step.others)


def _unsure(suspect: Placement, why: str) -> Placement:
    assert suspect.location is not None
    agreeing = suspect.measured[: suspect.first]
    ruled_out = said("ruled_out", label=agreeing[-1].point.label) if agreeing else ""
    summary = f"Unsure: the suspect was {describe(suspect.location)}. {said(why)} {ruled_out}"
    return replace(suspect, summary=summary.rstrip(), location=None)
