"""Differences that have been seen before. A file of them has the form of a survey's JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.errors import InputError
from harness.core.result import Location, Remark, Result
from harness.known.history import History, against, range_of
from harness.known.survey import Row, Symptom
from harness.known.symptoms import symptoms

SHIPPED = Path(__file__).with_name("known.json")
SAME_SIZE = 0.1
"""Checkpoints are seeded, so one fault gives one mean error. A second fault behind it changes that."""
SAME_SIZE_UNSEEN = 0.01
"""In versions where it has not been seen, the size is all that tells it from another fault at its place."""
ROUNDING = 5e-6
"""What float32 alone may add to a mean error."""
CLEAR = 3
"""Agreement shows that a difference is gone only if it was this many times the error that is left."""
REMEDY = "Give a file from `vllm-parity survey --json FILE`, or `default` for the one that we ship."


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

    def fitting(self, result: Result, scene: Scene) -> Iterator[tuple[Entry, Cause]]:
        """For a check of a user's own model: the entries that could be its difference, with their causes."""
        row, config = row_of(result, ""), scene.checkpoint.text_config
        stages = {finding.stage for finding in result.findings} | {row.stage}
        causes = read_known("default").causes | self.causes
        for entry in self.architectures:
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
                and _has_reason(entry, row)
                and _may_be_same_place(entry, row)
                and cause.needs is not None
                and _meets(config, cause.needs)
                and (not cause.beyond or max(scene.lengths.values(), default=0) > scene.limit(cause))
            ):
                yield entry, cause

    def remarks(self, result: Result, scene: Scene) -> Iterator[Remark]:
        """The causes that fit a check's result. None changes its verdict."""
        titles = {entry.cause: cause.title for entry, cause in self.fitting(result, scene) if cause.title}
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


def read_known(given: str | Path | None) -> Known:
    """`given` is a path, `default`, or None for nothing known."""
    if given is None:
        return Known([])
    return _shipped() if given == "default" else _read(Path(given).expanduser())


@cache
def _shipped() -> Known:
    return _read(SHIPPED)


def _read(path: Path) -> Known:
    try:
        known = TypeAdapter(Known).validate_python(migrated(json.loads(path.read_bytes())))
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


def migrated(data: Any) -> Any:
    """In format 1, which a survey also saves, an entry covers only its own `versions`."""
    if not isinstance(data, dict) or data.get("format", 1) != 1:
        return data
    rows, causes = data.get("architectures"), data.get("causes")
    for one in [
        *(rows if isinstance(rows, list) else ()),
        *(causes.values() if isinstance(causes, dict) else ()),
    ]:
        if isinstance(one, dict):
            one["history"] = {"only_as_seen": True}
    return data | {"format": 2}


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


def _lack(entry: Entry) -> str | None:
    if entry.verdict == "different" and entry.stage is None:
        return "a `stage`"
    if entry.verdict == "error" and not (entry.reason or "").strip():
        return "a `reason`, which may be a part of the message"
    if set(entry.versions) != {"candidate", "reference"} or None in map(range_of, entry.versions.values()):
        return '`versions`, such as {"candidate": "vllm 0.32.0", "reference": "transformers >=5.19,<6"}'
    engines = {name.partition(" ")[0] for name in entry.versions.values()}
    if entry.history.fixed and entry.history.fixed.partition(" ")[0] not in engines:
        return "one of its own engines in `fixed`"
    return None


def _mismatches(entry: Row, row: Row, slack: float) -> Iterator[str]:
    if (entry.verdict, entry.stage) != (row.verdict, row.stage):
        yield f"as {entry.verdict}" + (f" at stage {entry.stage}" if entry.stage else "")
    if not _has_reason(entry, row):
        yield "with another error"
    # What unwritten memory holds decides where it shows, so a control stands for the place and the size.
    control = entry.control if entry.control and entry.control.verdict != "error" else None
    if not control and not _is_same_place(entry.location, row.location):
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


def _is_same_place(listed: Location | None, found: Location | None) -> bool:
    """The step counts only if both name one."""
    if listed and found and not (listed.step and found.step):
        return replace(listed, step=None) == replace(found, step=None)
    return listed == found


def _has_reason(entry: Row, row: Row) -> bool:
    return entry.verdict != "error" or (entry.reason or "") in (row.reason or "")


def _may_be_same_place(entry: Row, row: Row) -> bool:
    """A real model has other layers than its tiny one, and without --explain it has no location."""
    listed, found = entry.location, row.location
    return not (listed and found) or _is_same_place(replace(listed, layer=None), replace(found, layer=None))


def _as_local(row: Row) -> Row:
    versions = {role: name.replace("vllm server ", "vllm ") for role, name in row.versions.items()}
    return replace(row, versions=versions)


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
