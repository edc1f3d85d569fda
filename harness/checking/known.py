"""Differences that have been seen before. A file of them has the form of a survey's JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version
from pydantic import TypeAdapter, ValidationError

from harness.core.checkpoint import Checkpoint
from harness.core.errors import InputError
from harness.core.result import Location, Remark, Result
from harness.core.survey import Row

SHIPPED = Path(__file__).with_name("known.json")
SAME_SIZE = 0.1
"""Checkpoints are seeded, so one fault gives one mean error. A second fault behind it changes that."""
REMEDY = "Give a file from `vllm-parity survey --json FILE`, or `default` for the one that we ship."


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


@dataclass(frozen=True)
class Known:
    architectures: list[Row]
    causes: dict[str, Cause] = field(default_factory=dict)
    format: Literal[1] = 1

    def mark(self, row: Row) -> Row:
        """The row with its `status`, and with what is known about it."""
        listed = [
            entry
            for entry in self.architectures
            if (entry.model_type, entry.variant) == (row.model_type, row.variant)
            and entry.verdict != "equivalent"
            and entry.status != "left out"
            and (None in (entry.device, row.device) or entry.device == row.device)
        ]
        if row.status == "left out":
            return row
        if row.verdict == "equivalent":
            return replace(row, status="fixed" if listed else "agrees", cause=None, remark=None)
        objections = [next(_mismatches(entry, row), None) for entry in listed]
        if None not in objections:
            remark = f"It is listed, but {objections[0]}." if listed else None
            return replace(row, status="new", cause=None, remark=remark)
        name = listed[objections.index(None)].cause
        cause = self.causes.get(name or "")
        return replace(row, status="known", cause=name, remark=cause.title if cause else None)

    def remarks(self, result: Result, checkpoint: Checkpoint, longest: int) -> Iterator[Remark]:
        """For a check of a user's own model: the known causes that fit it. None changes its verdict.

        `longest` is the most tokens in a case, with its output.
        """
        row, config, types = row_of(result, ""), checkpoint.text_config, _types(checkpoint)
        fitting = (
            entry.cause
            for entry in self.architectures
            if entry.model_type in types
            and (entry.verdict, entry.stage) == (row.verdict, row.stage)
            and entry.device in (None, row.device)
            and entry.implementation in (None, row.implementation)
            and (entry.kind != "vision" or any(case.images for case in result.cases))
            and _has_versions(entry, row)
            and _has_reason(entry, row)
            and _may_be_same_place(entry, row)
        )
        for name in dict.fromkeys(fitting):
            cause = self.causes.get(name or "")
            if not cause or cause.needs is None or not _meets(config, cause.needs):
                continue
            if not cause.beyond or any(
                longest > limit for limit in filter(None, _values(config, cause.beyond))
            ):
                yield Remark("known", {"title": cause.title, "name": name})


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


@cache
def read_known(given: str | None) -> Known:
    """`given` is a path, `default`, or None for nothing known."""
    if given is None:
        return Known([])
    path = SHIPPED if given == "default" else Path(given).expanduser()
    try:
        known = TypeAdapter(Known).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {REMEDY}") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "its content"
        raise InputError(
            f"{path} is not a list of known differences: {place}: {first['msg']}. {REMEDY}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). {REMEDY}") from None
    for entry in known.architectures:
        if entry.verdict != "equivalent" and entry.status != "left out" and (lack := _lack(entry)):
            raise InputError(
                f"In {path}, {entry.name} needs {lack}, or it could cover another fault. {REMEDY}"
            )
    return known


def row_of(result: Result, model_type: str) -> Row:
    theirs, sides = result.candidate, {"candidate": result.candidate, "reference": result.reference}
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
        implementation=theirs.settings.get("implementation") if theirs else None,
        device=None if theirs is None else "cpu" if theirs.device == "cpu" else "gpu",
        versions={role: f"{setup.engine} {setup.version}" for role, setup in sides.items() if setup},
    )


def _lack(entry: Row) -> str | None:
    if entry.verdict == "different" and entry.stage is None:
        return "a `stage`"
    if entry.verdict == "error" and not (entry.reason or "").strip():
        return "a `reason`, which may be a part of the message"
    if set(entry.versions) != {"candidate", "reference"} or None in map(_range, entry.versions.values()):
        return '`versions`, such as {"candidate": "vllm 0.32.0", "reference": "transformers >=5.19,<6"}'
    return None


def _mismatches(entry: Row, row: Row) -> Iterator[str]:
    if (entry.verdict, entry.stage) != (row.verdict, row.stage):
        yield f"as {entry.verdict}" + (f" at stage {entry.stage}" if entry.stage else "")
    if not _has_reason(entry, row):
        yield "with another error"
    if not _is_same_place(entry.location, row.location):
        yield "at another place"
    size = entry.mean_error if entry.stage == "model" else None
    if size is not None and not math.isclose(size, row.mean_error or 0, rel_tol=SAME_SIZE):
        yield f"with a mean error of {size:.2g}"
    if not _has_versions(entry, row):
        yield f"for {' against '.join(entry.versions.values())}"


def _is_same_place(ours: Location | None, theirs: Location | None) -> bool:
    """The step counts only if both name one."""
    if ours and theirs and not (ours.step and theirs.step):
        return replace(ours, step=None) == replace(theirs, step=None)
    return ours == theirs


def _has_reason(entry: Row, row: Row) -> bool:
    return entry.verdict != "error" or (entry.reason or "") in (row.reason or "")


def _may_be_same_place(entry: Row, row: Row) -> bool:
    """A real model has other layers than its tiny one, and without --explain it has no location."""
    ours, theirs = entry.location, row.location
    return not (ours and theirs) or (ours.part, ours.block) == (theirs.part, theirs.block)


def _has_versions(entry: Row, row: Row) -> bool:
    for role, listed in entry.versions.items():
        engine, _, version = row.versions.get(role, "").partition(" ")
        try:
            is_within = (_range(listed) or SpecifierSet()).contains(Version(version), prereleases=True)
        except InvalidVersion:
            return False
        if not is_within or engine != listed.split()[0]:
            return False
    return True


def _range(listed: str) -> SpecifierSet | None:
    """From an engine's name followed by a version or a range. None if it is neither."""
    text = listed.partition(" ")[2].strip()
    try:
        return SpecifierSet(f"=={text}" if text[:1].isdigit() else text) or None
    except InvalidSpecifier:
        return None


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
