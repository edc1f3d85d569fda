"""Which known differences a check of a user's own model could be showing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.result import Remark, Result
from harness.known.entries import Cause, Entry, Known, has_reason, is_same_place, row_of
from harness.known.files import read_known
from harness.known.survey import Row


@dataclass(frozen=True)
class Scene:
    """What a result does not say about its check."""

    checkpoint: Checkpoint
    lengths: dict[int, int]
    """By case number, the tokens in its prompt and its output."""
    is_as_surveyed: bool = True
    """Both sides ran one checkpoint, and nobody changed the engine."""
    videos: frozenset[int] = frozenset()
    """The numbers of the cases that have one."""

    def limit(self, cause: Cause) -> float:
        """The length that a text must pass for the cause to show."""
        if not cause.beyond:
            return -math.inf
        return min(filter(None, _values(self.checkpoint.text_config, cause.beyond)), default=math.inf)


def fitting_entries(known: Known, result: Result, scene: Scene) -> Iterator[tuple[Entry, Cause]]:
    """For a check of a user's own model: the entries that could be its difference, with their causes."""
    row, config = row_of(result, ""), scene.checkpoint.text_config
    stages = {finding.stage for finding in result.findings} | {row.stage}
    causes = read_known("default").causes | known.causes
    for entry in known.architectures:
        # A variant is named after the key that it turns on, or in a pooling row after its task.
        needs = {entry.variant: True} if entry.variant and entry.kind != "pooling" else {}
        cause = causes.get(entry.cause or "") or Cause("", needs=needs)
        if (
            entry.model_type in _types(scene.checkpoint)
            and entry.verdict == row.verdict
            and entry.stage in (stages if row.verdict == "different" else [row.stage])
            and entry.device in (None, row.device)
            and entry.implementation in (None, row.implementation)
            and (entry.kind != "vision" or any(case.images for case in result.cases))
            and not entry.history.objection(entry.versions, row)
            and has_reason(entry, row)
            and _may_be_same_place(entry, row)
            and cause.needs is not None
            and _meets(config, cause.needs)
            and (not cause.beyond or max(scene.lengths.values(), default=0) > scene.limit(cause))
        ):
            yield entry, cause


def known_remarks(known: Known, result: Result, scene: Scene) -> Iterator[Remark]:
    """The causes that fit a check's result. None changes its verdict."""
    titles = {
        entry.cause: cause.title for entry, cause in fitting_entries(known, result, scene) if cause.title
    }
    return (Remark("known", {"title": title, "name": name}) for name, title in titles.items())


def fitting_causes(checkpoint: Checkpoint) -> list[tuple[str, Cause]]:
    """The shipped causes, by name, that its model type and config could show, whatever the versions."""
    known, types = read_known("default"), _types(checkpoint)
    names = {entry.cause for entry in known.architectures if entry.model_type in types}
    return [
        (name, cause)
        for name, cause in known.causes.items()
        if name in names and cause.needs is not None and _meets(checkpoint.text_config, cause.needs)
    ]


def _types(checkpoint: Checkpoint) -> list[Any]:
    return [config.get("model_type") for config in (checkpoint.config, checkpoint.text_config)]


def _may_be_same_place(entry: Row, row: Row) -> bool:
    """A real model has other layers than its tiny one, and without --explain it has no location."""
    listed, found = entry.location, row.location
    return not (listed and found) or is_same_place(replace(listed, layer=None), replace(found, layer=None))


def _meets(config: Mapping[str, Any], needs: Mapping[str, Any]) -> bool:
    """A need is a value, `true` for any that is on, or `{"above": N}`. Of keys joined by `|`, one will do."""

    def fits(value: Any, wanted: Any) -> bool:
        if isinstance(wanted, dict):
            return isinstance(value, int | float) and value > wanted["above"]
        return bool(value) is wanted if isinstance(wanted, bool) else value == wanted

    return all(any(fits(value, wanted) for value in _values(config, keys)) for keys, wanted in needs.items())


def _values(config: Mapping[str, Any], keys: str) -> Iterator[Any]:
    for key in keys.split("|"):
        value: Any = config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        yield value
