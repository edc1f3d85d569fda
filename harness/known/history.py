"""In which versions a known difference has been seen, and in which it cannot be the same one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from harness.known.survey import Row

Versions = Mapping[str, str]
"""By role, an engine's name and its version, as in `vllm 0.32.0`. A known file may give a range."""
Outcome = Literal["seen", "gone", "changed", "could not run", "not run"]


@dataclass(frozen=True)
class Run:
    """What `python -m benchmarks.known` saw of an entry."""

    versions: dict[str, str]
    device: Literal["cpu", "gpu", "stand-in"]
    outcome: Outcome
    note: str = ""
    """What showed instead, or why there was no run."""


@dataclass(frozen=True)
class History:
    """Each method takes `first`, the versions in which the difference was listed."""

    runs: list[Run] = field(default_factory=list)
    since: str | None = None
    """The release that brought it, as in `vllm 0.29.0`."""
    fixed: str | None = None
    """The release that ended it."""
    only_as_seen: bool = False
    """It covers nothing in versions in which it has not been seen."""

    def __post_init__(self) -> None:
        named = [self.since, self.fixed, *(name for run in self.runs for name in run.versions.values())]
        if wrong := [name for name in named if name is not None and _version(name) is None]:
            raise ValueError(f"{wrong[0]!r} is not an engine and its version, such as 'vllm 0.32.0'")

    def has_seen(self, first: Versions, row: Row) -> bool:
        seen = [first, *(run.versions for run in self.runs if run.outcome == "seen")]
        return any(_includes(versions, row.versions) for versions in seen)

    def end(self, row: Row) -> str | None:
        """What says that it is over in the row's versions, if anything does."""
        if self.fixed and _has_reached(row, self.fixed):
            return f"fixed in {self.fixed}"
        for run in self.runs:
            is_alike = (run.device == "cpu") == (row.device == "cpu")
            if (
                run.outcome == "gone"
                and is_alike
                and all(_has_reached(row, v) for v in run.versions.values())
            ):
                return f"gone with {against(run.versions)}"
        return None

    def objection(self, first: Versions, row: Row) -> str | None:
        """Why the row's versions rule it out, as the end of "It is listed, but"."""
        if end := self.end(row):
            return f"as {end}, so this is a regression"
        if self.since and not _has_reached(row, self.since):
            return f"only from {self.since} on"
        engines = {role: f"{_engine(name)} >=0.dev0" for role, name in first.items()}
        is_within = self.has_seen(first, row) if self.only_as_seen else _includes(engines, row.versions)
        return None if is_within else f"for {against(first)}"


def against(versions: Versions) -> str:
    return " against ".join(versions.values())


def range_of(listed: str) -> SpecifierSet | None:
    """From an engine's name followed by a version or a range. None if it is neither."""
    text = listed.partition(" ")[2].strip()
    try:
        return SpecifierSet(f"=={text}" if text[:1].isdigit() else text) or None
    except InvalidSpecifier:
        return None


def _engine(name: str) -> str:
    return name.partition(" ")[0]


def _version(name: str) -> Version | None:
    try:
        return Version(name.partition(" ")[2])
    except InvalidVersion:
        return None


def _includes(listed: Versions, found: Versions) -> bool:
    def fits(wanted: str, name: str) -> bool:
        version, within = _version(name), range_of(wanted)
        is_within = version and within and within.contains(version, prereleases=True)
        return bool(is_within) and _engine(name) == _engine(wanted)

    return all(fits(wanted, found.get(role, "")) for role, wanted in listed.items())


def _has_reached(row: Row, release: str) -> bool:
    """If both sides are that engine, the candidate counts."""
    names = [row.versions.get(role, "") for role in ("candidate", "reference")]
    found = next((_version(name) for name in names if _engine(name) == _engine(release)), None)
    wanted = _version(release)
    return bool(found and wanted and found >= wanted)
