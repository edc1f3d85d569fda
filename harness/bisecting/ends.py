"""What `--good` and `--bad` name, and the releases from the one to the other."""

from __future__ import annotations

from dataclasses import dataclass, replace

from packaging.version import Version

from harness.core.errors import InputError
from harness.core.options import Options
from harness.core.secrets import without_credentials
from harness.runtime.devices import has_nvidia_gpu
from harness.runtime.environments import built_folder, contents_of, recipe_for
from harness.runtime.environments.recipes import COMMUNITY_PACKAGE, Recipe, parse_version, requirement
from harness.runtime.environments.releases import as_built, newest, releases_between

ROLES = {"hf": "reference", "vllm": "candidate"}
"""The side that each engine's releases take."""


@dataclass(frozen=True)
class Release:
    kind: str
    version: Version
    is_installed: bool = False

    @property
    def package(self) -> str:
        """Its name in the package index."""
        return "transformers" if self.kind == "hf" else "vllm" if has_nvidia_gpu() else COMMUNITY_PACKAGE

    @property
    def engine(self) -> str:
        return self.kind if self.is_installed else f"{self.kind}@{self.version}"

    @property
    def recipe(self) -> Recipe:
        return recipe_for(self.kind, str(self.version))

    @property
    def needs_building(self) -> bool:
        return not (self.is_installed or built_folder(self.recipe))

    def __str__(self) -> str:
        return f"{self.package} {self.version}" + " (installed)" * self.is_installed

    def taking_part(self, options: Options) -> Options:
        if self.kind == "hf":
            return replace(options, reference=self.engine)
        return replace(options, candidate=self.engine)


def read_ends(good: str, bad: str) -> tuple[Release, Release]:
    ends = _read("--good", good), _read("--bad", bad)
    if ends[0].kind != ends[1].kind:
        raise InputError(
            "--good and --bad must be releases of one package. Give both as vllm, or both as hf."
        )
    if len({as_built(end.package, end.version) for end in ends}) == 1:
        raise InputError(f"--good and --bad are both {ends[0]}. Give two releases.")
    return ends


def releases_from(good: Release, bad: Release) -> list[Release]:
    """Oldest first, with both ends."""
    older, newer = sorted((good, bad), key=lambda end: end.version)
    between = releases_between(good.package, older.version, newer.version)
    for end in (good, bad):
        if end.needs_building and newest(requirement(end.package, str(end.version))) is None:
            raise InputError(
                f"The package index has no {end}. Its newest is {newest(end.package)}. Give one that it has."
            )
    return [older, *(Release(good.kind, version) for version in between), newer]


def _read(flag: str, text: str) -> Release:
    kind, at, where = text.partition("@")
    if kind in ROLES and (version := parse_version(where)):
        return Release(kind, Version(version))
    if kind not in ROLES or at:
        raise InputError(
            f"{flag} {without_credentials(text)!r} is no release. Give vllm@VERSION or hf@VERSION, or plain "
            "vllm or hf for the installed one. For a source checkout, use `git bisect run`."
        )
    versions = contents.versions if (contents := contents_of(kind, None)) else {}
    names = ["transformers"] if kind == "hf" else ["vllm", COMMUNITY_PACKAGE]
    if not (installed := next((versions[name] for name in names if name in versions), None)):
        raise InputError(
            f"{flag} {kind} is the installed {names[0]}, and there is none. Give {kind}@VERSION."
        )
    return Release(kind, Version(installed), is_installed=True)
