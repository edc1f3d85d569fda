"""Which frames each side took of a video and at what times, and whether the video mattered at all."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from harness.core.evidence import Observation, Pair
from harness.core.result import STAGES, Finding, Remark, Stage
from harness.core.trace import Picked, common_length

RATE_SLACK = 1e-3
"""In proportion. Containers round their times."""
STEP_SLACK = 2.0**-7
"""vLLM holds a step in the model's dtype."""


def with_frames(found: dict[Stage, Finding | None], pair: Pair) -> dict[Stage, Finding | None]:
    """A case's findings, with any difference in sampling as that of the `pixels` stage."""
    earliest = next((stage for stage in STAGES[:3] if found.get(stage)), None)
    for number, ours, theirs in _videos(pair):
        facts = {"video": number, "reference": ours, "candidate": theirs}
        # If its loader took every frame, vLLM's processor may still have picked among them.
        is_sure = not theirs.get("may_resample") or earliest in ("prompt", "pixels")
        if is_sure and (parting := first_difference(ours, theirs)):
            facts["parting"] = parting
            causes = [Remark("frame_count", facts)] if ours["total"] != theirs["total"] else []
            causes += [Remark("resampled")] if theirs.get("may_resample") else []
            causes += [Remark("loader_untold")] if ours.get("asked") else []
            finding = Finding("pixels", code="frames", facts=facts, remarks=[*causes, Remark("same_frames")])
            return _noted({**found, "pixels": finding}, "prompt", Remark("other_frames", facts))
        if _apart(ours, theirs, "step", STEP_SLACK):
            found = {
                **found,
                "pixels": found.get("pixels") or Finding("pixels", code="frame_step", facts=facts),
            }
            earliest = "prompt" if earliest == "prompt" else "pixels"
        if ours.get("overlaps_text") != theirs.get("overlaps_text"):
            found = _noted(found, "model", Remark("video_overlaps_text"))
        if not earliest or not ("indices" in ours or "indices" in theirs):
            continue
        if "indices" not in ours or "indices" not in theirs:
            side = "reference" if "indices" in ours else "candidate"
            found = _noted(found, earliest, Remark("frames_unseen", {"side": side, "taken": facts[side]}))
        elif _apart(ours, theirs, "fps", RATE_SLACK):
            found = _noted(found, earliest, Remark("other_times", facts))
        elif (first := found[earliest]) and first.code == "pixel_values":
            found = _noted(found, earliest, Remark("decoders", facts))
    return found


def first_difference(ours: Picked, theirs: Picked) -> tuple[int, int] | None:
    """The first frames that are not the same, where a side that has run out stays on its last."""
    one, other = ours.get("indices"), theirs.get("indices")
    if not one or not other or one == other:
        return None
    at = common_length(one, other)
    return one[min(at, len(one) - 1)], other[min(at, len(other) - 1)]


def frames_taken(pair: Pair) -> Remark | None:
    """For a case whose first file both sides sampled alike."""
    for _, ours, theirs in _videos(pair):
        if "indices" in ours and ours["indices"] == theirs.get("indices"):
            return Remark("frames_taken", {"taken": ours})
    return None


def frame_notes(observations: Sequence[Observation]) -> Iterator[Remark]:
    """What the sides do differently, or might, beyond what was compared. Each is said once."""
    notes: dict[str, Remark] = {}
    for seen in observations:
        for number, ours, theirs in _videos(seen.pair):
            facts = {"name": seen.job.name, "video": number, "reference": ours, "candidate": theirs}
            for taken in (ours, theirs):
                if taken.get("told") and len(taken["indices"]) < taken["total"]:
                    notes.setdefault("told", Remark("told_frames", {**facts, "taken": taken}))
            if ("indices" in ours) != ("indices" in theirs):
                notes.setdefault("unseen", Remark("frames_not_compared"))
            elif ours.get("indices") == theirs.get("indices") and _apart(ours, theirs, "fps", RATE_SLACK):
                notes.setdefault("times", Remark("times_note", facts))
    return iter(notes.values())


def _videos(pair: Pair) -> Iterator[tuple[int, Picked, Picked]]:
    ours, theirs = pair.reference.frames or [], pair.candidate.frames or []
    for at in range(max(len(ours), len(theirs)) if pair.ran else 0):
        yield at + 1, (ours[at:] or [Picked()])[0], (theirs[at:] or [Picked()])[0]


def _apart(ours: Picked, theirs: Picked, key: Literal["fps", "step"], slack: float) -> bool:
    """False unless both sides show it."""
    return key in ours and key in theirs and not math.isclose(ours[key], theirs[key], rel_tol=slack)


def _noted(found: dict[Stage, Finding | None], stage: Stage, remark: Remark) -> dict[Stage, Finding | None]:
    finding = found.get(stage)
    return {**found, stage: replace(finding, remarks=[*finding.remarks, remark])} if finding else found
